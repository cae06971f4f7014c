"""A module's own tables, which are read directly since `named_parameters` costs more than the rest of a call."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.stateless import _reparametrize_module

from .typedefs import Func

FLATTEN_RNN_WEIGHTS = torch._cudnn_rnn_flatten_weight


def children(module: nn.Module) -> Any:
    return module._modules


def tables(module: nn.Module) -> tuple[Any, Any]:
    return module._parameters, module._buffers


all_tables = operator.attrgetter("_parameters", "_buffers", "_modules")
WEIGHTS = "_parameters"  # The key of the first in a module's `__dict__`, where `__getattr__` looks for it.


def module_over(parameters: Any, buffers: Any) -> nn.Module:
    """A bare module that shares another's tables, and none of its properties or hooks."""
    module = nn.Module()
    module._parameters = parameters
    module._buffers = buffers
    return module


reparametrized = _reparametrize_module  # The inside of `functional_call`, as a context manager.
CALL_SLOT = "_compiled_call_impl"  # If set on a module, it runs in place of the hooks and `forward`. Copies drop it.


def module_call(module: nn.Module) -> Func:
    """What calling the module runs now."""
    call: Func = vars(module).get(CALL_SLOT) or module._call_impl
    return call


def uncompiled_call(module: nn.Module) -> Func:
    """The hooks and `forward`."""
    return module._call_impl


def forget_flat_weights(rnn: nn.RNNBase) -> None:
    """An RNN keeps a list of the weights it last saw. This points the list at the slots again."""
    rnn._update_flat_weights()


def reset_method(module: nn.Module) -> Callable[[], object] | None:
    """A module's `reset_parameters`, if any. `nn.MultiheadAttention` and `nn.Transformer` keep theirs private."""
    method = getattr(type(module), "reset_parameters", None) or getattr(type(module), "_reset_parameters", None)
    return method and method.__get__(module)
