"""`jit` captures a training step as a CUDA graph. This is how the code under it learns of that, and takes part."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Clock(NamedTuple):
    """An optimizer's step count during a capture: the count that came in an argument, plus the steps taken since."""

    origin: int  # Which of the step counts among the arguments.
    offset: int = 0

    def read(self, counts: list[int]) -> int:
        return counts[self.origin] + self.offset


class ReplayPrologue:
    """What the host does before each replay, since a graph cannot run Python, such as a learning rate's schedule.

    Its functions take `counts`, the optimizers' step counts among that call's arguments.
    """

    def __init__(self, counts: list[int], reserve: Callable[[Tensor], Tensor]) -> None:
        self.counts = counts
        self._reserve = reserve
        # Scalars on the device that the graph reads, each with the function that gives its next value.
        self.scalars: dict[Hashable, tuple[Tensor, Callable[[list[int]], float]]] = {}
        # What must still hold for the graph to be right, such as that an option has not changed. Each has a name.
        self.conditions: dict[Hashable, tuple[str, Callable[[list[int]], bool]]] = {}
        # For `keep`: by storage, an object that stands for its contents until the step writes to it.
        self.contents_tokens: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()
        self._clocks: dict[int, tuple[Tensor, Clock]] = {}  # The tensor keeps its id from being reused.

    def clock_of(self, step: Tensor) -> Clock | None:
        return self._clocks.get(id(step), (None, None))[1]

    def set_clock(self, step: Tensor, clock: Clock) -> None:
        self._clocks[id(step)] = step, clock

    def feed(self, key: Hashable, value: Callable[[list[int]], float]) -> Tensor:
        """A scalar on the device that has this value at each replay."""
        if key not in self.scalars:
            self.scalars[key] = self._reserve(torch.zeros((), dtype=torch.float32, device="cpu")), value
        return self.scalars[key][0]

    def finished(self) -> "ReplayPrologue":
        self._clocks = {}
        return self


@dataclasses.dataclass
class Trace:
    """One run of a jitted step in Python."""

    is_graphed: bool  # The step is being captured, or is warming up for that.
    prologue: ReplayPrologue | None = None  # Only during a capture.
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
    """Tells the running traces that a call is starting."""
    for trace in running:
        trace.models.append(shard_fn)
        if any(shard.device != shard_fn.device for shard in shards):
            raise NotImplementedError(
                f"jit cannot capture a call on {shard_fn.device} whose Params are offloaded to the CPU, since a graph "
                "does not replay the host's work. Call the step without jit, or shard without offload."
            )


def is_graphed() -> bool:
    return bool(running) and running[-1].is_graphed


def is_capturing() -> bool:
    return prologue() is not None


def prologue() -> ReplayPrologue | None:
    """The prologue of the capture that is under way, if any."""
    return running[-1].prologue if running else None
