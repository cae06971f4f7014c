"""Runs a command for a limited time, and leaves none of its processes behind. It needs only the standard library."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path

GRACE_S = 5  # The end of the limit, in which an interrupted pytest prints the failures that it has had.


def run(command: list[str], seconds: float, on_line: Callable[[str], None], **options) -> int | None:
    """The exit status, or None if the command was cut short. `on_line` gets its output as it comes."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, text=True, errors="replace", start_new_session=True, **pipes, **options)

    def read() -> None:
        with process.stdout:
            for line in process.stdout:
                on_line(line.rstrip("\n"))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    grace = min(GRACE_S, seconds / 2)
    try:
        return process.wait(seconds - grace)
    except subprocess.TimeoutExpired:
        return None
    finally:
        _stop(process, grace)
        reader.join(1)


def _stop(process: subprocess.Popen, grace: float) -> None:
    groups = {process.pid}
    if process.poll() is None:
        groups |= _groups_under(process.pid)  # Now, since an orphan no longer says whose it was.
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace)
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver outlasts any signal.
        process.wait(1)


def _groups_under(ancestor: int) -> set[int]:
    """The process groups of its descendants. torchrun gives each worker one of its own."""
    family = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):  # It has exited since.
            parent, group = file.read_bytes().rpartition(b")")[2].split()[1:3]
            family[int(file.parent.name)] = int(parent), int(group)
    members = [ancestor]
    for member in members:
        members += [pid for pid, (parent, _) in family.items() if parent == member]
    return {family[member][1] for member in members if member in family}
