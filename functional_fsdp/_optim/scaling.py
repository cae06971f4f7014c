"""Dynamic loss scaling for float16, as a value."""

import dataclasses
import math

import torch
from torch import Tensor

from functional_fsdp._params.clip import global_norm, scaled
from functional_fsdp._torch import pytree
from functional_fsdp._torch.pytree import PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class LossScale:
    """What `torch.amp.GradScaler` keeps, as a pytree. `loss_scale` makes one."""

    factor: Tensor
    good_steps: Tensor  # Since the factor last changed.
    growth_interval: int

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the factor, in float32 at least."""
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.factor

    def unscale(self, grads: PyTree) -> tuple[PyTree, Tensor, "LossScale"]:
        """Returns the true gradients, the `skip` flag for the optimizer's step, and the next scale. Collective.

        The flag is the same on all ranks, and is true if any gradient is not finite. Nothing waits for the device.
        """
        grads = scaled(grads, self.factor.reciprocal())
        skip = ~global_norm(grads).isfinite()
        factor = self.factor.to(skip.device)
        steps = torch.where(skip, 0, self.good_steps.to(skip.device) + 1)
        grows = steps >= self.growth_interval
        moved = torch.where(skip, factor / 2, torch.where(grows, factor * 2, factor))
        factor = torch.where(moved.isfinite() & moved.reciprocal().isfinite(), moved, factor)
        return grads, skip, LossScale(factor, torch.where(grows, 0, steps), self.growth_interval)


_FIELDS = ("factor", "good_steps")
pytree.register_pytree_node(
    LossScale,
    lambda scale: ([scale.factor, scale.good_steps], scale.growth_interval),
    lambda children, interval: LossScale(**dict(zip(_FIELDS, children, strict=True)), growth_interval=interval),
    serialized_type_name="functional_fsdp.LossScale",
    flatten_with_keys_fn=lambda s: ([(pytree.GetAttrKey(n), getattr(s, n)) for n in _FIELDS], s.growth_interval),
)


def loss_scale(initial: float = 2.0**16, growth_interval: int = 2000) -> LossScale:
    """Returns a dynamic loss scale for float16, which follows the rule of `torch.amp.GradScaler`.

    The factor halves when a gradient is not finite. The scale is a pytree, so save it with the rest of a run.

    Args:
        initial: The first factor.
        growth_interval: The number of good steps after which the factor doubles.

    Examples:
        >>> import torch, functional_fsdp as ff
        >>> shard_fn = ff.shard(torch.nn.Linear(2, 1), device="cpu", compute_dtype=torch.float16)
        >>> params, optimizer, scale = shard_fn.init(), ff.optimizer(torch.optim.AdamW), ff.loss_scale()
        >>> grads = ff.grad(lambda params: scale.scale(shard_fn(params, torch.ones(2)).sum()))(params)
        >>> grads, skip, scale = scale.unscale(grads)
        >>> params, state = optimizer.step(params, grads, optimizer.init(params), skip=skip)
        >>> skip, scale.factor
        (tensor(True), tensor(32768.))
    """
    if not 0 < initial < math.inf:
        raise ValueError(f"the initial scale must be positive and finite, not {initial}")
    if not isinstance(growth_interval, int) or growth_interval < 1:
        raise ValueError(f"growth_interval must be a positive number of steps, not {growth_interval!r}")
    factor = torch.tensor(initial, dtype=torch.float32, device="cpu")  # A scalar on the CPU mixes with any device.
    return LossScale(factor, torch.zeros((), dtype=torch.int64, device="cpu"), growth_interval)
