"""One call, from the handshake that opens it to the one that closes it."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _internals, _parameter, _plans, _precision, _tape
from ._binding import Binding
from ._engine import Activity
from ._nodes import make_handles
from ._outputs import Outputs
from ._params import Params
from ._plans import Plan
from ._supply import Supply
from ._writes import Writes

if TYPE_CHECKING:
    from ._shard import ShardFn

__all__ = ["_parameter"]  # Importing it completes `Handle`.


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
    def __init__(self, label: str, supply: Supply) -> None:
        super().__init__(label)
        self._supply, self._phases = supply, 0
        self.pinned[supply.number] = supply

    def next_phase(self) -> tuple[Hashable, Plan, int]:
        supply, self._phases = self._supply, self._phases + 1
        key = supply.key, self._phases
        is_new = self._phases == 1 and supply.engine.plans.get(key) is None
        return key, _plans.in_module_order(len(supply.blueprint.units)) if is_new else (), supply.number

    def phase_ended(self, gathered: list[int]) -> None:
        self._supply.gathered.append(gathered)


def call(method: Method, params: Params, args: Any, kwargs: Any) -> Any:
    shard_fn = method.shard_fn
    engine, slots = shard_fn._world.engine, shard_fn._slots
    _tape.join(engine)
    with engine.together(), _internals.outside_transforms():
        tree = slots.read()
        supply, buffers, stamp = shard_fn._open(params, method)
    label = f"the call {supply.key} with Params #{stamp:04x}"
    engine.meet(label)
    engine.register(supply)
    supply.running, flags, first_node = True, list(supply.flags), _internals.next_node_number()
    dtype = shard_fn._activation_dtype

    def body() -> Outputs:
        if method.ranks is not None and engine.rank not in method.ranks:
            return Outputs(None)
        given, named = (args, kwargs) if dtype is None else _precision.cast_inputs((args, kwargs), dtype)
        return Outputs(method.fn(slots.model, *given, **named))

    stopped = None
    try:
        with engine.inside(Forward(label, supply)):
            with _internals.outside_transforms():
                with _internals.no_overrides():
                    token, handles = make_handles(supply)
                binding = Binding(slots, tree, supply, handles)
                with torch.inference_mode(False), torch.no_grad():
                    binding.add_buffers(buffers, dtype)
            sources = [handle._source for handle in handles]
            try:
                outputs, left = binding.call(body)
            except _internals.RecomputationDone as done:  # A checkpoint around this call has what it came for.
                stopped, outputs, left = done, Outputs(None), {}
            writes = Writes(binding, sources, params)
            writes.look_at_flags(flags)
            writes.look_at_buffers(left, buffers, exactly=not method.returns_state)
            if not method.returns_state:
                writes.refuse()
            bits = _close(supply, writes, outputs.differentiable())
    finally:
        supply.running = False
    if stopped:
        try:
            raise stopped
        finally:
            del stopped
    if supply.settled:
        supply.deliver()
    result = outputs.value
    if bits["outputs"] and torch.is_grad_enabled():
        with _internals.outside_transforms():
            result = outputs.tie(binding, token, bits["outputs"], first_node)
    _remember(binding, token, params, is_differentiable=bool(bits["outputs"]))
    return (result, writes.new_params()) if method.returns_state else result


def _close(supply: Supply, writes: Writes, differentiable: int) -> dict[str, int]:
    engine = supply.engine
    kept, supply.kept = supply.kept, {}  # What a `.backward()` inside the call left in `.grad`.
    for unit in sorted({supply.blueprint.weights[index].unit for index in kept}, reverse=True):
        grads = {w.index: kept.pop(w.index).detach() for w in supply.blueprint.units[unit] if w.index in kept}
        supply.receive(unit, grads, is_complete=True)
    if supply.got:
        engine.collect(supply)
    bits = engine.meet("the end of the call", writes.report() | {"outputs": differentiable})
    writes.check_agreement(bits)
    return bits


def _remember(binding: Binding, token: Tensor | None, params: Params, is_differentiable: bool) -> None:
    """This rank must be able to serve the call's backward pass, even if its own loss drops the outputs."""
    tapes = [tape for tape in _tape.running if tape.is_recording]
    if is_differentiable or token is not None:
        for tape in tapes:
            tape.calls.append((binding, token))
        if not tapes:
            params._calls.append(binding.supply)
    else:
        binding.supply.engine.window.drop(binding.supply.number)
