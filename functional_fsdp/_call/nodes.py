"""The autograd nodes that carry gradients from handles to shards."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from functional_fsdp import _torch
from functional_fsdp._comm.messages import Weight
from functional_fsdp._gather.backward import Backward, join_backward
from functional_fsdp._gather.call_state import CallState
from functional_fsdp._gather.options import Options
from functional_fsdp._handle.handle import Handle, make_weight_handle, plain
from functional_fsdp._tracing import grad_tape


class Enter(Function):
    """Shards in, a token out. Its backward runs after the rest of the call's, and returns the averaged gradients."""

    @staticmethod
    def forward(ctx: Any, supply: CallState, *inputs: Tensor) -> Tensor:
        ctx.supply, supply.enter = supply, weakref.ref(ctx)
        ctx.set_materialize_grads(False)
        return torch.empty((), dtype=torch.float32, device=supply.device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        supply: CallState = ctx.supply
        backward = join_backward(supply)
        if supply.running or backward is None or backward.is_inner(supply):
            return (None,) * (1 + len(supply.inputs))
        supply.coordinator.collect(supply)
        grads = supply.take_gradients()
        if torch.is_grad_enabled():
            link = backward.links.pop(supply.number, None) or Link()
            tokens, link.tokens = [*link.tokens, *(tape.anchor for tape in grad_tape.recording())], []
            grads = Averaged.apply(supply, link, grads, *tokens, *supply.inputs)
        return None, *supply.for_inputs(grads)


class Use(Function):
    """A token in, a unit's handles out. Its backward hands their gradients to the schedule."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, supply: CallState, unit: int) -> tuple[Handle, ...]:
        ctx.supply, ctx.unit = supply, unit
        ctx.set_materialize_grads(False)
        return tuple(make_weight_handle(supply, weight) for weight in supply.spec.live_units[unit])

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor | None) -> tuple[None, None, None]:
        supply: CallState = ctx.supply
        pairs = zip(supply.spec.live_units[ctx.unit], arrived, strict=True)
        grads = {w.index: plain(grad) for w, grad in pairs if grad is not None and w.index not in supply.frozen}
        backward = join_backward(supply)
        binding = supply.binding()
        if supply.running or backward is None:
            for index, grad in grads.items():
                supply.kept[index] = supply.kept[index] + grad if index in supply.kept else grad.clone()
                binding.run_accumulation_hooks(index)
            return None, None, None
        for index in supply.hooked & grads.keys():
            if binding is None:
                name = supply.spec.weights[index].leaf.name
                raise RuntimeError(f"a hook on {name} cannot run once its call's outputs are gone. Use ff.grad.")
            backward.bind(binding)
            supply.kept[index] = grads.pop(index).clone()
            binding.run_accumulation_hooks(index)
            if index in supply.kept:
                grads[index] = supply.kept.pop(index)
        send(backward, supply, ctx.unit, grads, is_complete=True)
        return None, None, None


def send(backward: Backward, supply: CallState, unit: int, grads: dict[int, Tensor], is_complete: bool) -> None:
    """Hands whole gradients to the schedule. A pass that makes a graph marks where they left."""
    if torch.is_grad_enabled() and any(grad.requires_grad for grad in grads.values()):
        supply.held = {}  # A gradient with a graph must come back through `Enter`.
        link = backward.links.setdefault(supply.number, Link())
        link.tokens.append(Sent.apply(link, unit, list(grads), *grads.values()))
        grads = {index: grad.detach() for index, grad in grads.items()}
    supply.receive(unit, grads, is_complete)


class Exit(Function):
    """Ties an output to the call, on a rank where it does not already depend on a weight."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, output: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, Tensor | None]:
        return None, grads[0]


# ---- Higher derivatives. Averaging is linear, and its transpose is a gather.


class Link:
    """Joins the `Sent` nodes of one call and pass to their `Averaged`."""

    cotangents: "Cotangents"

    def __init__(self) -> None:
        self.tokens: list[Tensor] = []


class Cotangents:
    """The cotangents of a call's averaged gradients, served as a call serves its weights."""

    def __init__(self, primal: CallState, given: Sequence[Tensor | None]) -> None:
        coordinator, live = primal.coordinator, primal.spec.live
        has_graph = torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in given)
        has_graph = bool(coordinator.meet("a derivative of a derivative", {"graph": int(has_graph)})["graph"])
        shards = [shard.new_zeros(()).expand_as(shard) for shard in primal.shards]
        for weight, cotangent in zip(live, given, strict=True):
            if cotangent is not None:
                shards[weight.index] = plain(cotangent)
        self.supply = supply = CallState(primal.spec, shards, f"cotangents of {primal.key}", Options())
        supply.owner = primal.owner
        coordinator.register(supply)
        supply.cache_version = supply.number
        coordinator.current.pinned[supply.number] = supply
        self._token: Tensor | None = None
        if has_graph:
            supply.inputs = [shards[weight.index] for weight in live]
            self._token = _enter(supply, *supply.inputs)
        for tape in grad_tape.recording() if torch.is_grad_enabled() else ():
            tape.calls.append((self, self._token))

    def wholes(self, unit: int, indices: list[int]) -> list[Tensor]:
        """A pass that makes a graph saves them, so it gets handles."""
        supply, weights = self.supply, self.supply.spec.weights
        if not torch.is_grad_enabled():
            return [supply.fetch(weights[index]) for index in indices]
        handles = {} if self._token is None else _use(self._token, supply, unit)
        return [handles[weights[at]] if handles else make_weight_handle(supply, weights[at]) for at in indices]


