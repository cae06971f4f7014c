"""Memory and traffic, measured from outside the engines, so that all are measured alike."""

from collections.abc import Callable

import psutil
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory in use during `run`, above what was in use before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        run()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = total = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        total += event.nbytes()
        peak = max(peak, total)
    return peak


def loopback_bytes(run: Callable[[], object]) -> float:
    """Bytes per rank through the loopback interface, headers included. NVLink and shared memory bypass it."""

    def count() -> int:
        dist.barrier()
        sent = sum(nic.bytes_sent for name, nic in psutil.net_io_counters(pernic=True).items() if name.startswith("lo"))
        dist.barrier()
        return sent

    before = count()
    run()
    return (count() - before) / dist.get_world_size()
