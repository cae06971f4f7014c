"""Gradient hooks stay on an adopted Parameter itself, and so mean the same whenever they were registered.

One from `register_hook` sees this rank's whole gradient, as under DDP. One that runs after accumulation sees the
averaged `.grad` when the backward pass is over, so it may take an optimizer's step.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._call.binding import run_hooks

REGISTER = frozenset({"register_hook", "register_post_accumulate_grad_hook"})
_due: dict[int, Any] = {}  # The weights whose gradient has arrived, by their numbers.


def register(method: Callable[..., Any], weight: Any, hook: Callable[..., Any]) -> Any:
    with _torch.no_overrides():
        removable = method(weight, hook)
    follow(weight)
    return removable


def follow(weight: Any) -> None:
    """If the weight has hooks that wait for its gradient, makes its shard report that."""
    shard = weight._shard
    with _torch.no_overrides():
        if _torch.accumulation_hooks(weight) and shard.requires_grad and not _torch.accumulation_hooks(shard):
            _watch_autograd()
            shard.register_post_accumulate_grad_hook(functools.partial(_note, weakref.ref(weight)))


def watched(weight: Any) -> Tensor:
    """The shard, for a use outside a call, whose gradient the weight's hooks must see too."""
    shard: Tensor = weight._shard
    with _torch.no_overrides():
        if not (_torch.gradient_hooks(weight) and shard.requires_grad):
            return shard
    used = shard.view_as(shard)
    used.register_hook(functools.partial(_run_on_the_whole, weight))
    return used


def _run_on_the_whole(weight: Any, grad: Any) -> Tensor:
    whole: Any = run_hooks(weight, grad.full_tensor())
    return torch.empty_like(grad).copy_(whole)


def _note(held: Callable[[], Any], _: Tensor) -> None:
    if (weight := held()) is not None:
        _due[weight._number] = weight


@functools.cache
def _watch_autograd() -> None:
    _torch.around_backward(_running_due_hooks)


@contextlib.contextmanager
def _running_due_hooks() -> Iterator[None]:
    """All ranks run them in one order, since a hook may communicate."""
    is_outermost = _torch.backward_id() == -1
    try:
        yield
        due = [_due[number] for number in sorted(_due, reverse=True)] if is_outermost else []
    finally:
        if is_outermost:
            _due.clear()
    for weight in due:
        with _torch.no_overrides():
            hooks = _torch.accumulation_hooks(weight)
        with torch.no_grad():
            for hook in hooks:
                hook(weight)
