"""Frozen weights that a library has quantised. Their packed data and scales are leaves. No library is imported."""

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch

from .base import Quantised, is_plain
from .bitsandbytes import EightBit, FourBit
from .flattened import Flattened

__all__ = ["Flattened", "Quantised", "quantised_in", "quantised_of", "replaced_methods"]


def quantised_in(model: nn.Module) -> dict[int, Quantised]:
    """Finds a model's quantised weights, by the id of the model's own weight."""
    by_id: dict[int, Quantised] = {}
    for path, module in model.named_modules():
        _refuse_stray_scales(path, module)
        for key, weight in _torch.tables(module)[0].items():
            if weight is None or type(weight) is nn.Parameter or not (kind := _kind_of(weight)):
                continue
            name = f"{path}.{key}".lstrip(".")
            if type(weight).__name__ == "WeightWithDynamicFloat8CastTensor":
                raise ValueError(
                    f"{name} is set up for FSDP2's float8 all-gather, and weights are gathered in the compute dtype "
                    "here. Convert the model with enable_fsdp_float8_all_gather=False: it still multiplies in float8."
                )
            if id(weight) not in by_id:
                by_id[id(weight)] = kind(weight, name)
            by_id[id(weight)].modules.append(module)
            if weight.requires_grad:
                raise ValueError(
                    f"{name} is a {type(weight).__name__} and requires a gradient. Such a weight can only be sharded "
                    "frozen: call requires_grad_(False) on it, and train adapters."
                )
    for quantised in by_id.values():
        quantised.note_leaves()
    return by_id


def quantised_of(module: nn.Module, name: str, weight: Tensor) -> Quantised | None:
    """Describes a weight that a module is about to get, if it is quantised by now."""
    kind = _kind_of(weight)
    if kind is None or not kind.is_quantised(weight):
        return None
    quantised = kind(weight, name)
    quantised.modules.append(module)
    quantised.note_leaves()
    return quantised


def replaced_methods(cls: type) -> dict[str, object]:
    """The methods of a weight's class that what stands for the weight, with no memory of its own, must not inherit.

    The `to` of bitsandbytes makes a new weight around its result, which it can do only with a plain tensor.
    """
    return {"to": Tensor.to} if any(base.__module__.startswith("bitsandbytes.") for base in cls.__mro__) else {}


def _refuse_stray_scales(path: str, module: nn.Module) -> None:
    """Refuses scales that belong to no weight. Each rank would use its own, with rank 0's data."""
    has_scales = type(vars(module).get("quant_state")).__module__.startswith("bitsandbytes.")
    if has_scales and not any(hasattr(weight, "quant_state") for weight in _torch.tables(module)[0].values()):
        raise ValueError(
            f"{path or 'the model'} is a {type(module).__name__} with a quant_state that belongs to no Params4bit, "
            "so its scales cannot be sharded with their data. Quantise with Linear4bit."
        )


def _kind_of(weight: Tensor) -> type[Quantised] | None:
    if hasattr(weight, "_shard_owner") or isinstance(weight, DTensor):
        return None
    if not is_plain(weight):
        return Flattened if hasattr(weight, "__tensor_flatten__") else None
    names = {cls.__name__ for cls in type(weight).__mro__ if cls.__module__.startswith("bitsandbytes.")}
    if "Params4bit" in names:
        return FourBit
    return EightBit if "Int8Params" in names and not vars(weight)["has_fp16_weights"] else None