class Sent(Function):
    """Stands where a unit's whole gradients left this rank."""

    @staticmethod
    def forward(ctx: Any, link: Link, unit: int, indices: list[int], *grads: Tensor) -> Tensor:
        ctx.link, ctx.place = link, (unit, indices)
        ctx.set_materialize_grads(False)
        return torch.empty((), dtype=torch.float32, device=grads[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.link.cotangents.wholes(*ctx.place)


class Averaged(Function):
    """Stands where the averaged gradients arrived. Its backward offers their cotangents to all ranks."""

    @staticmethod
    def forward(
        ctx: Any, supply: CallState, link: Link, grads: Sequence[Tensor | None], *inputs: Tensor
    ) -> tuple[Tensor | None, ...]:
        ctx.supply, ctx.link = supply, link
        ctx.set_materialize_grads(False)
        return tuple(None if grad is None else grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[None, ...]:
        join_backward(ctx.supply)
        ctx.link.cotangents = Cotangents(ctx.supply, cotangents)
        return (None,) * len(ctx.needs_input_grad)


def make_handles(supply: CallState) -> tuple[Tensor | None, list[Handle]]:
    """The call's token, if a weight is being differentiated, and a handle for each weight."""
    spec, token = supply.spec, None
    handles: dict[Weight, Handle] = {}
    if supply.inputs:
        for takers in (tape.takers for tape in grad_tape.running if tape.takers):
            pairs = zip(spec.live, map(id, supply.inputs), strict=True)
            supply.held = {weight.index: takers[leaf] for weight, leaf in pairs if leaf in takers}
        if supply.crosses and any(tape.uncrossed.issuperset(map(id, supply.inputs)) for tape in grad_tape.running):
            supply.crosses = False
        token = _enter(supply, *supply.inputs)
        for unit in spec.live_units:
            handles |= _use(token, supply, unit)
    return token, [handles[w] if w in handles else make_weight_handle(supply, w) for w in spec.weights]


_enter: Callable[..., Tensor] = Enter.apply


def _use(token: Tensor, supply: CallState, unit: int) -> dict[Weight, Handle]:
    with _torch.no_overrides():
        made = Use.apply(token, supply, unit)
        _torch.run_first(made[0].grad_fn)
    return dict(zip(supply.spec.live_units[unit], made, strict=True))
