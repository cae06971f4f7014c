"""Tensor subclasses that follow PyTorch's `__tensor_flatten__` protocol, as torchao's do."""

import copy
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch

from ..wrappers import Patch
from .base import Quantised, is_plain

META = torch.device("meta")


@dataclasses.dataclass
class SubclassSpec:
    """How to make a tensor subclass out of plain tensors. It holds no tensor itself."""

    cls: Any
    inner: dict[str, "SubclassSpec | None"]  # By attribute. None stands for a plain tensor.
    context: object
    shape: torch.Size
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor, name: str) -> "SubclassSpec | None":
        if is_plain(tensor):
            return None
        if isinstance(tensor, DTensor) or not hasattr(tensor, "__tensor_flatten__"):
            raise ValueError(f"{name} is a {type(tensor).__name__}, and the parts of a weight must be plain tensors")
        keys, context = tensor.__tensor_flatten__()
        inner = {key: SubclassSpec.of(getattr(tensor, key), f"{name}.{key}") for key in keys}
        return SubclassSpec(type(tensor), inner, _moved(context, META), tensor.shape, tensor.stride())

    def paths(self) -> list[str]:
        """The attribute path of each plain tensor, such as ".inner.scale", in the order of `parts`."""
        return [f".{key}{rest}" for key, inner in self.inner.items() for rest in (inner.paths() if inner else [""])]

    def parts(self, tensor: Tensor) -> list[Tensor]:
        pairs = ((inner, getattr(tensor, key)) for key, inner in self.inner.items())
        return [part for inner, value in pairs for part in (inner.parts(value) if inner else [value])]

    def make(self, parts: Iterator[Tensor], device: torch.device) -> Tensor:
        given = {key: inner.make(parts, device) if inner else next(parts) for key, inner in self.inner.items()}
        tensor: Tensor = self.cls.__tensor_unflatten__(given, _moved(self.context, device), self.shape, self.strides)
        return tensor

    def __repr__(self) -> str:
        context = re.sub(r" at 0x\w+", "", repr(self.context))
        return f"{self.cls.__name__}({tuple(self.shape)}, {context}, {self.inner})"


class Flattened(Quantised):
    """A weight of any subclass that has `__tensor_flatten__`."""

    def __init__(self, own: Tensor, name: str) -> None:
        super().__init__(own, name)
        spec = SubclassSpec.of(own, name)
        if spec is None or not spec.paths():
            raise ValueError(f"{name} is a {type(own).__name__}, which wraps no tensors. Make it a plain Parameter.")
        self._subclass = spec
        self.settings = spec

    def names(self, name: str) -> list[str]:
        return [name + path for path in self._subclass.paths()]

    def values(self) -> list[Tensor]:
        return [part.detach() for part in self._subclass.parts(self.own)]

    def around(self, handles: Sequence[Tensor]) -> tuple[Tensor, list[Patch]]:
        weight = self._made([handle.detach() for handle in handles])
        attributes = vars(self.own)
        weight.__dict__ = attributes | vars(weight)  # One of them makes it pass for a Parameter.
        return weight, [(attributes, key, getattr(weight, key)) for key in self._subclass.inner if key in attributes]

    def fill(self, values: Sequence[Tensor]) -> None:
        made = self._made(values)
        for key in self._subclass.inner:
            setattr(self.own, key, getattr(made, key))
        _torch.become(self.own, made)

    def entry_names(self, name: str) -> list[str]:
        return [name]

    def entries(self, wholes: Sequence[Tensor]) -> list[Tensor]:
        return [self._made([_strided(whole, like) for whole, like in zip(wholes, self.meta_leaves, strict=True)])]

    def leaves_in(self, name: str, entries: Sequence[Tensor]) -> dict[str, Tensor]:
        (value,) = entries
        self.check_settings(SubclassSpec.of(value, name) or f"a plain {value.dtype} tensor")
        return dict(zip(self.names(name), self._subclass.parts(value), strict=True))

    def _made(self, values: Sequence[Tensor]) -> Tensor:
        return self._subclass.make(iter(values), values[0].device)


def _strided(values: Tensor, like: Tensor) -> Tensor:
    return values if like.is_contiguous() else torch.empty_like(like, device=values.device).copy_(values)


def _moved(context: object, device: torch.device) -> Any:
    """A subclass's settings with every device replaced, since some classes note their device among them."""
    if isinstance(context, torch.device):
        return device
    if type(context) is dict:
        return {key: _moved(value, device) for key, value in context.items()}
    if type(context) is list or type(context) is tuple:
        return type(context)(_moved(value, device) for value in context)
    if dataclasses.is_dataclass(context) and not isinstance(context, type) and hasattr(context, "__dict__"):
        context = copy.copy(context)
        vars(context).update(_moved(vars(context), device))
    return context
