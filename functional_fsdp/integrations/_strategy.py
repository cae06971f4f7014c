"""What the strategies for Lightning's Trainer and for Fabric have in common."""

from typing import Any, Literal

from lightning.fabric import plugins
from torch.distributed.tensor import DTensor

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
    if isinstance(plugin, (*_FOREIGN, *also)):
        raise ValueError(
            f"{type(plugin).__name__} cannot be used with FunctionalFSDPStrategy. "
            'Use a precision such as "32-true", "16-mixed", "bf16-mixed" or "bf16-true".'
        )


def plain(value: Any) -> Any:
    """A number that was computed from shards, such as a gradient's norm, is the same on all ranks."""
    return value.full_tensor().clone() if isinstance(value, DTensor) else value
