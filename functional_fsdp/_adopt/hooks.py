"""Runs the gradient hooks of adopted Parameters.

The hooks stay on the Parameter itself, and so mean the same whenever they were registered. One from `register_hook`
sees this rank's whole gradient, as under DDP. One that runs after accumulation sees the averaged `.grad` when the
backward pass is over, so it may take an optimizer's step.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._call.binding import run_hooks

REGISTER = frozenset({"register_hook", "register_post_accumulate_grad_hook"})


class _AccumulationHooks:
    """Holds back the hooks that run after accumulation until the outermost backward pass is over."""

    def __init__(self) -> None:
        self._due: dict[int, Tensor] = {}  # The weights whose gradient has arrived, by their numbers.
        _torch.around_backward(self._around_backward)

    def note_gradient(self, reference: weakref.ref[Tensor], shard: Tensor) -> None:
        weight = reference()
        if weight is not None:
            self._due[vars(weight)["_number"]] = weight

    @contextlib.contextmanager
    def _around_backward(self) -> Iterator[None]:
        is_outermost = _torch.backward_id() == -1
        try:
            yield
            # All ranks run them in one order, since a hook may communicate.
            due = [self._due[number] for number in sorted(self._due, reverse=True)] if is_outermost else []
        finally:
            if is_outermost:
                self._due.clear()
        for weight in due:
            with _torch.no_overrides():
                hooks = _torch.accumulation_hooks(weight)
            with torch.no_grad():
                for hook in hooks:
                    hook(weight)


@functools.cache
def _accumulation_hooks() -> _AccumulationHooks:
    """There is one for the process, as there is one autograd engine. It is installed at the first such hook."""
    return _AccumulationHooks()


def register(method: Callable[..., object], weight: Tensor, hook: Callable[..., object]) -> object:
    """Calls one of the `REGISTER` methods on the Parameter itself, and returns its handle."""
    with _torch.no_overrides():
        removable = method(weight, hook)
    follow(weight)
    return removable


def follow(weight: Any) -> None:
    """If the weight has hooks that wait for its gradient, makes its shard report that."""
    shard = weight._shard
    with _torch.no_overrides():
        if _torch.accumulation_hooks(weight) and shard.requires_grad and not _torch.accumulation_hooks(shard):
            note_gradient = functools.partial(_accumulation_hooks().note_gradient, weakref.ref(weight))
            shard.register_post_accumulate_grad_hook(note_gradient)


def shard_with_hooks(weight: Any) -> Tensor:
    """The weight's shard, for a use outside a call, made to run the weight's hooks on its gradient."""
    shard: Tensor = weight._shard
    with _torch.no_overrides():
        if not (_torch.gradient_hooks(weight) and shard.requires_grad):
            return shard
    used = shard.view_as(shard)
    used.register_hook(functools.partial(_run_on_the_whole, weight))
    return used


def _run_on_the_whole(weight: Tensor, grad: DTensor) -> Tensor:
    whole: Any = run_hooks(weight, grad.full_tensor())
    return torch.empty_like(grad).copy_(whole)
