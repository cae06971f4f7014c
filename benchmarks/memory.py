"""Measures all of a rank's memory in a training step: shards, optimizer state, gradients, whole weights, activations.

    torchrun --nproc-per-node 2 benchmarks/memory.py 135m 128
    python benchmarks/memory.py 8b 2048 --simulate 8

The engines run one after the other, and each figure is the growth since before its model was built. On a GPU that is
what PyTorch has allocated. On a CPU it is the process's resident memory, which needs Linux and glibc.
"""

import ctypes
import gc
import platform
import re
import sys
from pathlib import Path

import engines
import jobs
import setting
import simulated
import torch
import torch.distributed as dist

DEFAULT = ["unsharded", "fsdp1", "fsdp2", "fsdp2-prefetch", "functional", "adopt"]
WARM_UP = 2  # Steps, in which the optimizer makes its state and plans settle.
M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.


class DeviceMemory:
    def now(self) -> int:
        return torch.cuda.memory_allocated()

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats()

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated()


class ResidentMemory:
    """PyTorch's profiler would not do: it sees neither what gloo's threads allocate nor what they free."""

    def __init__(self) -> None:
        if platform.libc_ver()[0] != "glibc":
            sys.exit("measuring memory on CPUs needs Linux and glibc")
        self._libc = ctypes.CDLL(None)
        self._libc.mallopt(M_MMAP_THRESHOLD, 2**16)  # A freed tensor then goes back to the system at once.

    def now(self) -> int:
        self._libc.malloc_trim(0)
        return self._status("VmRSS")

    def reset_peak(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")

    def peak(self) -> int:
        return self._status("VmHWM")

    def _status(self, key: str) -> int:
        return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def step(engine, tokens: torch.Tensor) -> None:
    engine.backward(tokens)
    engine.update()
    engine.clear()


def measure(name: str, size: str, length: int, meter, where: setting.Setting, blocks: int | None = None) -> dict:
    gc.collect()
    before = meter.now()
    model = jobs.llama(size, where.device, blocks)
    tokens = torch.randint(model.config.vocab_size, (1, length), device=where.device)
    if where.is_simulated:
        simulated.tile(model, dist.get_world_size())
    engine = engines.build(name, model, where.device, where.dtype)
    for _ in range(WARM_UP):
        step(engine, tokens)
    gc.collect()
    at_rest = meter.now()
    meter.reset_peak()
    step(engine, tokens)
    sizes = torch.tensor([at_rest - before, meter.peak() - before], device=where.device)
    if not where.is_simulated:
        dist.all_reduce(sizes, dist.ReduceOp.MAX)
    return {"engine": name} | dict(zip(("at_rest", "memory"), sizes.tolist(), strict=True))


def main() -> None:
    parser = setting.parser(__doc__, repeats=1)
    parser.add_argument("size", choices=jobs.SIZES)
    parser.add_argument("tokens", type=setting.positive, help="per rank")
    parser.add_argument("--engines", nargs="+", type=engines.checked_name, default=DEFAULT, help=engines.NAMES)
    parser.add_argument("--simulate", type=setting.positive, metavar="RANKS", help="play rank 0 of so many")
    parser.set_defaults(untuned=True)  # A tuned malloc keeps what is freed.
    options = parser.parse_args()
    if any("graph" in name for name in options.engines):
        parser.error("a CUDA graph allocates nothing when it replays, so its memory is not measured")
    where = setting.join(options, options.simulate)
    meter = DeviceMemory() if where.device.type == "cuda" else ResidentMemory()
    for name in options.engines:  # Or the first engine would pay for the code and the workspaces that all of them use.
        measure(name, options.size, 4, meter, where, blocks=1)
    rows = []
    for name in options.engines:
        runs = [measure(name, options.size, options.tokens, meter, where) for _ in range(options.repeats)]
        rows.append(max(runs, key=lambda row: row["memory"]))
    where.report(f"Memory, `{options.size} {options.tokens}`", rows, "The most of any rank.")


if __name__ == "__main__":
    main()
