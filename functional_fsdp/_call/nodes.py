"""The autograd nodes that carry gradients from handles to shards.

A call's graph is shards -> `Enter` -> a token -> a `Use` for each unit -> handles -> the model. The token is a scalar
with no meaning, which only makes autograd run `Enter` last.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from functional_fsdp import _torch
from functional_fsdp._gather.backward import Backward, join_backward
from functional_fsdp._gather.call_state import CallState
from functional_fsdp._gather.options import Options
from functional_fsdp._handle.handle import Handle, make_weight_handle, plain
from functional_fsdp._tracing import grad_tape


class Enter(Function):
    """Shards in, a token out. Its backward runs after the rest of the call's, and returns the averaged gradients."""

    @staticmethod
    def forward(ctx: Any, call: CallState, *inputs: Tensor) -> Tensor:
        ctx.call = call
        call.grads.return_through(ctx)
        ctx.set_materialize_grads(False)
        return torch.empty((), dtype=torch.float32, device=call.device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        call: CallState = ctx.call
        backward = join_backward(call)
        if call.is_running or backward is None or backward.is_inner(call):
            return (None,) * (1 + len(call.inputs))
        call.grads.send_held()
        if backward.postpone(call.number):
            return (None,) * (1 + len(call.inputs))
        call.coordinator.collect(call)
        grads = call.grads.take_means()
        if torch.is_grad_enabled():
            link = backward.averaging_links.pop(call.number, None) or AveragingLink()
            tokens = [*link.tokens, *(tape.anchor for tape in grad_tape.recording())]
            link.tokens = []
            grads = Averaged.apply(call, link, grads, *tokens, *call.inputs)
        return None, *call.grads.for_inputs(grads)


class Use(Function):
    """A token in, a unit's handles out. Its backward hands their gradients to the schedule."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, call: CallState, unit: int) -> tuple[Handle, ...]:
        ctx.call = call
        ctx.unit = unit
        ctx.set_materialize_grads(False)
        return tuple([make_weight_handle(call, weight) for weight in call.spec.live_units[unit]])

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor | None) -> tuple[None, None, None]:
        call: CallState = ctx.call
        grads = {
            weight.index: plain(grad)
            for weight, grad in zip(call.spec.live_units[ctx.unit], arrived, strict=True)
            if grad is not None and weight.index not in call.edits.frozen
        }
        backward = join_backward(call)
        binding = call.binding
        if call.is_running or backward is None:  # A pass inside the call fills `.grad`, which is reduced at its end.
            for index, grad in grads.items():
                call.edits.add_grad(index, grad)
                if binding is not None:
                    binding.run_accumulation_hooks(index)
            return None, None, None
        for index in call.hooked & grads.keys():
            if binding is None:
                name = call.spec.weights[index].leaf.name
                raise RuntimeError(f"a hook on {name} cannot run once its call's outputs are gone. Use ff.grad.")
            backward.bind(binding)
            call.edits.set_grad(index, grads.pop(index).clone())
            binding.run_accumulation_hooks(index)
            left = call.edits.take_grad(index)  # A hook may have changed or cleared it.
            if left is not None:
                grads[index] = left
        call.weights.release(ctx.unit)
        send(backward, call, ctx.unit, grads, is_complete=True)
        return None, None, None


def send(backward: Backward, call: CallState, unit: int, grads: dict[int, Tensor], is_complete: bool) -> None:
    """Hands whole gradients to the schedule. In a pass that makes a graph, a `Sent` node marks where they left."""
    if torch.is_grad_enabled() and any(grad.requires_grad for grad in grads.values()):
        call.grads.bypass_sink()
        link = backward.averaging_links.setdefault(call.number, AveragingLink())
        link.tokens.append(Sent.apply(link, unit, list(grads), *grads.values()))
        grads = {index: grad.detach() for index, grad in grads.items()}
    call.grads.receive(unit, grads, is_complete)


class Exit(Function):
    """Ties an output to the call, on a rank where it does not already depend on a weight."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, output: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: object, *grads: Tensor | None) -> tuple[None, Tensor | None]:
        return None, grads[0]


# ---- Higher derivatives. Averaging is linear, and its transpose is a gather.


class AveragingLink:
    """Joins the `Sent` nodes of one call and pass to their `Averaged`, which autograd sees no data flow between."""

    cotangents: "Cotangents"

    def __init__(self) -> None:
        self.tokens: list[Tensor] = []


class Cotangents:
    """The cotangents of a call's averaged gradients. They are sharded, so a new call gathers them as its weights."""

    def __init__(self, primal: CallState, given: Sequence[Tensor | None]) -> None:
        coordinator = primal.coordinator
        live = primal.spec.live
        needs_graph = torch.is_grad_enabled() and any(grad is not None and grad.requires_grad for grad in given)
        has_graph = bool(coordinator.meet("a derivative of a derivative", {"graph": int(needs_graph)})["graph"])
        shards = [shard.new_zeros(()).expand_as(shard) for shard in primal.shards]
        for weight, cotangent in zip(live, given, strict=True):
            if cotangent is not None:
                shards[weight.index] = plain(cotangent)
        inputs = [shards[weight.index] for weight in live] if has_graph else []
        options = Options(same_paths=primal.options.same_paths)
        self.call = call = CallState(primal.spec, primal.model, shards, inputs, f"cotangents of {primal.key}", options)
        call.register()
        coordinator.current.held_by_all[call.number] = call
        self._token = enter(call, *inputs) if has_graph else None
        for tape in grad_tape.recording() if torch.is_grad_enabled() else ():
            tape.calls.append((self, self._token))

    def gather(self, unit: int, indices: list[int]) -> list[Tensor]:
        """The whole cotangents of these weights. A pass that makes a graph saves them, so it gets handles."""
        call = self.call
        weights = [call.spec.weights[index] for index in indices]
        if not torch.is_grad_enabled():
            return [call.weights.fetch(weight) for weight in weights]
        handles = {} if self._token is None else use(self._token, call, unit)
        return [handles[weight.index] if handles else make_weight_handle(call, weight) for weight in weights]


class Sent(Function):
    """Stands where a unit's whole gradients left this rank."""

    @staticmethod
    def forward(ctx: Any, link: AveragingLink, unit: int, indices: list[int], *grads: Tensor) -> Tensor:
        ctx.link = link
        ctx.place = (unit, indices)
        ctx.set_materialize_grads(False)
        return torch.empty((), dtype=torch.float32, device=grads[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.link.cotangents.gather(*ctx.place)


class Averaged(Function):
    """Stands where the averaged gradients arrived. Its backward offers their cotangents to all ranks."""

    @staticmethod
    def forward(
        ctx: Any, call: CallState, link: AveragingLink, grads: Sequence[Tensor | None], *inputs: Tensor
    ) -> tuple[Tensor | None, ...]:
        ctx.call = call
        ctx.link = link
        ctx.set_materialize_grads(False)
        return tuple(None if grad is None else grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[None, ...]:
        join_backward(ctx.call)
        ctx.link.cotangents = Cotangents(ctx.call, cotangents)
        return (None,) * len(ctx.needs_input_grad)


enter: Callable[..., Tensor] = _torch.bare_apply(Enter)
_use = _torch.bare_apply(Use)


def use(token: Tensor, call: CallState, unit: int) -> dict[int, Handle]:
    """Makes the handles of a unit's live weights, under a node that runs as soon as their gradients are complete."""
    with _torch.no_overrides():
        handles = _use(token, call, unit)
        _torch.run_first(handles[0].grad_fn)
    return {weight.index: handle for weight, handle in zip(call.spec.live_units[unit], handles, strict=True)}
