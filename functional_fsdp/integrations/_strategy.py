"""What the strategies for Lightning's Trainer and for Fabric have in common."""

from typing import Literal, TypeVar

from lightning.fabric import plugins
from torch import Tensor
from torch.distributed.tensor import DTensor

T = TypeVar("T")
NAME = "functional_fsdp"
DESCRIPTION = "Fully sharded training with functional_fsdp"
StartMethod = Literal["popen", "spawn", "fork", "forkserver"]
# These replace the model's layers, or belong to another strategy.
_FOREIGN = (
    plugins.BitsandbytesPrecision,
    plugins.TransformerEnginePrecision,
    plugins.DeepSpeedPrecision,
    plugins.FSDPPrecision,
    plugins.XLAPrecision,
)


def refuse_precision(plugin: object, *also: type) -> None:
    """Raises for a precision plugin that cannot work on an adopted model, or that is of a class in `also`."""
    if isinstance(plugin, (*_FOREIGN, *also)):
        raise ValueError(
            f"{type(plugin).__name__} cannot be used with FunctionalFSDPStrategy. "
            'Use a precision such as "32-true", "16-mixed", "bf16-mixed" or "bf16-true".'
        )


def plain(value: T) -> T | Tensor:
    """A plain tensor in place of a `DTensor`, such as a gradient's norm, for one of Lightning's collectives."""
    return value.full_tensor().clone() if isinstance(value, DTensor) else value
