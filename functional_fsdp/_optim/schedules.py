"""Options that are functions of the step number, and how they follow it when `jit` replays a step."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from functional_fsdp._tracing import jit_trace
from functional_fsdp._tracing.jit_trace import Clock, Script

Schedule = Callable[[int], Any]


class Moment(NamedTuple):
    """A step's number. In a capture it also knows the number of each replay."""

    number: int
    replayed: tuple[Script, Clock] | None = None

    @staticmethod
    def of(step: Tensor) -> "Moment":
        if (script := jit_trace.script()) and (clock := script.clock_of(step)):
            return Moment(clock.read(script.counts), (script, clock))
        return Moment(int(step))

    def after(self, step: Tensor) -> Tensor:
        following = step + 1
        if self.replayed:
            script, clock = self.replayed
            script.set_clock(following, clock._replace(offset=clock.offset + 1))
        return following

    def evaluated(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: self._value(name, option) if callable(option) and not isinstance(option, type) else option
            for name, option in options.items()
        }

    def _value(self, name: str, schedule: Schedule) -> Any:
        value = schedule(self.number)
        if self.replayed and name == "lr":
            return Rate(value, schedule, *self.replayed)
        if self.replayed:
            _require(name, value, schedule, *self.replayed)
        return value


class Rate(float):
    """A scheduled learning rate in a capture."""

    def __new__(cls, value: float, *_: Any) -> "Rate":
        return super().__new__(cls, value)

    def __init__(self, value: float, schedule: Schedule, script: Script, clock: Clock) -> None:
        self._schedule = schedule
        self._script = script
        self._clock = clock
        self.key = id(schedule), clock  # Two schedules that agree now may differ later.

    def followed(self, can_be_a_tensor: bool) -> Tensor | float:
        schedule = self._schedule
        clock = self._clock
        if can_be_a_tensor:
            return self._script.feed(self.key, lambda counts: _checked(schedule(clock.read(counts))))
        _require("lr", float(self), schedule, self._script, clock)
        return float(self)


def _require(name: str, value: Any, schedule: Schedule, script: Script, clock: Clock) -> None:
    """The kernels have this value built in, so the graph fits only the steps that have it."""
    script.conditions[id(schedule), clock] = (
        f"the optimizer's option {name}",
        lambda counts: bool(schedule(clock.read(counts)) == value),
    )


def _checked(rate: float) -> float:
    if not 0 <= rate < math.inf:
        raise ValueError(f"Invalid learning rate: {rate}")
    return float(rate)
