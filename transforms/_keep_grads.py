"""Keeps a full `.backward()` from leaving `.grad` on tensors that it was not asked about."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import among


class KeepGrads:
    """Sets aside the `.grad` of every other leaf, and puts it back afterwards."""

    def __init__(self, ours: set[int], others: Iterable[Tensor]) -> None:
        self._ours = ours
        self._saved: dict[int, tuple[weakref.ref[Tensor], Tensor | None]] = {}
        for tensor in others:
            self.note(tensor)

    def note(self, tensor: Tensor) -> None:
        with _torch.no_overrides():
            is_known = id(tensor) in self._ours or (
                id(tensor) in self._saved and self._saved[id(tensor)][0]() is tensor
            )
            if not is_known and tensor.requires_grad and tensor.is_leaf:
                self._saved[id(tensor)] = weakref.ref(tensor), tensor.grad
                tensor.grad = None

    def noted(self) -> set[int]:
        """The ids of the other leaves that the pass has met."""
        return {key for key, (reference, _) in self._saved.items() if reference() is not None}

    def watching(self) -> TorchFunctionMode:
        """A leaf that is used only inside a reentrant checkpoint is not in the graph until it is recomputed."""
        return _Watching(self)

    def __enter__(self) -> "KeepGrads":
        return self

    def __exit__(self, *error: object) -> None:
        with _torch.no_overrides():
            for reference, grad in self._saved.values():
                if (tensor := reference()) is not None:
                    tensor.grad = grad


class _Watching(TorchFunctionMode):
    def __init__(self, guard: KeepGrads) -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled():
            for tensor in among(Tensor, args, kwargs):
                self._guard.note(tensor)
        return func(*args, **(kwargs or {}))
