"""Recognises weights that a source holds as codes, which mean nothing without their scales."""

import re
from collections.abc import Collection, Mapping

import torch
from torch import nn

from ..stored import DeferredTensor, InMemory, Refused, dtype_name

SCALE = re.compile(r"scale|absmax|qzeros|SCB")
PACKED = re.compile(r"(?<![^.])(qweight|weight_packed|_weight_qdata|weight\._data)$")  # In the place of "weight".
ADVICE = "Load the unquantised weights, or pass init the state dict of a model that you have dequantised."


def with_codes_refused(
    tensors: Mapping[str, DeferredTensor], model: nn.Module, names: Collection[str], method: str | None
) -> dict[str, DeferredTensor]:
    """Replaces each weight that is stored as codes, unless the model keeps such codes too. `names` are the model's.

    An 8-bit float with no scale beside it, and no `method` in its config, is only a cast, and stays.
    """
    kept = {weight.dtype for weight in model.parameters()}
    has_subclasses = any(_is_wrapper(weight) for weight in model.parameters())
    endings = {_ending(name, count) for name in names for count in (1, 2)}
    scales: dict[str, str] = {}  # By the path of each module that they may belong to.
    for key in tensors:
        path, _, last = key.rpartition(".")
        if SCALE.search(last) and _ending(key, 2) not in endings:
            scales[path] = scales[re.sub(r"(^|\.)weight$", "", path)] = key
    result = dict(tensors)
    for key, deferred in tensors.items():
        weight = PACKED.sub("weight", key)
        scale = scales.get(weight.rpartition(".")[0])
        is_foreign = deferred.dtype not in kept and not has_subclasses and not isinstance(deferred, Refused)
        if isinstance(deferred, InMemory) and _is_wrapper(deferred.tensor) and not has_subclasses:
            how = f"as a {type(deferred.tensor).__name__}"
        elif is_foreign and deferred.dtype == torch.float4_e2m1fn_x2:
            how = "as 4-bit floats"
        elif is_foreign and _may_be_codes(deferred.dtype, weight != key or key.endswith("weight"), scale, method):
            how = f"as {dtype_name(deferred.dtype)}, " + (f"with the scales {scale}" if scale else f"by {method}")
        else:
            continue
        result[weight] = Refused(f"{key} is quantised {how}, and the model's is not. {ADVICE}")
    return result


def _may_be_codes(dtype: torch.dtype, is_weight: bool, scale: str | None, method: str | None) -> bool:
    """Integers count only under a weight's name, since a buffer may be one."""
    is_narrow = dtype.itemsize == 1 if dtype.is_floating_point else is_weight and not dtype.is_complex
    return is_narrow and bool(scale or method)


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a tensor subclass that packs its values, as torchao's do."""
    return hasattr(tensor, "__tensor_flatten__") and not type(tensor).__module__.startswith(
        ("torch.", "functional_fsdp.")
    )


def _ending(name: str, count: int) -> str:
    return ".".join(name.split(".")[-count:])
