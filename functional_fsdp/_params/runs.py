"""Small tensors that lie end to end in one buffer, as a unit's gradients do, taken as one flat tensor.

A kernel for a list still costs an allocation for each result, and a launch for every few dozen tensors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from functional_fsdp import _torch

LONGEST_RUN = 2**20  # In elements. More would save little, and one long sum is less exact than several.


class Run(NamedTuple):
    """A tensor that has the elements of all these parts, in order. If there is only one, it is that."""

    joined: Tensor
    parts: list[Tensor]

    def split(self, result: Tensor) -> list[Tensor]:
        """Each part's share of an element-wise result for `joined`."""
        if len(self.parts) == 1:
            return [result]
        start = self.joined.storage_offset() - result.storage_offset()
        return [result.as_strided(part.shape, part.stride(), part.storage_offset() - start) for part in self.parts]


def runs_of(tensors: Sequence[Tensor]) -> list[Run]:
    """The tensors in order, with neighbours joined unless a derivative must follow each."""
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if is_recorded or _torch.has_tangents():
        return [Run(tensor, [tensor]) for tensor in tensors]
    groups: list[list[Tensor]] = []
    following = None  # Where a tensor must start to join the last group.
    room = 0
    for tensor in tensors:
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
        if not is_plain or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            groups.append([tensor])
            following = None
            continue
        storage, dtype, offset, size = tensor.untyped_storage(), tensor.dtype, tensor.storage_offset(), tensor.numel()
        if (storage, dtype, offset) == following and size <= room:
            groups[-1].append(tensor)
            room -= size
        else:
            groups.append([tensor])
            room = LONGEST_RUN - size
        following = storage, dtype, offset + size
    return [Run(_joined(parts), parts) for parts in groups]


def _joined(parts: list[Tensor]) -> Tensor:
    first, last = parts[0], parts[-1]
    if len(parts) == 1:
        return first
    return first.as_strided((last.storage_offset() + last.numel() - first.storage_offset(),), (1,))
