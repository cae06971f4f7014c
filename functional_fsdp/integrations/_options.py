"""The options of `shard` that a framework's user can give, and the adoption that they lead to."""

import dataclasses
import datetime

import torch
import torch.distributed as dist
from torch import nn

from .._adopt.adopted import adopt
from .._adopt.adopter import Adopter, adopter_of
from .._remat import Remat
from .._shard import ComputeDtype


@dataclasses.dataclass(frozen=True)
class Options:
    compute_dtype: ComputeDtype
    remat: Remat
    keep: float
    check_finite: bool
    timeout: datetime.timedelta | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, datetime.timedelta | None):
            raise TypeError(f"timeout is a datetime.timedelta, as for Lightning's own strategies, not {self.timeout!r}")

    def adopt(self, model: nn.Module, device: torch.device) -> Adopter:
        """The whole model never reaches the device. The user may have adopted it, to fill it from files say."""
        if (adopter := adopter_of(model)) is None:
            adopter = adopt(model, device=device, **vars(self))._adopter
        elif given := [name for name, value in vars(self).items() if value and name != "timeout"]:
            raise ValueError(f"the model is adopted already, so give {' and '.join(given)} to adopt instead")
        elif dist.is_initialized() and adopter.params._world.ranks != dist.get_world_size():
            raise ValueError("the model must be sharded over all ranks. Adopt it after they start, and with no mesh.")
        model.to(device)  # For state that is neither a weight nor a buffer, such as a metric's.
        return adopter
