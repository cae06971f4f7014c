"""Keeps a full `.backward()` from leaving `.grad` on tensors that it was not asked about."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import among
from functional_fsdp._torch.typedefs import Args, Func, Kwargs, Types


class KeepGrads:
    """Sets aside the `.grad` of every leaf that is not one of the pass's inputs, and puts it back afterwards."""

    def __init__(self, input_ids: set[int], others: Iterable[Tensor]) -> None:
        self._input_ids = input_ids
        self._saved: dict[int, tuple[weakref.ref[Tensor], Tensor | None]] = {}
        for tensor in others:
            self.note(tensor)

    def note(self, tensor: Tensor) -> None:
        """Sets aside one tensor's `.grad`, if it is such a leaf."""
        with _torch.no_overrides():
            saved = self._saved.get(id(tensor))
            is_known = id(tensor) in self._input_ids or (saved is not None and saved[0]() is tensor)
            if not is_known and tensor.requires_grad and tensor.is_leaf:
                self._saved[id(tensor)] = weakref.ref(tensor), tensor.grad
                tensor.grad = None

    def noted(self) -> set[int]:
        """The ids of the other leaves that the pass has met."""
        return {key for key, (reference, _) in self._saved.items() if reference() is not None}

    def watching(self) -> TorchFunctionMode:
        """A mode that notes leaves as they are used.

        One that is used only inside a reentrant checkpoint is not in the graph until it is recomputed.
        """
        return _LeafFinder(self)

    def __enter__(self) -> "KeepGrads":
        return self

    def __exit__(self, *error: object) -> None:
        with _torch.no_overrides():
            for reference, grad in self._saved.values():
                if (tensor := reference()) is not None:
                    tensor.grad = grad


class _LeafFinder(TorchFunctionMode):
    def __init__(self, kept_grads: KeepGrads) -> None:
        super().__init__()
        self._kept_grads = kept_grads

    def __torch_function__(self, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> object:
        if torch.is_grad_enabled():
            for tensor in among(Tensor, args, kwargs):
                self._kept_grads.note(tensor)
        return func(*args, **(kwargs or {}))
