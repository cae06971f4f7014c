"""One call's shards and gradients: what a rank needs in order to serve that call's collectives.

Handles and autograd nodes point here, and nothing here points back at them, so a call is freed without the
garbage collector.
"""

import collections
import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._comm.coordinator import Activity, Coordinator
from functional_fsdp._comm.handshake import checksum
from functional_fsdp._comm.messages import Weight
from functional_fsdp._comm.streams import CallStream
from functional_fsdp._schedule import plans
from functional_fsdp._schedule.pending import PendingCollective, Stages
from functional_fsdp._schedule.phase import Prefetch
from functional_fsdp._schedule.plans import GATHER, REDUCE, Event, Plan
from functional_fsdp._sharded import wrap
from functional_fsdp._tracing import jit_trace

from .backward import join_backward
from .call_spec import CallSpec
from .options import Options
from .write_detector import changes

PENDING_UNITS = 2  # Units whose whole gradients autograd may hold while it waits for more, as for a tied embedding.
_NO_RANGE = contextlib.nullcontext()
LENT_WEIGHTS = 8  # Weights kept alive because a kernel has their pointer.
STORED_WEIGHTS = 2  # Weights kept in their stored dtype, for a loop that writes row by row.


def nobody() -> None:
    """A weak reference to nothing."""


class Lent(NamedTuple):
    whole: Tensor
    weight: Weight | None
    stream: torch.cuda.Stream | None  # The kernel's, if that is a side stream.


