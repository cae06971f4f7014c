"""Two hosts on one Linux machine: network namespaces joined by a veth pair, which is their only way out.

The namespaces have no names. Each is held by a process that reads a pipe of ours, so the kernel removes it, with its
link, however we end.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

LINK = "between"  # The interface's name on both hosts.
ADDRESSES = "192.0.2.1", "192.0.2.2"  # Reserved for documentation. Each is also its host's name, which needs no DNS.
PORT = 29500


class Hosts:
    """Use it in a `with` block. `megabits` limits the link's rate per second, in each direction."""

    def __init__(self, megabits: float | None = None) -> None:
        self._holders: list[subprocess.Popen] = []
        self._started: list[subprocess.Popen] = []
        try:
            self._build()
            self.limit(megabits)
        except BaseException:
            self.close()
            raise

    def _build(self) -> None:
        for address in ADDRESSES:
            hold = f"import socket, sys; socket.sethostname({address!r}); print(flush=True); sys.stdin.read()"
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            holder = subprocess.Popen(["unshare", "--net", "--uts", sys.executable, "-S", "-c", hold], **pipes)
            self._holders.append(holder)
            if not holder.stdout.readline():
                raise OSError(holder.stderr.read().decode().strip())
        self._configure(0, f"ip link add name {LINK} type veth peer name {LINK} netns {self.pids[1]}")
        for host, address in enumerate(ADDRESSES):
            self._configure(host, f"ip address add {address}/24 dev {LINK}")
            self._configure(host, f"ip link set dev {LINK} up")
            self._configure(host, "ip link set dev lo up")

    @property
    def pids(self) -> list[int]:
        """A process on each host, for `enter`."""
        return [holder.pid for holder in self._holders]

    def limit(self, megabits: float | None) -> None:
        # The burst holds two of the 64 KiB packets that a veth carries.
        queue = "pfifo" if megabits is None else f"tbf rate {megabits}mbit burst 128kb latency 200ms"
        for host in (0, 1):
            self._configure(host, f"tc qdisc replace dev {LINK} root {queue}")

    def bytes_between(self) -> int:
        """All that has crossed the link so far, in both directions, headers included."""
        return bytes_between(self.pids[0])

    def start(self, host: int, command: list, **options) -> subprocess.Popen:
        """Starts a command on a host, with `Popen`'s options. `close` ends it."""
        options["env"] = options.get("env", os.environ) | variables(host)
        self._started.append(subprocess.Popen([*self._on(host), *map(str, command)], **options))
        return self._started[-1]

    def torchrun(self, ranks_per_host: int, *arguments, **options) -> list[subprocess.Popen]:
        """Starts an agent on each host. Host 0 has the first ranks."""
        shape = f"--nnodes 2 --nproc-per-node {ranks_per_host} --master-addr {ADDRESSES[0]} --master-port {PORT}"
        agent = [sys.executable, "-m", "torch.distributed.run", *shape.split()]
        return [self.start(host, [*agent, "--node-rank", host, *arguments], **options) for host in (0, 1)]

    def close(self) -> None:
        for process in (*self._started, *self._holders):
            stop(process)
        self._started, self._holders = [], []

    def __enter__(self) -> "Hosts":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _on(self, host: int) -> list[str]:
        return ["nsenter", "--target", str(self.pids[host]), "--net", "--uts"]

    def _configure(self, host: int, command: str) -> None:
        if (done := subprocess.run([*self._on(host), *command.split()], capture_output=True, text=True)).returncode:
            raise OSError(f"`{command}` failed: {done.stderr.strip()}")


def stop(process: subprocess.Popen) -> None:
    """Kills a process and its descendants. torchrun's workers have sessions of their own, and would outlive it."""
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    with process:  # Closes its pipes, and waits.
        pass


def variables(host: int) -> dict[str, str]:
    """They leave gloo and NCCL no other route between the hosts."""
    nccl = {"NCCL_SOCKET_IFNAME": LINK, "NCCL_HOSTID": ADDRESSES[host], "NCCL_IB_DISABLE": "1"}
    return {"GLOO_SOCKET_IFNAME": LINK} | nccl


def enter(pid: int) -> None:
    """Moves this thread, and those that it starts later, to the host that `pid` is on."""
    for kind in ("net", "uts"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")


def bytes_between(pid: int | str = "self") -> int | None:
    """What has crossed the link in both directions, as a process on either host sees it. None elsewhere."""
    table = Path(f"/proc/{pid}/net/dev")
    for line in table.read_text().splitlines() if table.exists() else ():
        name, _, counts = line.partition(":")
        if name.strip() == LINK:
            return int(counts.split()[0]) + int(counts.split()[8])
    return None


@functools.cache
def why_not() -> str | None:
    """The reason why this machine cannot make the hosts, if it cannot."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "tc") if not shutil.which(tool)]:
        return f"network namespaces need {' and '.join(missing)}"
    try:
        Hosts(megabits=100).close()
    except OSError as error:
        return f"this machine does not allow network namespaces: {error}"
    return None
