"""A jitted function's CUDA graphs, by signature, and the ranks' agreement on which one a call replays.

A signature is all that a graph takes for granted, such as shapes and Python values.
NCCL lets a graph run only beside the graphs that the other ranks captured with it. So a slot stands for a signature on
every rank at once. All ranks change their slots alike, and only as a handshake says.
"""

import collections
import dataclasses

from .flat import Flat
from .graph import Graph
from .signature import Signature

SLOTS = 16
WARM_UPS = 2  # The first learns the plans, and the second follows them.
WORTHWHILE_REPLAYS = 16  # Replays that pay for a capture.
GRACE_CALLS = 256  # Calls for which an idle graph outlasts the signatures that have none.
MOST_MOVES = 2  # An argument that has moved this often is copied from then on.


@dataclasses.dataclass(eq=False)
class CacheSlot:
    """One signature, with its graph or the warm-ups that lead to one."""

    signature: Signature
    last_used: int = 0
    graph: Graph | None = None
    warm_ups: int = 0
    warm_ups_needed: int = WARM_UPS
    addresses: list[int] = dataclasses.field(default_factory=list)  # Of the arguments, at the last warm-up.
    # How often each argument was not where a graph had aliased it.
    moves: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)

    def warm_up(self, arguments: Flat) -> None:
        self.warm_ups += 1
        self.addresses = [tensor.data_ptr() for tensor in arguments.tensors]

    def aliasable(self, arguments: Flat) -> set[int]:
        """The arguments that a graph can use in place, since they will most likely be in the same memory next time."""
        indices = set()
        for index, tensor in enumerate(arguments.tensors):
            is_state = arguments.names[index] is not None
            is_donated = arguments.donated[index]
            is_in_place = (is_state or is_donated) and tensor.data_ptr() == self.addresses[index]
            stays = (is_state and is_donated) or is_in_place
            if stays and self.moves[index] < MOST_MOVES and tensor.numel() and index not in arguments.steps:
                indices.add(index)
        return indices

    def never_alias(self, indices: list[int]) -> None:
        self.moves.update(dict.fromkeys(indices, MOST_MOVES))

    def keep(self, graph: Graph) -> None:
        self.graph = graph

    def drop(self, graph: Graph, arguments: Flat) -> None:
        """Forgets a graph that no longer fits. If it did not pay for its capture, the next one waits twice as long."""
        if graph.replays >= WORTHWHILE_REPLAYS:
            self.moves.clear()
            self.warm_ups_needed = WARM_UPS
        else:
            self.warm_ups_needed *= 2
        self.moves.update(graph.moved(arguments))
        self.graph = None
        self.warm_ups = 0


class Cache:
    """A jitted function's slots. The least recently used is evicted."""

    def __init__(self) -> None:
        self.calls = 0
        self.change = ""  # What last kept a call on this rank from replaying.
        self._slots: list[CacheSlot] = []
        self._latest: Signature = {}
        self._misfits: dict[int, str] = {}

    def handshake_bits(self, signature: Signature, arguments: Flat) -> tuple[dict[str, int], dict[int, list[float]]]:
        """This rank's bits for the handshake, and by id, the scalars for each graph that it could replay.

        A slot's bit is set in "unlike" if its signature is another, and in "misfit" if its graph does not fit the call.
        """
        matching = {index: slot.graph for index, slot in enumerate(self._slots) if slot.signature == signature}
        graphs = {index: graph for index, graph in matching.items() if graph}
        self._misfits = {index: why for index, graph in graphs.items() if (why := graph.misfit(arguments))}
        unlike = (1 << SLOTS) - 1 - sum(1 << index for index in matching)
        feeds = {id(graph): graph.feed(arguments) for index, graph in graphs.items() if index not in self._misfits}
        return {"unlike": unlike, "misfit": sum(1 << index for index in self._misfits)}, feeds

    def slot(self, bits: dict[str, int], signature: Signature, arguments: Flat) -> CacheSlot:
        """The call's slot, from the "or" of all ranks' bits. If it has a graph, that fits on every rank."""
        self.calls += 1
        index = next((index for index in range(len(self._slots)) if not bits["unlike"] >> index & 1), None)
        if index is None:
            changed = [part for part, value in signature.items() if self._latest.get(part) != value]
            self.change = changed[0] if changed else "another rank's signature"
            if len(self._slots) == SLOTS:
                self._slots.remove(min(self._slots, key=lambda slot: slot.last_used + GRACE_CALLS * bool(slot.graph)))
            slot = CacheSlot(signature)
            self._slots.append(slot)
        else:
            slot = self._slots[index]
            if slot.graph and bits["misfit"] >> index & 1:
                self.change = self._misfits.get(index, "something that another rank's graph relies on")
                slot.drop(slot.graph, arguments)
        slot.last_used = self.calls
        self._latest = signature
        return slot
