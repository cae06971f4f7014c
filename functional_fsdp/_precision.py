"""Mixed precision inside a call: weights have their compute dtype, and what meets them follows."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _internals
from ._arguments import among, name_of, swapped, written_by
from ._handle import Handle

# Operations that refuse operands of two dtypes.
PRODUCTS = frozenset(
    "linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot addmm addbmm addmv baddbmm einsum tensordot inner "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu cdist lerp "
    "grouped_mm _grouped_mm multi_head_attention_forward scaled_dot_product_attention grid_sample "
    "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell".split()
)
NORMS = frozenset({"layer_norm", "group_norm", "rms_norm", "instance_norm", "batch_norm"})
LOOKUPS = frozenset({"__getitem__", "index_select", "embedding", "gather", "narrow"})
CASTS = frozenset({"float", "double", "half", "bfloat16", "type", "type_as", "to", "as_subclass"})
Arguments = tuple[list[Any], dict[str, Any]]


def run(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs an operation on a handle."""
    if (cast := aligned(func, args, kwargs)) is None:
        return func(*args, **kwargs)
    result = func(*cast[0], **cast[1])
    if name_of(func) in NORMS:
        return result.to(_floats(args, kwargs)[0].dtype)
    return result


def aligned(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments | None:
    """A product runs in its weight's dtype, and a norm in the widest one. None if nothing needs a cast."""
    name = name_of(func)
    if name not in PRODUCTS and name not in NORMS:
        return None
    floats = _floats(args, kwargs)
    if len({tensor.dtype for tensor in floats}) < 2:
        return None
    if name in NORMS:
        dtype = max((tensor.dtype for tensor in floats), key=lambda dtype: dtype.itemsize)
        # Batch norm takes narrow activations with float32 statistics, and so saves no wide copy.
        spared = floats[0] if name == "batch_norm" and dtype == torch.float32 else None
        return swapped(lambda tensor: tensor if tensor is spared else _cast(tensor, dtype), args, kwargs)
    weight = next((tensor for tensor in floats if isinstance(tensor, Handle)), None)
    if weight is None or torch.is_autocast_enabled(weight.device.type):
        return None
    return swapped(lambda tensor: _cast(tensor, weight.dtype), args, kwargs)


class Loose(Tensor):
    """A floating buffer, or what is computed from buffers alone, in a call that computes in another dtype.

    It keeps its own precision until it meets an activation, and then takes the activation's dtype. So rotary
    frequencies and running averages are never rounded, and a position table does not widen the whole model.
    """

    _is_part = False  # Rows were picked from it or repeated, so it is no running average.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        with _internals.no_overrides():
            if name in ("__get__", "__set__", "__delete__", "requires_grad_"):
                result = func(*args, **kwargs)
                return loosened(result) if type(result) is Tensor and func != _internals.GET_VIEW_BASE else result
            floats, targets = _floats(args, kwargs), written_by(func, args, kwargs)
            loose = [tensor for tensor in floats if isinstance(tensor, Loose)]
            firm = [tensor for tensor in floats if not isinstance(tensor, Loose)]
            dtype, stays_loose = _common_dtype(name, loose, firm, targets)
            bare = {id(tensor): tightened(tensor) for tensor in among(Loose, args, kwargs)}
            moved = {id(tensor) for tensor in (firm if stays_loose else loose)} - set(map(id, targets))

        def swap(tensor: Tensor) -> Tensor:
            found = bare.get(id(tensor), tensor)
            return found.to(dtype) if dtype is not None and id(tensor) in moved else found

        cast_args, cast_kwargs = swapped(swap, args, kwargs)
        result = func(*cast_args, **cast_kwargs)
        if name in CASTS:
            stays_loose = name == "to" and not among(torch.dtype, args, kwargs) and not firm
        if stays_loose and args and result is bare.get(id(args[0]), bare):
            return args[0]
        if stays_loose and isinstance(result, Tensor | tuple | list):
            result = _internals.pytree.tree_map_only(Tensor, loosened, result)
            with _internals.no_overrides():
                for new in among(Loose, [result], None):
                    new._is_part = name in LOOKUPS or any(old._is_part or old.numel() < new.numel() for old in loose)
        return result


def _common_dtype(
    name: str, loose: Sequence[Tensor], firm: list[Tensor], targets: list[Tensor]
) -> tuple[torch.dtype | None, bool]:
    """The dtype that the operands meet in, if any must change, and whether the result is still a buffer's."""
    if not firm:
        return None, True
    if not loose or name in CASTS or "batch_norm" in name or name in NORMS or name.endswith("_as"):
        return None, False
    if targets:
        return targets[0].dtype, isinstance(targets[0], Loose)
    if name not in PRODUCTS and all(isinstance(tensor, Handle) for tensor in firm):
        return None, True  # A weight is no activation.
    size = max(tensor.numel() for tensor in loose)
    is_update = name not in PRODUCTS and not any(getattr(tensor, "_is_part", False) for tensor in loose)
    is_update = is_update and all(tensor.numel() <= size and not tensor.requires_grad for tensor in firm)
    if is_update or (name not in PRODUCTS and all(tensor.ndim == 0 for tensor in firm)):
        return None, True
    return max(firm, key=Tensor.numel).dtype, False


def loosened(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Loose) if type(tensor) is Tensor and tensor.is_floating_point() else tensor


def tightened(tensor: Tensor) -> Tensor:
    with _internals.no_overrides():
        return tensor.as_subclass(Tensor) if isinstance(tensor, Loose) else tensor


def cast_inputs(tree: Any, dtype: torch.dtype) -> Any:
    """Containers are rebuilt only if they hold something to cast, so that a model can still fill a caller's list."""

    def needs_cast(value: object) -> bool:
        return type(value) is Tensor and value.is_floating_point() and value.dtype != dtype

    def is_settled(node: object) -> bool:
        return hasattr(node, "_pieces") or not any(map(needs_cast, _internals.pytree.tree_leaves(node)))

    leaves, structure = _internals.pytree.tree_flatten(tree, is_leaf=is_settled)
    casts = {id(leaf): leaf.to(dtype) for leaf in leaves if needs_cast(leaf)}  # `q is k` must stay true.
    return _internals.pytree.tree_unflatten([casts.get(id(leaf), leaf) for leaf in leaves], structure)


def _floats(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    return [tensor for tensor in among(Tensor, args, kwargs) if tensor.is_floating_point()]


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
