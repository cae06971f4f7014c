"""The private switches of `torch.optim`."""

from typing import Any

import torch
from torch import Tensor

from .typedefs import Func


def allow_uncaptured_steps(optimizer: torch.optim.Optimizer) -> None:
    """A capturable optimizer warns once if it runs uncaptured, as in a warm-up, and each step makes a new one."""
    optimizer._warned_capturable_if_run_uncaptured = True


def bare_step(cls: type[torch.optim.Optimizer]) -> Func | None:
    """A class's `step` without the wrapper that runs the hooks. None if any code in it is not PyTorch's own."""
    step: Any = cls.step
    while step is not None:
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch.optim."):
            return None
        step = getattr(step, "__wrapped__", None)
    return getattr(cls.step, "__wrapped__", None) if hasattr(cls.step, "hooked") else None


def allow_foreach(cls: type[Tensor]) -> None:
    """Optimizers and `clip_grad_norm_` take their fast path only for the exact types in these lists."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for supported in (for_optimizers, for_clipping):
        supported.append(cls)
