"""Runs one phase's events in order, one gather ahead, and learns the next plan. It neither votes nor sees a tensor.

The order in which events start depends on the queue alone, never on what this rank needs or when. The queue
changes only when it is drained, by a vote. So all ranks issue the same collectives in the same order.
"""

import collections
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from . import _plans
from ._plans import GATHER, REDUCE, VISITS, Event, Plan, Plans, Step

Start = Callable[[Event], Callable[[], Any]]  # Issues an event, and returns the function that waits for its result.


class Phase:
    """A stretch of a call, or of its backward pass, between two points where all ranks meet."""

    def __init__(self, start: Start, key: Hashable, plan: Plan, call: int, backward: bool) -> None:
        self.key, self.plan, self.call, self.backward = key, plan, call, backward
        self._start = start
        self._queue: list[Event] = []
        self._at = 0
        self._places: dict[Event, collections.deque[int]] = {}  # Of the events that have not run yet.
        self._last_place: dict[Event, int] = {}
        self._gathers: collections.deque[int] = collections.deque()  # Likewise.
        self._started: dict[int, Callable[[], Any]] = {}
        self._reducing: list[Callable[[], Any]] = []
        self._visits: dict[Event, int] = {}
        self._used = [0] * VISITS
        self._last_rank: tuple[int, ...] = ()
        self._out_of_order = False
        for step in plan:
            self._append(Event(step.kind, call, step.unit))

    def expects(self, event: Event) -> bool:
        return bool(self._places.get(event))

    def urgency(self, event: Event) -> list[int]:
        """The least is served first. Serving the earliest in module order lets one gather do for many ranks."""
        visit, unit, kind = _plans.rank_of(Step(event.kind, event.unit, self._visits.get(event, 0)), self.backward)
        return [-event.call, visit, unit, kind]

    def use(self, event: Event) -> Any:
        """Runs the queue up to an expected event, and returns its result."""
        place, visit = self._places[event][0], self._visits.get(event, 0)
        self._visits[event] = visit + 1
        if visit < VISITS:
            self._used[visit] |= 1 << place
        order = _plans.rank_of(Step(event.kind, event.unit, visit), self.backward)
        self._out_of_order |= order < self._last_rank
        self._last_rank = order
        while self._at < place:
            self._step()
        return self._step()

    def drain(self) -> None:
        while self._at < len(self._queue):
            self._step()

    def grant(self, event: Event, visit: int) -> None:
        """Queues an event that a rank asked for. A rank that asks again is in a loop, so the last pass is replayed."""
        replayed = self._queue[self._last_place[event] + 1 :] if visit and event in self._last_place else []
        for queued in (event, *dict.fromkeys(later for later in replayed if later.kind == GATHER == event.kind)):
            self._append(queued)

    def finish_reductions(self) -> None:
        while self._reducing:
            self._reducing.pop()()

    def report(self) -> dict[str, int]:
        """What this rank used, to be joined with the other ranks' reports."""
        bits = {f"visit {visit}": mask for visit, mask in enumerate(self._used) if mask}
        return bits | {"out of order": 1} if self._out_of_order else bits

    def learn(self, plans: Plans, reports: Mapping[str, int]) -> list[int]:
        """Stores the next plan. Returns the units that some rank gathered, in order."""
        masks = [reports.get(f"visit {visit}", 0) for visit in range(VISITS)]
        used = _plans.used_steps(self._queue, self.call, masks)
        in_order = not reports.get("out of order")
        if len(self._queue) == len(self.plan):
            anyone = 0
            for mask in masks:
                anyone |= mask
            plans.put(self.key, _plans.aged(self.plan, anyone))
        else:
            plans.put(self.key, _plans.merged(self.plan, used, self.backward) if in_order else tuple(used))
        if in_order:
            used.sort(key=lambda step: _plans.rank_of(step, self.backward))
        return [step.unit for step in used if step.kind == GATHER]

    def _append(self, event: Event) -> None:
        place = self._last_place[event] = len(self._queue)
        self._queue.append(event)
        self._places.setdefault(event, collections.deque()).append(place)
        if event.kind == GATHER:
            self._gathers.append(place)

    def _step(self) -> Any:
        """If an event fails to start, nothing has changed, and the step can be taken again."""
        event = self._queue[self._at]
        for ahead in range(min(len(self._gathers), 1 + (event.kind == GATHER))):
            if (place := self._gathers[ahead]) not in self._started:
                self._started[place] = self._start(self._queue[place])
        if event.kind == REDUCE:
            self.finish_reductions()  # One at a time, which bounds the memory of whole gradients.
            self._reducing.append(self._start(event))
        self._places[event].popleft()
        self._at += 1
        return self._started.pop(self._gathers.popleft())() if event.kind == GATHER else None