class CallState:
    def __init__(self, spec: CallSpec, shards: list[Tensor], key: str, options: Options) -> None:
        self.spec, self.shards, self.key, self.options = spec, shards, key, options
        self.coordinator: Coordinator = spec.world.coordinator
        self.device, self.device_type = spec.topology.device, spec.topology.device.type
        self.budget = max(2 * spec.block_bytes, options.keep)
        self.prefetch = Prefetch(spec.topology.stages, 0, spec.block_bytes // 256)
        if options.prefetch is not None:
            self.prefetch = Prefetch(0, options.prefetch)
        self.cache, self.cache_version = self.coordinator.cache, 0  # Where its whole units are, and under which number.
        self.is_warm = False  # An earlier call left them there.
        self.home = CallStream(self.device)
        self.versions = [_torch.version(shard) for shard in shards]
        self.number = 0
        self.running = False
        self.may_differentiate = torch.is_grad_enabled()
        self.is_mixed = False
        self.may_write = False  # What it writes to weights is returned.
        self.stored: dict[int, Tensor] = {}  # The last few weights that it gathered in their stored dtype.
        self.outer_hooks = _torch.saved_tensor_hooks()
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
        self.lent: collections.deque[Lent] = collections.deque()
        self.scribbled: list[tuple[Weight, Tensor]] = []  # With a flag, still on the device.
        self.passes = 0
        self.kept: dict[int, Tensor] = {}  # Whole gradients from a backward pass inside the call.
        self.pending: dict[int, dict[int, Tensor]] = {}  # Whole gradients that are not sent yet, by unit.
        self.partial: dict[int, list[Tensor]] = {}  # By unit: means that wait for more before they go to the replicas.
        self.means: dict[int, Tensor] = {}
        self.crosses = spec.topology.replicas.ranks > 1  # Unless `accumulate` will average the replicas, once.
        self.got = self.settled = 0  # A bit for each weight with a gradient: on this rank, and on any.
        self.suspects: list[tuple[Weight, Tensor]] = []

    # ---- Weights

    def fetch(self, weight: Weight) -> Tensor:
        if not self.running:
            self._refuse_if_changed(weight)
        if self.home.side() is not None:
            with self.home.entered():
                whole = self.fetch(weight)
            self.home.give([whole])
            return whole
        unit = self.cache.get((self.cache_version, weight.unit))
        if unit is None or not (self.running or self.coordinator.current.label):
            unit = self._gather(weight)
        return unit[weight.index]

    def fetch_stored(self, weight: Weight) -> Tensor:
        """Unrounded, for a write. To the schedule it is a unit of its own, numbered after the others."""
        if not self.running:
            self._refuse_if_changed(weight)
            if join_backward(self) is None and not self.coordinator.current.label:
                return self.fetch(weight).to(weight.stored)
        if (whole := self.stored.pop(weight.index, None)) is None:
            event = Event(GATHER, self.number, len(self.spec.units) + weight.index)
            with self.home.entered(), self._range("wait", weight.unit):
                whole = self.coordinator.need(self, event, self._kind_of_pass)[weight.index]
        if self.running:
            self.stored = dict([*self.stored.items(), (weight.index, whole)][-STORED_WEIGHTS:])
        self.home.give([whole])
        return whole

    def _refuse_if_changed(self, weight: Weight) -> None:
        if _torch.version(self.shards[weight.index]) != self.versions[weight.index]:
            raise RuntimeError(
                f"{weight.leaf.name} is needed by an earlier call or its backward pass, but was modified by an "
                "inplace operation, or donated, since that call. Run backward first, or step without donate=True."
            )

    def _gather(self, weight: Weight) -> dict[int, Tensor]:
        coordinator, event = self.coordinator, Event(GATHER, self.number, weight.unit)
        join_backward(self)
        if not coordinator.current.label:  # A handle that outlived its call. All ranks must then use it alike.
            coordinator.meet(f"using {weight.leaf.name} after its call ended")
            with coordinator.inside(Afterwards("a late use of a weight")):
                unit: dict[int, Tensor] = coordinator.need(self, event)
                coordinator.meet("the end")
            return unit
        if resident := self.cache.get((self.cache_version, weight.unit)):
            return resident
        while done := self.pending.keys() - {weight.unit}:  # The pass has moved on from those.
            self._reduce(max(done))
        nbytes = self.spec.sizes[weight.unit]
        is_loop = self.options.keep and not self.may_differentiate
        self.cache.make_room(nbytes, self.budget, self.cache_version if is_loop else None)
        with self._range("wait", weight.unit):
            gathered: dict[int, Tensor] = coordinator.need(self, event, self._kind_of_pass)
        self.cache.put((self.cache_version, weight.unit), gathered, nbytes)
        self.fetches[weight.unit] += 1
        return gathered

    def release(self) -> None:
        self.cache.drop(self.cache_version)

    def rows_of(self, weight: Weight, whole: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's rows of a gathered weight, and what they should be."""
        topology = self.spec.topology
        mine = weight.leaf.part(whole, topology.rank, topology.ranks)
        return mine, self.shards[weight.index].detach().to(mine)

    def lend(self, whole: Tensor, weight: Weight | None) -> None:
        """Keeps a tensor alive while a kernel may have its pointer. A write to a gathered `weight` would be lost."""
        side = self.home.side()
        if not any(whole is lent.whole and side == lent.stream for lent in self.lent):
            self.lent.append(Lent(whole, weight, side))
            self.recall(but=LENT_WEIGHTS)

    def recall(self, but: int = 0) -> None:
        while len(self.lent) > but:
            whole, weight, stream = self.lent.popleft()
            if weight and self.running and not jit_trace.script():
                self.home.take((), stream)
                with self.home.entered():
                    self.scribbled += [(weight, flag) for flag in changes([self.rows_of(weight, whole)])]

    # ---- Gradients

    def receive(self, unit: int, grads: Mapping[int, Tensor], is_complete: bool) -> None:
        if (side := self.home.side()) is not None:
            self.home.take(grads.values(), side)
            with self.home.entered():
                return self.receive(unit, grads, is_complete)
        self.coordinator.current.touched[self.number] = self
        for index, grad in grads.items():
            if self.options.check_finite:
                self.suspects.append((self.spec.weights[index], ~grad.detach().to_dense().isfinite().all()))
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
        if self.suspects:
            suspects, self.suspects = self.suspects, []
            with self.home.entered():
                if weight := first_flagged(suspects):
                    raise FloatingPointError(f"the gradient of {weight.leaf.name} is not finite")

    def settle(self, got: int) -> None:
        self.settled, self.got = self.settled | got, 0

    def take_gradients(self) -> list[Tensor | None]:
        """This rank's part of the mean gradient of each live weight, or None if no rank had one."""
        means, settled, self.means, self.settled = self.means, self.settled, {}, 0
        self.home.give(means.values())
        return [means[weight.index] if settled >> weight.index & 1 else None for weight in self.spec.live]

    def for_inputs(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """An input that is a `DTensor` needs a `DTensor` for a gradient."""
        triples = zip(self.spec.live, self.inputs, grads, strict=True)
        world = self.spec.world
        return [
            wrap(g, self.spec.leaves[w.index], world) if g is not None and isinstance(to, DTensor) else g
            for w, to, g in triples
        ]

    def deliver(self) -> None:
        """Passes on the gradients that the call's own node did not get to return."""
        pairs = zip(self.inputs, self.for_inputs(self.take_gradients()), strict=True)
        if found := [(get_gradient_edge(tensor), grad) for tensor, grad in pairs if grad is not None]:
            torch.autograd.backward([edge for edge, _ in found], [grad for _, grad in found], retain_graph=True)

    def discard(self) -> None:
        self.kept, self.pending, self.partial, self.means, self.suspects = {}, {}, {}, {}, []
        self.got = self.settled = 0
        self.lent.clear()

    def _reduce(self, unit: int) -> None:
        self.coordinator.need(self, Event(REDUCE, self.number, unit), self._kind_of_pass)

    # ---- Serving

    def start(self, event: Event, is_last: bool) -> PendingCollective[Any]:
        unit, counters, spec = self._unit_of(event.unit), self.coordinator.watchdog.counters, self.spec
        with self._range("gather" if event.kind == GATHER else "reduce", unit):
            if event.kind == GATHER:
                index = event.unit - len(spec.units)
                route = spec.gathers[unit] if index < 0 else spec.stored_gather(index)
                collective: PendingCollective[Any] = PendingCollective(self.home.carry(route.gather(self.shards)))
                counters.gathers += 1
            else:
                collective = PendingCollective(self.home.carry(self._reduction(unit, is_last)))
                self.pending.pop(unit, None)
                counters.reductions += 1
        return collective

    def size(self, unit: int) -> int:
        return self.spec.sizes[self._unit_of(unit)]

    def _unit_of(self, number: int) -> int:
        """See `fetch_stored`."""
        index = number - len(self.spec.units)
        return number if index < 0 else self.spec.weights[index].unit

    def _reduction(self, unit: int, is_last: bool) -> Stages[None]:
        route = self.spec.reductions[unit]
        waits = self.crosses and not is_last
        goes_on = not waits and (self.crosses or route.topology.host_copier is not None)
        means = yield from route.average(self.pending.get(unit, {}), goes_on)
        for mean, earlier in zip(means, self.partial.pop(unit, ()), strict=False):
            mean.add_(earlier)
        if waits:
            self.partial[unit] = means
            return
        for index, mean in (yield from route.deliver(means, self.crosses)).items():
            self.means[index] = self.means[index].add_(mean) if index in self.means else mean

    def _range(self, doing: str, unit: int) -> contextlib.AbstractContextManager[Any]:
        if not _torch.is_profiling():
            return _NO_RANGE
        return torch.profiler.record_function(f"ff::{doing} {self.spec.names[unit]}")

    def backward_plan(self, load: int, bits: Mapping[str, int]) -> tuple[Hashable, Plan]:
        reduces = bool(bits.get("reduces"))
        self.passes += load == 0
        key = (self.key, self.is_warm, checksum(self.gathered), load, reduces, self.passes > 1)
        if self.coordinator.plans.get(key) is not None or load or len(self.gathered) != 1:
            return key, ()
        used = range(len(self.spec.units)) if self.is_warm else self.gathered[0]
        plan = plans.mirrored(used, set(self.spec.live_units) if reduces else set())
        return key, tuple(step for step in plan if step.kind == REDUCE or self.budget < self.spec.nbytes)

    def _kind_of_pass(self) -> dict[str, int]:
        if _torch.backward_id() == -1 or len(self.held) == len(self.inputs) > 0:
            return {}
        enter = self.enter()
        return {"reduces": int(_torch.fills_every_leaf() or (enter is not None and _torch.will_run(enter)))}


class Afterwards(Activity):
    """The use of a handle that outlived its call. It has no plan."""

    def next_phase(self) -> tuple[Hashable, Plan, int]:
        return None, (), 0


def first_flagged(flags: list[tuple[Weight, Tensor]]) -> Weight | None:
    """Reads all flags with one wait for the device."""
    values = torch.stack([flag for _, flag in flags]).tolist() if flags else []
    return next((weight for (weight, _), value in zip(flags, values, strict=True) if value), None)
