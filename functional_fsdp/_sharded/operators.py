"""What PyTorch's schemas and tags say about an operator."""

import dataclasses
import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import among, name_of, overloads_of

# Element-wise, though PyTorch has no tag that says so.
_UNTAGGED = frozenset(
    "copy fill zero _to_copy masked_fill floor_divide complex polar empty_like zeros_like ones_like full_like "
    "_conj_physical hardswish hardswish_backward gelu leaky_relu leaky_relu_backward elu_backward hardtanh_backward "
    "softplus_backward _fused_adam _fused_adamw _fused_sgd _fused_adagrad".split()
)
_ELEMENTWISE_LISTS = "_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad"
_STATISTICS = "running_mean", "running_var"  # Batch norm's schemas do not say that it writes to them.


class Kind(enum.Enum):
    COMPOSITE = enum.auto()  # Autograd takes these apart, unless it is off.
    ELEMENTWISE = enum.auto()
    VIEW = enum.auto()
    RESHAPE_IN_PLACE = enum.auto()
    COLLECTIVE = enum.auto()
    OTHER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Operator:
    func: Any
    name: str
    kind: Kind
    is_random: bool
    takes_lists: bool
    writes: tuple[tuple[int, str], ...]

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        return among(Tensor, [args[at] if at < len(args) else kwargs.get(name) for at, name in self.writes], None)

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        defaults = _torch.default_arguments(self.func)
        return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


@functools.cache
def operator_of(func: Any) -> Operator:
    name = name_of(func)
    writes = _torch.written_arguments(func)
    if func.namespace == "aten" and "batch_norm" in name and "backward" not in name:
        writes += [(at, key) for at, key in enumerate(_torch.default_arguments(func)) if key in _STATISTICS]
    writes = [(at, key) for at, key in writes if key != "state_steps"]  # Plain counts, which each rank keeps.
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return Operator(func, name, _kind(func, name), is_random, name.startswith(_ELEMENTWISE_LISTS), tuple(writes))


def _kind(func: Any, name: str) -> Kind:
    if func.namespace == "c10d":
        return Kind.COLLECTIVE
    if _torch.is_composite(func):
        return Kind.COMPOSITE
    if func.is_view or name == "_unsafe_view":
        return Kind.VIEW
    if torch.Tag.inplace_view in func.tags:
        return Kind.RESHAPE_IN_PLACE
    if func.namespace == "aten" and _is_elementwise(name.removeprefix("_foreach_").removesuffix("_")):
        return Kind.ELEMENTWISE
    return Kind.OTHER


def _is_elementwise(name: str) -> bool:
    """The forms that write often lack the tag. `max` and `min` also reduce, and are composite where they do not."""
    tags = tags_of(name)
    is_odd = name in ("max", "min") or {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output} & tags
    return name in _UNTAGGED or (torch.Tag.pointwise in tags and not is_odd)


@functools.cache
def tags_of(name: str) -> frozenset[torch.Tag]:
    """Of all the operators that have this name, in place or not."""
    return frozenset(tag for form in {name, name.removesuffix("_")} for func in overloads_of(form) for tag in func.tags)


@functools.cache
def may_be_view(name: str) -> bool:
    return name in ("__get__", "__getitem__", "__iter__") or any(func.is_view for func in overloads_of(name))
