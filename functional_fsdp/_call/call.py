"""One call, from the handshake that opens it to the one that closes it."""

import contextlib
import dataclasses
import inspect
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._comm.coordinator import Activity
from functional_fsdp._gather.call_state import CallState
from functional_fsdp._handle import (
    full_precision,
    parameter,  # noqa: F401  It completes `Handle`.
)
from functional_fsdp._params.params import Params
from functional_fsdp._schedule import plans
from functional_fsdp._schedule.plans import Plan
from functional_fsdp._tracing import grad_tape, jit_trace

from .binding import Binding
from .nodes import make_handles
from .outputs import Outputs
from .writes import Writes

if TYPE_CHECKING:
    from functional_fsdp._shard.function import ShardFn


@dataclasses.dataclass(frozen=True)
class Method:
    """A pure function of Params, made by `ShardFn.method` or `with_state`."""

    shard_fn: "ShardFn"
    fn: Callable[..., Any]
    name: str  # The same on all ranks.
    ranks: tuple[int, ...] | None = None
    returns_state: bool = False

    def __call__(self, params: Params, /, *args: Any, **kwargs: Any) -> Any:
        return call(self, params, args, kwargs)

    def __repr__(self) -> str:
        return f"<sharded {self.name}>"


class Forward(Activity):
    def __init__(self, label: str, supply: CallState) -> None:
        super().__init__(label)
        self._supply, self._phases = supply, 0
        self.pinned[supply.number] = supply

    def next_phase(self) -> tuple[Hashable, Plan, int]:
        supply, self._phases = self._supply, self._phases + 1
        key = supply.key, supply.is_warm, self._phases
        is_new = self._phases == 1 and not supply.is_warm and supply.coordinator.plans.get(key) is None
        return key, plans.in_module_order(len(supply.spec.units)) if is_new else (), supply.number

    def phase_ended(self, gathered: list[int]) -> None:
        self._supply.gathered.append([unit for unit in gathered if unit < len(self._supply.spec.units)])


class Call:
    """Use `running` around the model's code, and then `finish`."""

    def __init__(self, method: Method, params: Params) -> None:
        self._method, self._params = method, params
        self.outputs = Outputs(None)

    @contextlib.contextmanager
    def running(self) -> Iterator[Binding]:
        shard_fn, returns_state = self._method.shard_fn, self._method.returns_state
        coordinator, slots = shard_fn._world.coordinator, shard_fn._slots
        grad_tape.join(coordinator)
        with coordinator.together(), _torch.outside_transforms():
            shard_fn._write_detector.raise_if_late()
            tree = slots.read()
            supply, buffers, stamp = shard_fn._open(self._params, self._method)
            jit_trace.note(shard_fn, supply.shards)
            kept_units, options = shard_fn._kept_units, supply.options
            seen = kept_units.look(supply) if kept_units else None
            news = {"changed": 1} if kept_units and not kept_units.has(seen, supply) else {}
        # A step must look like the last one to skip its handshakes, so it cannot say how many steps the Params took.
        label = f"the call {supply.key} " + ("on the same paths" if options.same_paths else f"with Params #{stamp:04x}")
        coordinator.trusts = options.same_paths
        is_changed = coordinator.check(label, news).get("changed")
        coordinator.register(supply)
        supply.cache_version = supply.number
        if kept_units:
            supply.cache, supply.cache_version = (
                kept_units.cache,
                kept_units.edition_for(supply, seen, is_same=not is_changed),
            )
            supply.is_warm = not is_changed
        supply.running, supply.may_write, flags = True, returns_state, list(supply.flags)
        try:
            with coordinator.inside(Forward(label, supply)), full_precision.for_one_call() as settle_twins:
                with _torch.outside_transforms():
                    first_node = _torch.next_node_number()
                    with _torch.no_overrides():
                        self._token, handles = make_handles(supply)
                    binding = self._binding = Binding(slots, tree, supply, handles, first_node)
                    with torch.inference_mode(False), torch.no_grad():
                        binding.add_buffers(buffers, shard_fn._activation_dtype)
                sources = [handle._source for handle in handles]
                yield binding
                self.writes = Writes(binding, sources, self._params, shard_fn._write_detector)
                self.writes.look_at_flags(flags)
                self.writes.look_at_buffers(buffers, exactly=not returns_state)
                if not returns_state:
                    self.writes.refuse()
                settle_twins(bool(self.writes.weights))
                self._differentiable = _close(supply, self.writes, self.outputs.differentiable())
        except BaseException as error:
            # PyTorch 2.11's `checkpoint` leaves its hooks in force for as long as the traceback holds its frame.
            if _torch.saved_tensor_hooks() != supply.outer_hooks:
                traceback.clear_frames(error.__traceback__)
            raise
        finally:
            supply.running, supply.stored = False, {}

    def finish(self) -> Any:
        binding, result = self._binding, self.outputs.value
        if binding.supply.settled:
            binding.supply.deliver()
        if self._differentiable and torch.is_grad_enabled():
            with _torch.outside_transforms():
                result = self.outputs.tie(binding, self._token, self._differentiable)
        _remember(binding, self._token, self._params, is_differentiable=bool(self._differentiable))
        return result


def call(method: Method, params: Params, args: Any, kwargs: Any) -> Any:
    shard_fn, this = method.shard_fn, Call(method, params)

    def body() -> None:
        if method.ranks is None or shard_fn._world.rank in method.ranks:
            with shard_fn._cast_inputs(args, kwargs) as (given, named):
                result = method.fn(shard_fn.model, *given, **named)
            this.outputs = Outputs(result)
            if inspect.isgenerator(this.outputs.value):
                raise TypeError(
                    f"{method.name} returned a generator, which would run after the call, on the model's own weights. "
                    "Consume it inside the call: shard_fn.method(lambda model: list(...))."
                )

    is_cut_short = False
    with this.running() as binding:
        try:
            binding.call(body)
        except _torch.RecomputationDone:  # A checkpoint around this call has what it came for.
            is_cut_short = True
    if is_cut_short:
        raise _torch.RecomputationDone
    result = this.finish()
    new = this.writes.new_params() if method.returns_state else params
    new = shard_fn._origin_of(params).after_call(new, wrote=bool(this.writes.weights))
    return (result, new) if method.returns_state else result


def _close(supply: CallState, writes: Writes, differentiable: int) -> int:
    """Returns a bit for each output that requires a gradient on some rank."""
    coordinator = supply.coordinator
    kept, supply.kept = supply.kept, {}  # What a `.backward()` inside the call left in `.grad`.
    for unit in sorted({supply.spec.weights[index].unit for index in kept}, reverse=True):
        grads = {w.index: kept.pop(w.index).detach() for w in supply.spec.units[unit] if w.index in kept}
        supply.receive(unit, grads, is_complete=True)
    if supply.got:
        coordinator.collect(supply)
    bits = coordinator.check("the end of the call", writes.report() | {"outputs": differentiable})
    writes.check_agreement(bits)
    return bits["outputs"]


def _remember(binding: Binding, token: Tensor | None, params: Params, is_differentiable: bool) -> None:
    """This rank must be able to serve the call's backward pass, even if its own loss drops the outputs."""
    tapes = [tape for tape in grad_tape.running if tape.is_recording]
    if is_differentiable or token is not None:
        for tape in tapes:
            tape.calls.append((binding, token))
        if not tapes:
            params._calls.append(binding.supply)
    else:
        binding.supply.release()
