"""Options that are functions of the step number, and how they follow it when `jit` replays a step."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from functional_fsdp._tracing import jit_trace
from functional_fsdp._tracing.jit_trace import Clock, ReplayPrologue

Schedule = Callable[[int], float]  # Or any other value that an option takes.


class StepNumber(NamedTuple):
    """The number of an optimizer's step. While `jit` captures, it can also tell the number at each later replay."""

    number: int
    replayed: tuple[ReplayPrologue, Clock] | None = None

    @staticmethod
    def of(step: Tensor) -> "StepNumber":
        if (prologue := jit_trace.prologue()) and (clock := prologue.clock_of(step)):
            return StepNumber(clock.read(prologue.counts), (prologue, clock))
        return StepNumber(int(step))

    def after(self, step: Tensor) -> Tensor:
        """The step count for the next state."""
        following = step + 1
        if self.replayed:
            prologue, clock = self.replayed
            prologue.set_clock(following, clock._replace(offset=clock.offset + 1))
        return following

    def evaluated(self, options: Mapping[str, object]) -> dict[str, object]:
        """The options, with each schedule replaced by its value at this step."""
        return {
            name: self._value(name, option) if callable(option) and not isinstance(option, type) else option
            for name, option in options.items()
        }

    def _value(self, name: str, schedule: Schedule) -> object:
        value = schedule(self.number)
        if self.replayed and name == "lr":
            return ScheduledRate(value, schedule, *self.replayed)
        if self.replayed:
            _require(name, value, schedule, *self.replayed)
        return value


class ScheduledRate(float):
    """A scheduled learning rate while `jit` captures. It is this step's value, and remembers its schedule."""

    def __new__(cls, value: float, *_: object) -> "ScheduledRate":
        return super().__new__(cls, value)

    def __init__(self, value: float, schedule: Schedule, prologue: ReplayPrologue, clock: Clock) -> None:
        self._schedule = schedule
        self._prologue = prologue
        self._clock = clock
        self.key = id(schedule), clock  # Two schedules that agree now may differ later.

    def for_graph(self, can_be_a_tensor: bool) -> Tensor | float:
        """The rate for the graph: a tensor that is refilled before each replay, or else a constant that must not
        change.
        """
        schedule = self._schedule
        clock = self._clock
        if can_be_a_tensor:
            return self._prologue.feed(self.key, lambda counts: _checked(schedule(clock.read(counts))))
        _require("lr", float(self), schedule, self._prologue, clock)
        return float(self)


def _require(name: str, value: object, schedule: Schedule, prologue: ReplayPrologue, clock: Clock) -> None:
    """Limits a graph to the steps at which a schedule has this value, since the kernels have it built in."""
    prologue.conditions[id(schedule), clock] = (
        f"the optimizer's option {name}",
        lambda counts: bool(schedule(clock.read(counts)) == value),
    )


def _checked(rate: float) -> float:
    if not 0 <= rate < math.inf:
        raise ValueError(f"Invalid learning rate: {rate}")
    return float(rate)
