"""A copy of a model without values, on which its own code can run: to initialise it, or to merge adapters."""

import copy
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from functional_fsdp import _torch


class TensorSlot(NamedTuple):
    """Where a module keeps a weight or a buffer."""

    path: str  # Of the module.
    table: dict[str, Tensor]
    name: str


def meta_copy(model: nn.Module) -> nn.Module:
    """The same module tree with its tensors on the meta device. Ties are kept.

    `deepcopy` would copy every attribute too, and fails on some.
    """
    copies: dict[int, object] = {id(None): None}

    def copy_of(value: nn.Module | Tensor | None) -> object:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, Tensor):
            copies[id(value)] = parameter_like(torch.empty(value.shape, dtype=value.dtype, device="meta"), like=value)
        elif value is not None:
            module = object.__new__(type(value))
            copies[id(value)] = module
            for name, attribute in vars(value).items():
                vars(module)[name] = copy.copy(attribute) if isinstance(attribute, list | dict | set) else attribute
            for table in (*_torch.tables(module), _torch.children(module)):
                table.update({name: copy_of(item) for name, item in table.items()})
        return copies[id(value)]

    return cast(nn.Module, copy_of(model))


def parameter_like(values: Tensor, like: Tensor) -> Tensor:
    """The values as a Parameter if `like` is one, so that they can take its place in a module."""
    return nn.Parameter(values, requires_grad=False) if isinstance(like, nn.Parameter) else values


def slots_of(model: nn.Module) -> Iterator[TensorSlot]:
    """The slot of each weight and buffer.

    Writing to a table avoids `setattr`, which would run the module's own hooks.
    """
    for path, module in model.named_modules():
        for table in _torch.tables(module):
            yield from (TensorSlot(path, table, name) for name, tensor in table.items() if tensor is not None)
