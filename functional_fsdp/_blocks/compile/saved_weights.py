"""Keeps autograd from holding the plain weights that a compiled block saves. Its backward gathers them again."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from functional_fsdp import _torch
from functional_fsdp._handle.handle import Handle
from functional_fsdp._handle.source import Source
from functional_fsdp._torch.compiler import dynamo
from functional_fsdp._torch.views import on_own_storage

TWICE = (
    "a compiled block cannot be differentiated twice, which create_graph=True asks for. Run this step under "
    'torch.compiler.set_stance("force_eager"), or shard the model without compile.'
)


class GatheredWeight(NamedTuple):
    """Where a plain weight came from, and the handle's version at the time."""

    handle: Handle
    source: Source
    dtype: torch.dtype
    version: int


class SavedWeight(NamedTuple):
    """What autograd saves in place of a plain weight, or a view of one."""

    weight: GatheredWeight
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int | torch.SymInt

    def read(self) -> Tensor:
        handle, source, _, version = self.weight
        if source.copy is not None:
            with _torch.no_overrides():
                _check_version(handle, version, source.weight.leaf.name)
        return on_own_storage(source.read()).as_strided(self.shape, self.strides, self.offset)


class SavedWeightHooks:
    """A context with saved-tensor hooks that save a `SavedWeight` for each plain weight.

    Only the innermost pair of hooks runs. So for any other tensor these call the pair outside them, or if there is
    none, check the tensor's version as autograd would.
    """

    def __init__(self, gathered: Mapping[object, GatheredWeight]) -> None:
        """`gathered` is by the storage of the plain weight."""
        self._gathered = gathered
        outer = _torch.saved_tensor_hooks()
        self._outer_pack = outer[0] if outer else None
        self._outer_unpack: Callable[[object], Tensor] | None = outer[1] if outer else None

    def __enter__(self) -> None:
        dynamo.push_hooks(self._pack, self._unpack)

    def __exit__(self, *error: object) -> None:
        dynamo.pop_hooks()
        # Autograd keeps the hooks, and so this object, until the backward pass.
        self._gathered = {}
        self._outer_pack = None

    def _pack(self, tensor: Tensor) -> object:
        if (type(tensor) is Tensor or isinstance(tensor, nn.Parameter)) and tensor.layout is torch.strided:
            weight = self._gathered.get(tensor.untyped_storage())
            if weight and tensor.dtype is weight.dtype and not (tensor.is_conj() or tensor.is_neg()):
                return SavedWeight(weight, tensor.shape, tensor.stride(), tensor.storage_offset())
        if self._outer_pack:
            return self._outer_pack(tensor)
        saved = tensor if tensor.grad_fn is None else tensor.detach()  # A node that saved its own output is a cycle.
        return saved, dynamo.version(tensor)

    def _unpack(self, packed: Any) -> Tensor:
        if torch.is_grad_enabled() and dynamo.is_in_custom_backward():
            raise RuntimeError(TWICE)  # PyTorch would often return a gradient without a graph, and say nothing.
        if type(packed) is SavedWeight:
            return packed.read()
        if self._outer_unpack:
            return self._outer_unpack(packed)
        tensor: Tensor = packed[0]
        _check_version(tensor, packed[1], "a tensor")
        return tensor


def _check_version(tensor: Tensor, version: int, name: str) -> None:
    if dynamo.version(tensor) != version:
        raise RuntimeError(
            f"{name} of shape {tuple(tensor.shape)}, which a compiled block needs for its backward pass, has been "
            "modified by an inplace operation since that block ran"
        )
