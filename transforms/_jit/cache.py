"""The signatures that a jitted function has seen, and the ranks' agreement on which one a call has.

NCCL lets a graph run only beside the graphs that the other ranks captured with it. So a slot stands for a signature on
every rank at once. All ranks change their slots alike, and only as a vote says.
"""

import collections
import dataclasses

from .flat import Flat
from .graph import Graph
from .signature import Signature

SLOTS = 16
WARM_UPS = 2  # The first learns the plans, and the second follows them.
WORTHWHILE = 16  # Replays that pay for a capture.
GRACE = 256  # Calls for which an idle graph outlasts the signatures that have none.
MOVES = 2  # An argument that has moved this often is copied from then on.


@dataclasses.dataclass(eq=False)
class Slot:
    signature: Signature
    used: int = 0
    graph: Graph | None = None
    warm_ups: int = 0
    needed: int = WARM_UPS
    addresses: list[int] = dataclasses.field(default_factory=list)  # Of the arguments, at the last warm-up.
    moves: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)

    def warm_up(self, arguments: Flat) -> None:
        self.warm_ups += 1
        self.addresses = [tensor.data_ptr() for tensor in arguments.tensors]

    def adoptable(self, arguments: Flat) -> set[int]:
        """The arguments that will most likely be in the same memory at the next call."""
        places = set()
        for at, tensor in enumerate(arguments.tensors):
            is_state = arguments.names[at] is not None
            is_donated = arguments.donated[at]
            stays = (is_state and is_donated) or ((is_state or is_donated) and tensor.data_ptr() == self.addresses[at])
            if stays and self.moves[at] < MOVES and tensor.numel() and at not in arguments.steps:
                places.add(at)
        return places

    def drop(self, graph: Graph, arguments: Flat) -> None:
        """Captures that do not pay become ever rarer."""
        if graph.replays >= WORTHWHILE:
            self.moves.clear()
        self.needed = WARM_UPS if graph.replays >= WORTHWHILE else 2 * self.needed
        self.moves.update(graph.moved(arguments))
        self.graph = None
        self.warm_ups = 0


class Cache:
    def __init__(self) -> None:
        self.calls = 0
        self.change = ""  # What last kept a call on this rank from replaying.
        self._slots: list[Slot] = []
        self._latest: Signature = {}
        self._misfits: dict[int, str] = {}

    def ballot(self, signature: Signature, arguments: Flat) -> tuple[dict[str, int], dict[int, list[float]]]:
        """This rank's bits, and the feed of each graph that it could replay, by the graph's id."""
        matching = {at: slot.graph for at, slot in enumerate(self._slots) if slot.signature == signature}
        graphs = {at: graph for at, graph in matching.items() if graph}
        self._misfits = {at: why for at, graph in graphs.items() if (why := graph.misfit(arguments))}
        unlike = (1 << SLOTS) - 1 - sum(1 << at for at in matching)
        feeds = {id(graph): graph.feed(arguments) for at, graph in graphs.items() if at not in self._misfits}
        return {"unlike": unlike, "misfit": sum(1 << at for at in self._misfits)}, feeds

    def slot(self, bits: dict[str, int], signature: Signature, arguments: Flat) -> Slot:
        """From the "or" of all ranks' bits. If the slot has a graph, it fits on every rank."""
        self.calls += 1
        at = next((at for at in range(len(self._slots)) if not bits["unlike"] >> at & 1), None)
        if at is None:
            changed = [part for part, value in signature.items() if self._latest.get(part) != value]
            self.change = changed[0] if changed else "another rank's signature"
            if len(self._slots) == SLOTS:
                self._slots.remove(min(self._slots, key=lambda slot: slot.used + GRACE * bool(slot.graph)))
            self._slots.append(slot := Slot(signature))
        elif (slot := self._slots[at]).graph and bits["misfit"] >> at & 1:
            self.change = self._misfits.get(at, "something that another rank's graph relies on")
            slot.drop(slot.graph, arguments)
        slot.used = self.calls
        self._latest = signature
        return slot
