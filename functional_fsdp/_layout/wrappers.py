"""A weight that is no plain tensor is some plain ones, which are ordinary leaves, and a way to wrap their handles."""

import abc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

Patch = tuple[dict[str, Any], str, Any]  # An object's attributes, a name, and its value while a call is bound.


class Wrapper(abc.ABC):
    """Its leaves have consecutive indices, and the model's own tensor stands for the first."""

    leaves = 1
    first_class: type = nn.Parameter  # What the first leaf's handle passes for.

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


def emptied(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
