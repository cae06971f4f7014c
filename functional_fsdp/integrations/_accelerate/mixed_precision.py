"""The part of accelerate's `prepare_model` that a sharded model needs."""

from collections.abc import Callable
from typing import Any

from accelerate.utils import DynamoBackend  # type: ignore[import-untyped]
from torch import nn


def prepare_without_ddp(accelerator: Any, prepare: Callable[..., object], model: nn.Module) -> object:
    """Registers a model and applies mixed precision. `evaluation_mode` is what leaves out DDP."""
    plugin = accelerator.state.dynamo_plugin
    backend = plugin.backend
    plugin.backend = DynamoBackend.NO  # The blocks are compiled, and not the whole.
    try:
        return prepare(model, device_placement=False, evaluation_mode=True)
    finally:
        plugin.backend = backend
