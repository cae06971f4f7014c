"""The interface of a weight that is no plain tensor, such as a quantised or a tensor-parallel one.

It is stored as one or more plain tensors, which are ordinary leaves, and is made again around their handles in a call.
"""

import abc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

Patch = tuple[dict[str, object], str, object]  # An object's attributes, a name, and its value while a call is bound.


class Wrapper(abc.ABC):
    """Takes one such weight apart and puts it together.

    Its leaves have consecutive indices, and the model's own tensor, `own`, stands for the first.
    """

    leaves = 1  # How many plain tensors it is made of.
    first_class: type = nn.Parameter  # The class that the first leaf's handle pretends to have.

    def __init__(self, own: Any) -> None:
        self.own = own

    @abc.abstractmethod
    def around(self, handles: Sequence[Tensor]) -> tuple[Tensor, list[Patch]]:
        """What a call sees in the weight's slot, and in the other places where the model keeps its parts."""

    @abc.abstractmethod
    def values(self) -> list[Tensor]:
        """The plain tensors that the model's own weight is made of now."""

    @abc.abstractmethod
    def fill(self, values: Sequence[Tensor]) -> None:
        """Makes the model's own weight out of these, which may be on another device."""


def meta_like(tensor: Tensor) -> Tensor:
    """A tensor with the same shape, strides and dtype, on the meta device."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
