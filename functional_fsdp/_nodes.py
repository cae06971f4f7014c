"""The autograd nodes that carry gradients from handles to shards."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import _internals
from ._backward import join_backward
from ._handle import Handle, make_weight_handle, plain
from ._supply import Supply


class Enter(Function):
    """Shards in, a token out. Its backward runs after the rest of the call's, and returns the averaged gradients."""

    @staticmethod
    def forward(ctx: Any, supply: Supply, *inputs: Tensor) -> Tensor:
        ctx.supply, supply.enter = supply, weakref.ref(ctx)
        ctx.set_materialize_grads(False)
        return torch.empty((), dtype=torch.float32, device=supply.device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        supply: Supply = ctx.supply
        backward = join_backward(supply)
        if supply.running or backward is None or backward.is_inner(supply):
            return (None,) * (1 + len(supply.inputs))
        supply.engine.collect(supply)
        grads = supply.take_gradients()
        if torch.is_grad_enabled():
            link = backward.links.pop(supply.number, None) or Link()
            tokens, link.tokens = link.tokens, []
            grads = Averaged.apply(supply, link, grads, *tokens, *supply.inputs)  # type: ignore[no-untyped-call]
        return None, *supply.for_inputs(grads)


class Use(Function):
    """A token in, a unit's handles out. Its backward hands their gradients to the schedule."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, supply: Supply, unit: int) -> tuple[Handle, ...]:
        ctx.supply, ctx.unit = supply, unit
        ctx.set_materialize_grads(False)
        return tuple(make_weight_handle(supply, weight) for weight in supply.blueprint.live_units[unit])

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor | None) -> tuple[None, None, None]:
        supply: Supply = ctx.supply
        pairs = zip(supply.blueprint.live_units[ctx.unit], arrived, strict=True)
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
                name = supply.blueprint.weights[index].leaf.name
                raise RuntimeError(f"a hook on {name} cannot run once its call's outputs are gone. Use ff.grad.")
            backward.bind(binding)
            supply.kept[index] = grads.pop(index).clone()
            binding.run_accumulation_hooks(index)
            if index in supply.kept:
                grads[index] = supply.kept.pop(index)
        if torch.is_grad_enabled() and any(grad.requires_grad for grad in grads.values()):
            link = backward.links.setdefault(supply.number, Link())
            link.tokens.append(Sent.apply(link, list(grads), *grads.values()))  # type: ignore[no-untyped-call]
        supply.receive(ctx.unit, grads, is_complete=True)
        return None, None, None


class Exit(Function):
    """Ties an output to the call, on a rank where it does not already depend on a weight."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, output: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, Tensor | None]:
        return None, grads[0]


# ---- Second derivatives. Averaging is linear, and its transpose is a gather.


class Link:
    """Joins the `Sent` nodes of one call and pass to their `Averaged`."""

    def __init__(self) -> None:
        self.tokens: list[Tensor] = []
        self.cotangents: Supply | None = None


class Sent(Function):
    """Stands where a unit's whole gradients left this rank."""

    @staticmethod
    def forward(ctx: Any, link: Link, indices: list[int], *grads: Tensor) -> Tensor:
        ctx.link, ctx.indices = link, indices
        ctx.set_materialize_grads(False)
        return torch.empty((), dtype=torch.float32, device=grads[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        supply: Supply = ctx.link.cotangents
        return None, None, *(supply.fetch(supply.blueprint.weights[index]) for index in ctx.indices)


class Averaged(Function):
    """Stands where the averaged gradients arrived. Its backward offers their cotangents as a call's shards."""

    @staticmethod
    def forward(
        ctx: Any, supply: Supply, link: Link, grads: Sequence[Tensor | None], *inputs: Tensor
    ) -> tuple[Tensor | None, ...]:
        ctx.supply, ctx.link, ctx.inputs = supply, link, len(inputs)
        ctx.set_materialize_grads(False)
        return tuple(None if grad is None else grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[None, ...]:
        if torch.is_grad_enabled() and any(given is not None and given.requires_grad for given in cotangents):
            raise NotImplementedError("derivatives of sharded weights go up to the second order, not the third")
        primal: Supply = ctx.supply
        join_backward(primal)
        primal.engine.meet("a second derivative")
        shards = [shard.new_zeros(()).expand_as(shard) for shard in primal.shards]
        for weight, cotangent in zip(primal.blueprint.live, cotangents, strict=True):
            if cotangent is not None:
                shards[weight.index] = cotangent.detach()
        supply = ctx.link.cotangents = Supply(primal.blueprint, shards, f"cotangents of {primal.key}")
        primal.engine.register(supply)
        primal.engine.current.pinned[supply.number] = supply
        return (None,) * (3 + ctx.inputs)


def make_handles(supply: Supply) -> tuple[Tensor | None, list[Handle]]:
    """The call's token, if a weight is being differentiated, and a handle for each weight."""
    blueprint, handles, token = supply.blueprint, {}, None
    if supply.inputs:
        token = Enter.apply(supply, *supply.inputs)  # type: ignore[no-untyped-call]
        for unit, weights in blueprint.live_units.items():
            made = Use.apply(token, supply, unit)  # type: ignore[no-untyped-call]
            _internals.run_first(made[0].grad_fn)
            handles.update(zip(weights, made, strict=True))
    return token, [handles[w] if w in handles else make_weight_handle(supply, w) for w in blueprint.weights]
