"""The private switches of `torch.optim`."""

import torch
from torch import Tensor


def allow_uncaptured_steps(optimizer: torch.optim.Optimizer) -> None:
    """A capturable optimizer warns once if it runs uncaptured, as in a warm-up, and each step makes a new one."""
    optimizer._warned_capturable_if_run_uncaptured = True


def allow_foreach(cls: type[Tensor]) -> None:
    """Optimizers and `clip_grad_norm_` take their fast path only for the exact types in these lists."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for supported in (for_optimizers, for_clipping):
        supported.append(cls)
