"""Applies the `compute_dtype` option to a model: the dtype of each weight, and of the inputs, inside a call."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from functional_fsdp._gather.options import ComputeDtype
from functional_fsdp._params.params import check_dtype


class ComputeDtypes(NamedTuple):
    weights: dict[str, torch.dtype]  # By name. A weight that is not here computes in its stored dtype.
    activations: torch.dtype | None  # What floating inputs are cast to. None without mixed precision.


def choose_dtypes(option: ComputeDtype, weights: Mapping[str, Tensor]) -> ComputeDtypes:
    """The compute dtypes of the floating `weights`. Inputs take the dtype that most of their values compute in."""
    if option is None:
        return ComputeDtypes({}, None)
    chosen = {}
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for name, weight in weights.items():
        if weight.is_floating_point():
            dtype = option(name) if callable(option) else option
            check_dtype(f"the compute dtype of {name}", dtype)
            if dtype is not None:
                chosen[name] = dtype
            sizes[dtype or weight.dtype] += weight.numel()
    if isinstance(option, torch.dtype):
        return ComputeDtypes(chosen, option)
    return ComputeDtypes(chosen, max(sizes, key=sizes.__getitem__, default=None))
