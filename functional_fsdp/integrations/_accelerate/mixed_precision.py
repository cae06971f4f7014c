"""The part of accelerate's `prepare_model` that a sharded model needs."""

from collections.abc import Callable
from typing import Any

from accelerate.utils import DynamoBackend  # type: ignore[import-untyped]
from torch import nn

from functional_fsdp._torch.compiler.compiled_modules import unwrapped


def prepare_without_ddp(accelerator: Any, prepare: Callable[..., object], model: nn.Module) -> object:
    """Registers a model and applies mixed precision. `evaluation_mode` is what leaves out DDP.

    That goes inside any `torch.compile`, whose own `forward` a call skips.
    """
    plugin = accelerator.state.dynamo_plugin
    backend = plugin.backend
    plugin.backend = DynamoBackend.NO  # The blocks are compiled, and not the whole.
    try:
        inner = prepare(unwrapped(model), device_placement=False, evaluation_mode=True)
    finally:
        plugin.backend = backend
    registered = (model if each is inner else each for each in accelerator._models)
    accelerator._models = list(dict.fromkeys(registered))
    return model
