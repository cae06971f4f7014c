"""Takes an optimizer's step for it, from the last hook before its own `step`."""

import abc
import contextlib
import functools

import torch
from torch.optim import Optimizer

from functional_fsdp._torch.typedefs import Args, Func, Kwargs


class Takeover(abc.ABC):
    """There is one for each optimizer. A hook cannot skip the real step, but can give it another `self`."""

    def __init__(self) -> None:
        self._hook = contextlib.ExitStack()

    def register_last(self, optimizer: Optimizer) -> None:
        """Moves this hook behind the user's own, which may change the gradients."""
        self._hook.close()
        self._hook.enter_context(optimizer.register_step_pre_hook(functools.partial(_uncompiled_hook(), self)))

    @abc.abstractmethod
    def step(self, optimizer: Optimizer) -> Optimizer:
        """Takes the step and returns an optimizer with nothing to do, or declines, and returns the one that it got."""


def _before_step(
    takeover: Takeover, optimizer: Optimizer, args: Args, kwargs: Kwargs
) -> tuple[tuple[object, ...], dict[str, object]] | None:
    if not any(hasattr(weight, "_shard_owner") for group in optimizer.param_groups for weight in group["params"]):
        return None  # The model was released.
    _, *rest = args
    closure = rest.pop(0) if rest else kwargs.get("closure")
    if rest or kwargs.keys() - {"closure"}:
        raise TypeError(f"on sharded weights, {type(optimizer).__name__}.step takes no argument but a closure")
    if not closure:
        return (takeover.step(optimizer),), {}
    with torch.enable_grad():
        loss = closure()
    return (takeover.step(optimizer),), {"closure": lambda: loss}


@functools.cache
def _uncompiled_hook() -> Func:
    """It is made at first use, since that loads the compiler."""
    hook: Func = torch.compiler.disable(_before_step)
    return hook
