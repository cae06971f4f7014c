"""One call's shards and gradients: what a rank needs in order to serve that call's collectives.

Handles and autograd nodes point here, and nothing here points back at them, so a call is freed without the
garbage collector.
"""

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor

from . import _internals, _plans
from ._backward import join_backward
from ._blueprint import Blueprint
from ._engine import Activity, Engine, checksum
from ._plans import GATHER, REDUCE, Event, Plan
from ._sharded import wrap
from ._wire import Weight

PENDING_UNITS = 2  # Units whose whole gradients autograd may hold while it waits for more, as for a tied embedding.
LENT_WEIGHTS = 8  # Weights kept alive because a kernel has their pointer.


def nobody() -> None:
    """A weak reference to nothing."""


class Supply:
    def __init__(self, blueprint: Blueprint, shards: list[Tensor], key: str, keep: float = 0) -> None:
        self.blueprint, self.shards, self.key = blueprint, shards, key
        self.engine: Engine = blueprint.world.engine
        self.device = blueprint.world.device
        self.budget = max(2 * blueprint.block_bytes, keep)
        self.stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        self.versions = [_internals.version(shard) for shard in shards]
        self.number = 0
        self.running = False
        self.may_differentiate = torch.is_grad_enabled()
        self.is_mixed = self.checks_finite = False
        self.outer_hooks = _internals.saved_tensor_hooks()
        self.binding: Callable[[], Any] = nobody  # Weak references, both.
        self.enter: Callable[[], Any] = nobody
        self.owner: Any = None  # The model's slots.
        self.inputs: list[Tensor] = []  # What autograd differentiates, one for each live weight.
        self.gathered: list[list[int]] = []  # The units that some rank used, for each phase of the call.
        self.fetches: collections.Counter[int] = collections.Counter()
        self.flags: list[bool] = []  # Each weight's `requires_grad`, as the model sees it.
        self.frozen: set[int] = set()  # Live weights whose flag the model turned off.
        self.widened: dict[int, torch.dtype] = {}  # Weights that the model cast, as by `module.float()`.
        self.hooked: set[int] = set()  # Weights with a hook that runs once `.grad` is there.
        self.held: dict[int, Callable[[Tensor], None]] = {}  # Takers of whole gradients that are reduced later.
        self.lent: collections.deque[tuple[Tensor, Weight | None]] = collections.deque()
        self.scribbled: list[tuple[Weight, Tensor]] = []  # With a flag, still on the device.
        self.passes = 0
        self.kept: dict[int, Tensor] = {}  # Whole gradients from a backward pass inside the call.
        self.pending: dict[int, dict[int, Tensor]] = {}  # Whole gradients that are not sent yet, by unit.
        self.means: dict[int, Tensor] = {}
        self.got = self.settled = 0  # A bit for each weight with a gradient: on this rank, and on any.
        self.suspects: list[tuple[Weight, Tensor]] = []

    # ---- Weights

    def fetch(self, weight: Weight) -> Tensor:
        if not self.running and _internals.version(self.shards[weight.index]) != self.versions[weight.index]:
            raise RuntimeError(
                f"{weight.leaf.name} is needed by an earlier call or its backward pass, but was modified by an "
                "inplace operation, or donated, since that call. Run backward first, or step without donate=True."
            )
        if self.stream is not None and (side := torch.cuda.current_stream(self.device)) != self.stream:
            with torch.cuda.stream(self.stream):  # Units are allocated, filled and freed on the call's stream.
                whole = self.fetch(weight)
            side.wait_stream(self.stream)
            whole.record_stream(side)
            return whole
        unit = self.engine.window.get((self.number, weight.unit))
        if unit is None or not (self.running or self.engine.current.label):
            unit = self._gather(weight)
        return unit[weight.index]

    def _gather(self, weight: Weight) -> dict[int, Tensor]:
        engine, event = self.engine, Event(GATHER, self.number, weight.unit)
        join_backward(self)
        if not engine.current.label:  # A handle that outlived its call. All ranks must then use it alike.
            engine.meet(f"using {weight.leaf.name} after its call ended")
            with engine.inside(Afterwards("a late use of a weight")):
                unit: dict[int, Tensor] = engine.need(self, event)
                engine.meet("the end")
            return unit
        if resident := engine.window.get((self.number, weight.unit)):
            return resident
        while done := self.pending.keys() - {weight.unit}:  # The pass has moved on from those.
            self._reduce(max(done))
        nbytes = self.blueprint.gathers[weight.unit].nbytes
        engine.window.make_room(nbytes, self.budget)
        gathered: dict[int, Tensor] = engine.need(self, event, self._kind_of_pass)
        engine.window.put((self.number, weight.unit), gathered, nbytes)
        self.fetches[weight.unit] += 1
        return gathered

    def lend(self, whole: Tensor, weight: Weight | None) -> None:
        """Keeps a tensor alive while a kernel may have its pointer. A write to a gathered `weight` would be lost."""
        if not any(whole is lent for lent, _ in self.lent):
            self.lent.append((whole, weight))
            self.recall(but=LENT_WEIGHTS)

    def recall(self, but: int = 0) -> None:
        world = self.blueprint.world
        while len(self.lent) > but:
            whole, weight = self.lent.popleft()
            if weight and self.running:
                mine, shard = weight.leaf.part(whole, world.rank, world.ranks), self.shards[weight.index]
                self.scribbled.append((weight, differs(mine, shard.to(mine.dtype)).any()))

    # ---- Gradients

    def receive(self, unit: int, grads: Mapping[int, Tensor], is_complete: bool) -> None:
        self.engine.current.touched[self.number] = self
        for index, grad in grads.items():
            if self.checks_finite:
                self.suspects.append((self.blueprint.weights[index], ~grad.detach().to_dense().isfinite().all()))
            if index in self.held:
                self.held[index](grad)
                continue
            pending = self.pending.setdefault(unit, {})
            pending[index] = pending[index] + grad if index in pending else grad
            self.got |= 1 << index
        if is_complete and unit in self.pending:
            self._reduce(unit)
        elif len(self.pending) > 1:
            self._reduce(next(iter(self.pending)))

    def flush(self) -> None:
        while self.pending:
            self._reduce(next(iter(self.pending)))
        suspects, self.suspects = self.suspects, []
        if weight := first_flagged(suspects):
            raise FloatingPointError(f"the gradient of {weight.leaf.name} is not finite")

    def settle(self, got: int) -> None:
        self.settled, self.got = self.settled | got, 0

    def take_gradients(self) -> list[Tensor | None]:
        """This rank's part of the mean gradient of each live weight, or None if no rank had one."""
        means, settled, self.means, self.settled = self.means, self.settled, {}, 0
        return [means[weight.index] if settled >> weight.index & 1 else None for weight in self.blueprint.live]

    def for_inputs(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """An input that is a `DTensor` needs a `DTensor` for a gradient."""
        triples = zip(self.blueprint.live, self.inputs, grads, strict=True)
        world = self.blueprint.world
        return [wrap(g, w.leaf, world) if g is not None and isinstance(to, DTensor) else g for w, to, g in triples]

    def deliver(self) -> None:
        """Passes on the gradients that the call's own node did not get to return."""
        pairs = zip(self.inputs, self.for_inputs(self.take_gradients()), strict=True)
        if found := [(get_gradient_edge(tensor), grad) for tensor, grad in pairs if grad is not None]:
            torch.autograd.backward([edge for edge, _ in found], [grad for _, grad in found], retain_graph=True)

    def discard(self) -> None:
        self.kept, self.pending, self.means, self.suspects = {}, {}, {}, []
        self.got = self.settled = 0
        self.lent.clear()

    def _reduce(self, unit: int) -> None:
        self.engine.need(self, Event(REDUCE, self.number, unit), self._kind_of_pass)

    # ---- Serving

    def start(self, event: Event) -> Callable[[], Any]:
        if event.kind == GATHER:
            return self.blueprint.gathers[event.unit].start_gather(self.shards)
        finish = self.blueprint.reductions[event.unit].start_reduce(self.pending.get(event.unit, {}))
        self.pending.pop(event.unit, None)

        def accumulate() -> None:
            for index, mean in finish().items():
                self.means[index] = self.means[index].add_(mean) if index in self.means else mean

        return accumulate

    def backward_plan(self, load: int, bits: Mapping[str, int]) -> tuple[Hashable, Plan]:
        reduces = bool(bits.get("reduces"))
        self.passes += load == 0
        key = (self.key, checksum(self.gathered), load, reduces, self.passes > 1)
        if self.engine.plans.get(key) is not None or load or len(self.gathered) != 1:
            return key, ()
        return key, _plans.mirrored(self.gathered[0], set(self.blueprint.live_units) if reduces else set())

    def _kind_of_pass(self) -> dict[str, int]:
        if _internals.backward_id() == -1 or len(self.held) == len(self.inputs) > 0:
            return {}
        enter = self.enter()
        return {"reduces": int(_internals.fills_every_leaf() or (enter is not None and _internals.will_run(enter)))}


class Afterwards(Activity):
    """The use of a handle that outlived its call. It has no plan."""

    def next_phase(self) -> tuple[Hashable, Plan, int]:
        return None, (), 0


def differs(first: Tensor, second: Tensor) -> Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())


def first_flagged(flags: list[tuple[Weight, Tensor]]) -> Weight | None:
    """Reads all flags with one wait for the device."""
    values = torch.stack([flag for _, flag in flags]).tolist() if flags else []
    return next((weight for (weight, _), value in zip(flags, values, strict=True) if value), None)
