"""The rules of mixed precision for a compiled module, whose weights are no handles."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._arguments import among, name_of, swapped
from .._precision import NORMS, PRODUCTS
from . import dynamo


def may_apply(func: Any, args: Any, kwargs: Any) -> bool:
    name = name_of(func)
    return (name in PRODUCTS or name in NORMS) and len({t.dtype for t in _floats(args, kwargs)}) > 1


def call_mixed(module: nn.Module, args: Any, kwargs: Any) -> Any:
    with Mixed():
        return dynamo.call_module(module, args, kwargs)


class Mixed(TorchFunctionMode):
    """Exists only in a trace. As `_precision.run`, with a Parameter or a view of one where that has a handle."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not may_apply(func, args, kwargs):
            return func(*args, **kwargs)
        name, floats = name_of(func), _floats(args, kwargs)
        weights = [tensor for tensor in floats if isinstance(tensor, nn.Parameter)]
        if name in NORMS and weights:
            dtype = floats[0].dtype
            for tensor in floats:
                dtype = tensor.dtype if tensor.dtype.itemsize > dtype.itemsize else dtype
            spared = floats[0] if name == "batch_norm" and dtype == torch.float32 else None
            args, kwargs = swapped(lambda tensor: tensor if tensor is spared else _cast(tensor, dtype), args, kwargs)
            return func(*args, **kwargs).to(floats[0].dtype)
        if name in PRODUCTS and weights and not torch.is_autocast_enabled(weights[0].device.type):
            args, kwargs = swapped(lambda tensor: _cast(tensor, weights[0].dtype), args, kwargs)
        return func(*args, **kwargs)


def running_statistics(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Those that a norm updates."""
    first = 1 if func in (F.batch_norm, F.instance_norm) else 3
    is_training = args[5] if len(args) > 5 else kwargs.get("training", kwargs.get("use_input_stats", first == 3))
    named = [kwargs.get("running_mean"), kwargs.get("running_var")]
    return among(Tensor, [*args[first : first + 2], *named], None) if is_training else []


def _floats(args: Any, kwargs: Any) -> list[Tensor]:
    return [tensor for tensor in among(Tensor, args, kwargs) if tensor.is_floating_point()]


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
