"""Times what all ranks do together."""

import statistics
import time
from collections.abc import Callable

import torch

from .setting import Setting

FEWEST_REPEATS = 3
MOST_REPEATS = 10


def median_seconds(run: Callable[[], object], setting: Setting, budget: float) -> float:
    """The slowest rank's median time for `run`, in as many repeats as fit in about `budget` seconds.

    Warm `run` up first.
    """
    times: list[float] = []
    while len(times) < FEWEST_REPEATS or (len(times) < MOST_REPEATS and sum(times) < budget):
        _wait_for(setting.device)
        setting.world.coordinator.meet("a timing")
        start = time.perf_counter()
        run()
        _wait_for(setting.device)
        seconds = time.perf_counter() - start
        setting.world.coordinator.meet("the end of a timing")  # Where the ranks hear if `run` raised on one.
        times.append(max(setting.world.handshaker.collect(seconds).values()))
    return statistics.median(times)


def in_ms(seconds: float) -> str:
    decimals = 2 if seconds < 0.01 else 1
    return f"{seconds * 1e3:,.{decimals}f} ms"


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
