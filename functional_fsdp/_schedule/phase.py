"""Runs one phase's events in order, gathering ahead, and learns the next plan. It sees no tensor.

The order in which events start depends on the queue alone, never on what this rank needs or when. The queue
changes only when it is drained, at a handshake. So all ranks issue the same collectives in the same order.
"""

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from .pending import PendingCollective
from .plans import GATHER, REDUCE, VISITS, Event, Plan, Plans, Step, aged, merged, sort_key, used_steps

BEYOND = -1  # The place of the next phase's first gather.


class Prefetch(NamedTuple):
    """Gathers start this many ahead, and further ahead while their sizes fit in these bytes."""

    gathers: int = 1
    nbytes: float = 0
    small: int = 0  # A unit of fewer bytes hides no latency, and is not counted.


class Phase:
    """A stretch of a call, or of its backward pass, between two points where all ranks meet."""

    def __init__(
        self,
        start: Callable[[Event, bool], PendingCollective[object]],
        size: Callable[[Event], int],
        prefetch: Prefetch,
        key: Hashable,
        plan: Plan,
        call: int,
        backward: bool,
    ) -> None:
        """`start` issues an event, and is told whether the queue has no other like it."""
        self.key = key
        self.plan = plan
        self.call = call
        self.backward = backward
        self._start = start
        self._size = size
        self._prefetch = prefetch
        self._queue: list[Event] = []  # The plan, and then what ranks have asked for. A "place" is an index here.
        self._at = 0  # The place of the next event to run.
        self._places: dict[Event, collections.deque[int]] = {}  # Of the events that have not run yet.
        self._last_place: dict[Event, int] = {}
        self._gathers: collections.deque[tuple[int, Event]] = collections.deque()  # Likewise.
        self._started: dict[int, PendingCollective[object]] = {}  # Gathers, by place.
        self._reducing: collections.deque[PendingCollective[object]] = collections.deque()
        self._carried: dict[Event, PendingCollective[object]] = {}  # Gathered here, for the next phase.
        self._visits: dict[Event, int] = {}  # How often this rank has used each event.
        self._used = [0] * VISITS  # For each visit, a bit for each place that this rank used.
        self._last_key: tuple[int, ...] = ()
        self._out_of_order = False
        for step in plan:
            self._append(Event(step.kind, call, step.unit))

    def follow(self, earlier: "Phase | None", plans: Plans) -> "Phase | None":
        """Makes each phase gather the next one's first unit ahead. Returns the phase that the next must follow."""
        if not self._gathers:
            return earlier
        place, event = self._gathers[0]
        if earlier and earlier.call == self.call:
            plans.put(("after", earlier.key), (Step(GATHER, event.unit),))
            if event in earlier._carried:
                self._started[place] = earlier._carried.pop(event)
        if after := plans.get(("after", self.key)):
            plans.put(("after", self.key), ())  # It stays only if a phase follows again.
            self._gathers.append((BEYOND, Event(GATHER, self.call, after[0].unit)))
        return self

    def expects(self, event: Event) -> bool:
        return bool(self._places.get(event))

    def urgency(self, event: Event) -> list[int]:
        """The least is served first. Serving the earliest in module order lets one gather do for many ranks."""
        visit, unit, kind = sort_key(Step(event.kind, event.unit, self._visits.get(event, 0)), self.backward)
        return [visit, unit, kind]

    def use(self, event: Event) -> object:
        """Runs the queue up to an expected event, and returns its result."""
        place = self._places[event][0]
        visit = self._visits.get(event, 0)
        self._visits[event] = visit + 1
        if visit < VISITS:
            self._used[visit] |= 1 << place
        order = sort_key(Step(event.kind, event.unit, visit), self.backward)
        self._out_of_order |= order < self._last_key
        self._last_key = order
        while self._at < place:
            self._step()
        return self._step()

    def drain(self) -> None:
        """Runs the rest of the queue, since other ranks may need what this one does not."""
        while self._at < len(self._queue):
            self._step()
        if self._gathers:
            if (collective := self._started.get(BEYOND)) is not None:
                collective.send_all()
            _, event = self._gathers.pop()
            if collective is not None:
                self._started.pop(BEYOND).wait()
                self._carried[event] = collective

    def grant(self, event: Event, visit: int) -> None:
        """Queues an event that a rank asked for. A rank that asks again is in a loop, so the last pass is replayed."""
        replayed = self._queue[self._last_place[event] + 1 :] if visit and event in self._last_place else []
        for queued in (event, *dict.fromkeys(later for later in replayed if later.kind == GATHER == event.kind)):
            self._append(queued)

    def finish_reductions(self) -> None:
        while self._reducing:
            self._reducing[0].send_all()
            self._reducing.popleft().wait()

    def report(self) -> dict[str, int]:
        """What this rank used, to be joined with the other ranks' reports."""
        bits = {f"visit {visit}": mask for visit, mask in enumerate(self._used) if mask}
        return bits | {"out of order": 1} if self._out_of_order else bits

    def learn(self, plans: Plans, reports: Mapping[str, int]) -> list[int]:
        """Stores the next plan. Returns the units that some rank gathered, in order."""
        masks = [reports.get(f"visit {visit}", 0) for visit in range(VISITS)]
        used = used_steps(self._queue, self.call, masks)
        in_order = not reports.get("out of order")
        if len(self._queue) == len(self.plan):
            anyone = 0
            for mask in masks:
                anyone |= mask
            plans.put(self.key, aged(self.plan, anyone))
        else:
            plans.put(self.key, merged(self.plan, used, self.backward) if in_order else tuple(used))
        if in_order:
            used.sort(key=lambda step: sort_key(step, self.backward))
        return [step.unit for step in used if step.kind == GATHER]

    def _append(self, event: Event) -> None:
        place = self._last_place[event] = len(self._queue)
        self._queue.append(event)
        self._places.setdefault(event, collections.deque()).append(place)
        if event.kind == GATHER:
            self._gathers.append((place, event))

    def _step(self) -> object:
        """If an event fails to start, the step can be taken again, and what it has sent is not sent twice."""
        event = self._queue[self._at]
        at = self._at
        self._gather_ahead()
        if event.kind == REDUCE:
            # One at a time is on its first stage, which bounds the memory of whole gradients.
            for collective in [collective for collective in self._reducing if collective.last_sent_at < at]:
                if collective.has_next:
                    self._advance([collective])
                else:
                    self._reducing.remove(collective)
                    collective.wait()
            self._reducing.append(self._start(event, len(self._places[event]) == 1))
        else:
            self._started[at].send_all()
            self._advance(self._started.values())
        self._places[event].popleft()
        self._at += 1
        return self._started.pop(self._gathers.popleft()[0]).wait() if event.kind == GATHER else None

    def _gather_ahead(self) -> None:
        wanted, room, small = self._prefetch
        for place, event in self._gathers:
            if place != self._at:
                room -= (size := self._size(event))
                if wanted <= 0 and room < 0:
                    break
                wanted -= size >= small
            if place not in self._started:
                collective = self._started[place] = self._start(event, True)
                collective.last_sent_at = self._at

    def _advance(self, collectives: Iterable[PendingCollective[object]]) -> None:
        for collective in collectives:
            if collective.has_next and collective.last_sent_at < self._at:
                collective.advance()
                collective.last_sent_at = self._at
