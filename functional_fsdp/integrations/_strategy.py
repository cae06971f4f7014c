"""What the strategies for Lightning's Trainer and for Fabric have in common."""

import dataclasses
import datetime
from typing import Any, Literal

import torch
from lightning.fabric import plugins
from torch import nn
from torch.distributed.tensor import DTensor

from .._adopt.adopted import Adopted, adopt
from .._remat import Remat
from .._shard import ComputeDtype

NAME = "functional_fsdp"
DESCRIPTION = "Fully sharded training with functional_fsdp"
NO_COMPILE = "a model under torch.compile cannot be sharded by this strategy. Pass the model itself."
StartMethod = Literal["popen", "spawn", "fork", "forkserver"]
# These replace the model's layers, or belong to another strategy.
_FOREIGN = (
    plugins.BitsandbytesPrecision,
    plugins.TransformerEnginePrecision,
    plugins.DeepSpeedPrecision,
    plugins.FSDPPrecision,
    plugins.XLAPrecision,
)


@dataclasses.dataclass(frozen=True)
class Options:
    compute_dtype: ComputeDtype
    remat: Remat
    keep: float
    check_finite: bool
    timeout: datetime.timedelta | None

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, datetime.timedelta | None):
            raise TypeError(f"timeout is a datetime.timedelta, as for Lightning's own strategies, not {self.timeout!r}")

    def adopt(self, model: nn.Module, device: torch.device) -> Adopted:
        """The whole model never reaches the device."""
        adopted = adopt(model, device=device, **vars(self))
        model.to(device)  # For state that is neither a weight nor a buffer, such as a metric's.
        return adopted


def refuse_precision(plugin: object, *also: type) -> None:
    if isinstance(plugin, (*_FOREIGN, *also)):
        raise ValueError(
            f"{type(plugin).__name__} cannot be used with FunctionalFSDPStrategy. "
            'Use a precision such as "32-true", "16-mixed", "bf16-mixed" or "bf16-true".'
        )


def plain(value: Any) -> Any:
    """A number that was computed from shards, such as a gradient's norm, is the same on all ranks."""
    return value.full_tensor().clone() if isinstance(value, DTensor) else value
