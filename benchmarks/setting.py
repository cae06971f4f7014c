"""Where a benchmark runs: its ranks, device and link, and the words that label its figures."""

import argparse
import ctypes
import dataclasses
import gc
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import meters
import namespaces
import simulated
import tables
import torch
import torch.distributed as dist

from functional_fsdp._check.setting import shares_a_device, variables_for_sharing

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def parser(description: str, repeats: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=positive, default=repeats)
    parser.add_argument("--dtype", choices=DTYPES, help="of compute; bfloat16 on GPUs and float32 on CPUs by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--untuned", action="store_true", help="leave malloc and the scheduler as the system has them")
    parser.add_argument("--json", type=Path, help="a file for the results")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


@dataclasses.dataclass
class Setting:
    device: torch.device
    dtype: torch.dtype
    json: Path | None
    is_tuned: bool

    @property
    def is_simulated(self) -> bool:
        return dist.get_backend() == "fake"

    @property
    def ranks_per_gpu(self) -> float:
        """Hosts that are namespaces both start at the first GPU."""
        on_host = max(1, int(os.environ.get("LOCAL_WORLD_SIZE", "1")) / max(1, torch.cuda.device_count()))
        return on_host if namespaces.bytes_between() is None else 2 * on_host

    def label(self) -> str:
        ranks, gpus = dist.get_world_size(), torch.cuda.device_count()
        if self.device.type == "cuda":
            count = 1 if self.is_simulated else min(gpus, int(os.environ["LOCAL_WORLD_SIZE"]))
            hardware = f"{count} {torch.cuda.get_device_name()}"
        else:
            hardware = cores(self.is_tuned)
        wire = (
            f"rank 0 of {ranks} with a simulated wire"
            if self.is_simulated
            else f"{ranks} real {dist.get_backend()} ranks"
        )
        if rate := _link_rate():
            wire += f" on two hosts made of network namespaces, joined at {rate}"
        elif int(os.environ.get("GROUP_WORLD_SIZE", "1")) > 1:
            wire += f" on {os.environ['GROUP_WORLD_SIZE']} hosts, each"
        return f"{wire}, {hardware}, {str(self.dtype).removeprefix('torch.')} compute, torch {torch.__version__}"

    def traffic(self, run: Callable[[], object]) -> dict[str, float]:
        """The bytes that a rank sends during `run`, on average, and those that cross a link between namespaces."""
        counts = {}

        def count_sent() -> None:
            if dist.get_backend() == "gloo":
                counts["sent"] = meters.growth(lambda: sum(meters.connections().values()), run)
            else:  # NVLink and shared memory pass no socket.
                counts["sent"] = simulated.collective_bytes(run, self.device)

        if dist.get_backend() == "gloo" and sys.platform != "linux":
            run()
            return counts
        if namespaces.bytes_between() is None:
            count_sent()
        else:
            counts["between_hosts"] = meters.growth(namespaces.bytes_between, count_sent)
        return counts | {"sent": self.mean(torch.tensor(float(counts["sent"]), device=self.device)).item()}

    def mean(self, tensor: torch.Tensor) -> torch.Tensor:
        """Over the real ranks, in place."""
        if not self.is_simulated:
            dist.all_reduce(tensor)
            tensor /= dist.get_world_size()
        return tensor

    def report(self, title: str, rows: list[dict], note: str, failure: str | None = None) -> None:
        """Prints and writes the results, and leaves the process group. A failure is the exit status."""
        result = {"title": title, "setting": self.label(), "note": note, "failure": failure, "rows": rows}
        if dist.get_rank() == 0:
            publish(result, self.json)
        dist.barrier()
        gc.unfreeze()
        gc.collect()  # NCCL does not let go of a communicator that a live CUDA graph uses.
        dist.destroy_process_group()
        if failure:
            sys.exit(failure)


def publish(result: dict, file: Path | None) -> None:
    print(tables.markdown(result), flush=True)
    if file:
        file.write_text(json.dumps(result, indent=1))


def join(options: argparse.Namespace, simulate: int | None = None) -> Setting:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler, which counts memory, would announce each use.
    device, has_launcher = torch.device(options.device), "RANK" in os.environ or dist.is_initialized()
    if has_launcher == bool(simulate):
        sys.exit("--simulate is for one process, without torchrun" if simulate else "start this with torchrun")
    if device.type == "cuda":
        if not (gpus := torch.cuda.device_count()):
            sys.exit("--device is cuda, but PyTorch sees no GPU")
        if shares_a_device("cuda"):
            os.environ |= variables_for_sharing(os.environ["RANK"], is_one_host=True)
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus))
    is_tuned = device.type == "cpu" and not options.untuned and tune()
    if simulate:
        simulated.start(simulate, device)
    elif not dist.is_initialized():
        is_cuda = device.type == "cuda"
        dist.init_process_group("nccl" if is_cuda else "gloo", device_id=device if is_cuda else None)
    dtype = DTYPES[options.dtype or ("bfloat16" if device.type == "cuda" else "float32")]
    return Setting(device, dtype, options.json, is_tuned)


def interleave(runs: dict[str, Callable[[], object]], repeats: int, warm_up: int = 2) -> dict[str, list]:
    """What each run returns, `repeats` times. They take turns, and each round starts one further on."""
    names, results = list(runs), {name: [] for name in runs}
    for turn in range(warm_up + repeats):
        if turn == warm_up:  # Or whichever engine trips a full collection would pay for walking all the others.
            gc.collect()
            gc.freeze()
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            results[name].append(runs[name]())
    return {name: values[warm_up:] for name, values in results.items()}


def tune() -> bool:
    """Takes away two costs of CPU ranks that a GPU does not have."""
    if platform.libc_ver()[0] != "glibc":
        return False
    # Keep freed memory, as CUDA's allocator does. Else each large buffer is mapped afresh, and faults on every page.
    for option, value in (M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1), (M_ARENA_MAX, 1):
        ctypes.CDLL(None).mallopt(option, value)
    # With few cores, gloo's thread otherwise preempts the thread that woke it, and spins on that thread's lock.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return True


def cores(is_tuned: bool) -> str:
    facts = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", facts.read_text() if facts.exists() else "")
    return f"{os.cpu_count()} cores of {found[1] if found else platform.machine()}" + ("" if is_tuned else ", untuned")


def _link_rate() -> str | None:
    if namespaces.bytes_between() is None:
        return None
    shown = subprocess.run(["tc", "qdisc", "show", "dev", namespaces.LINK], capture_output=True, text=True).stdout
    return f"{found[1]} {found[2]}/s" if (found := re.search(r"rate (\d+)(\w+)", shown)) else "no set rate"
