"""What a running `jit` learns of the step under it, and what the step may ask of a capture."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Clock(NamedTuple):
    """An optimizer's step count, as that of one of the arguments plus the steps taken since."""

    origin: int
    offset: int = 0

    def read(self, counts: list[int]) -> int:
        return counts[self.origin] + self.offset


class Script:
    """The host's part of a captured step, which runs before each replay. Its functions take the arguments' counts."""

    def __init__(self, counts: list[int], reserve: Callable[[Tensor], Tensor]) -> None:
        self.counts = counts
        self._reserve = reserve
        self.feeds: dict[Hashable, tuple[Tensor, Callable[[list[int]], float]]] = {}
        self.conditions: dict[Hashable, tuple[str, Callable[[list[int]], bool]]] = {}
        self.seals: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = (
            weakref.WeakKeyDictionary()
        )  # By storage, until a write.
        self._clocks: dict[int, tuple[Tensor, Clock]] = {}  # The tensor keeps its id from being reused.

    def clock_of(self, step: Tensor) -> Clock | None:
        return self._clocks.get(id(step), (None, None))[1]

    def set_clock(self, step: Tensor, clock: Clock) -> None:
        self._clocks[id(step)] = step, clock

    def feed(self, key: Hashable, value: Callable[[list[int]], float]) -> Tensor:
        """A scalar on the device that has this value at each replay."""
        if key not in self.feeds:
            self.feeds[key] = self._reserve(torch.zeros((), dtype=torch.float32, device="cpu")), value
        return self.feeds[key][0]

    def finished(self) -> "Script":
        self._clocks = {}
        return self


@dataclasses.dataclass
class Trace:
    """One run of a jitted step in Python."""

    is_graphed: bool  # The step is being captured, or is warming up for that.
    script: Script | None = None  # Only during a capture.
    models: list[Any] = dataclasses.field(default_factory=list)  # The `ShardFn` of each call.


running: list[Trace] = []


@contextlib.contextmanager
def tracing(trace: Trace) -> Iterator[Trace]:
    running.append(trace)
    try:
        yield trace
    finally:
        running.pop()


def note(shard_fn: Any, shards: list[Tensor]) -> None:
    """At the start of each call."""
    for trace in running:
        trace.models.append(shard_fn)
        if any(shard.device != shard_fn.device for shard in shards):
            raise NotImplementedError(
                f"jit cannot capture a call on {shard_fn.device} whose Params are offloaded to the CPU, since a graph "
                "does not replay the host's work. Call the step without jit, or shard without offload."
            )


def is_graphed() -> bool:
    return bool(running) and running[-1].is_graphed


def script() -> Script | None:
    """That of the capture that is under way, if any."""
    return running[-1].script if running else None
