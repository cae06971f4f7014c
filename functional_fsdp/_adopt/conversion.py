"""`model.to(...)` and its relatives, for an adopted model."""

import torch
from torch import Tensor, nn

from functional_fsdp import _torch
from functional_fsdp._torch.typedefs import Args, Func, Kwargs


def convert(module: nn.Module, _: str, apply: Func, args: Args, kwargs: Kwargs) -> object:
    """The route of `_apply`. Buffers are converted as ever, and weights can change their dtype but not their device."""
    change = args[0] if args else kwargs["fn"]
    dtypes = {}
    for dtype, device, is_shard in {_kind_of(weight) for weight in module.parameters()}:
        probe = change(torch.empty(0, dtype=dtype, device=device))
        if probe.device != device or (probe.dtype != dtype and not is_shard):
            raise RuntimeError(
                f"an adopted model's weights stay {dtype} on {device}, and cannot become {probe.dtype} on "
                f"{probe.device}. Convert the model before adopt(), or pass adopt a device or a compute_dtype."
            )
        dtypes[dtype] = probe.dtype
    table = _torch.tables(module)[0]
    weights = dict(table)
    table.clear()
    try:
        result = apply(*args, **kwargs)
    finally:
        table.update(weights)
    for weight in weights.values():
        if weight is not None and dtypes.get(weight.dtype, weight.dtype) != weight.dtype:
            _change_dtype(weight, dtypes[weight.dtype])
    return result


def _kind_of(weight: Tensor) -> tuple[torch.dtype, torch.device, bool]:
    """Its dtype, the device that it is used on, and whether it stands for one shard.

    Under offload that shard is on another device. A weight in a call, or a quantised one, stands for none.
    """
    adopter = vars(weight).get("_shard_owner")
    if adopter is None:
        return weight.dtype, weight.device, False
    leaf = adopter.params._layout.leaves.get(vars(weight).get("_leaf_name"))
    return weight.dtype, adopter.shard_fn.device, leaf is not None and not leaf.part_of


@torch.no_grad()
def _change_dtype(weight: Tensor, dtype: torch.dtype) -> None:
    grad = weight.grad
    weight.grad = None
    weight.data = weight.data.to(dtype)
    weight.grad = None if grad is None else grad.to(dtype)
