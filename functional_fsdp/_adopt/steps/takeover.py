"""Takes an optimizer's step for it, from the last hook before its own `step`."""

import abc
import contextlib

import torch
from torch.optim import Optimizer

from functional_fsdp._torch.typedefs import Args, Kwargs


class Takeover(abc.ABC):
    """There is one for each optimizer. A hook cannot skip the real step, but can give it another `self`."""

    def __init__(self) -> None:
        self._hook = contextlib.ExitStack()
        self._before_step = torch.compiler.disable(self._take_step)

    def register_last(self, optimizer: Optimizer) -> None:
        """Moves this hook behind the user's own, which may change the gradients."""
        self._hook.close()
        self._hook.enter_context(optimizer.register_step_pre_hook(self._before_step))

    @abc.abstractmethod
    def step(self, optimizer: Optimizer) -> Optimizer:
        """Takes the step and returns an optimizer with nothing to do, or declines, and returns the one that it got."""

    def _take_step(
        self, optimizer: Optimizer, args: Args, kwargs: Kwargs
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        if not any(hasattr(weight, "_shard_owner") for group in optimizer.param_groups for weight in group["params"]):
            return None  # The model was released.
        given, *rest = args
        if given is not optimizer:
            return None  # An earlier hook has taken the step, or has passed it to another optimizer.
        closure = rest.pop(0) if rest else kwargs.get("closure")
        if rest or kwargs.keys() - {"closure"}:
            raise TypeError(f"on sharded weights, {type(optimizer).__name__}.step takes no argument but a closure")
        if not closure:
            return (self.step(optimizer),), {}
        with torch.enable_grad():
            loss = closure()
        return (self.step(optimizer),), {"closure": lambda: loss}
