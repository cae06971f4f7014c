"""What PyTorch's schemas and tags say about an operator."""

import dataclasses
import enum
import functools

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import among, name_of, overloads_of
from functional_fsdp._torch.typedefs import Args, Kwargs, OpOverload

# Element-wise, though PyTorch has no tag that says so.
_UNTAGGED = frozenset(
    "copy fill zero _to_copy masked_fill floor_divide complex polar empty_like zeros_like ones_like full_like "
    "_conj_physical hardswish hardswish_backward gelu leaky_relu leaky_relu_backward elu_backward hardtanh_backward "
    "softplus_backward _fused_adam _fused_adamw _fused_sgd _fused_adagrad".split()
)
_ELEMENTWISE_LISTS = "_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad"
_STATISTICS = "running_mean", "running_var"  # Batch norm's schemas do not say that it writes to them.


class OperatorKind(enum.Enum):
    """The classes of operator that a sharded tensor treats differently."""

    COMPOSITE = enum.auto()  # Autograd decomposes these, unless it is off.
    ELEMENTWISE = enum.auto()
    VIEW = enum.auto()
    RESHAPE_IN_PLACE = enum.auto()
    COLLECTIVE = enum.auto()
    OTHER = enum.auto()


@dataclasses.dataclass(frozen=True)
class OperatorInfo:
    """What dispatch needs to know of one overload. `operator_of` makes one of each."""

    func: OpOverload
    name: str
    kind: OperatorKind
    is_random: bool
    takes_lists: bool
    writes: tuple[tuple[int, str], ...]  # The position and the name of each argument that it writes to.

    def written(self, args: Args, kwargs: Kwargs) -> list[Tensor]:
        return among(Tensor, [args[at] if at < len(args) else kwargs.get(name) for at, name in self.writes], None)

    def named(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """All arguments by name, with the defaults filled in."""
        defaults = _torch.default_arguments(self.func)
        return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


@functools.cache
def operator_of(func: OpOverload) -> OperatorInfo:
    name = name_of(func)
    writes = _torch.written_arguments(func)
    if func.namespace == "aten" and "batch_norm" in name and "backward" not in name:
        writes += [(at, key) for at, key in enumerate(_torch.default_arguments(func)) if key in _STATISTICS]
    writes = [(at, key) for at, key in writes if key != "state_steps"]  # Plain counts, which each rank keeps.
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return OperatorInfo(func, name, _kind(func, name), is_random, name.startswith(_ELEMENTWISE_LISTS), tuple(writes))


def _kind(func: OpOverload, name: str) -> OperatorKind:
    if func.namespace == "c10d":
        return OperatorKind.COLLECTIVE
    if _torch.is_composite(func):
        return OperatorKind.COMPOSITE
    if func.is_view or name == "_unsafe_view":
        return OperatorKind.VIEW
    if torch.Tag.inplace_view in func.tags:
        return OperatorKind.RESHAPE_IN_PLACE
    if func.namespace == "aten" and _is_elementwise(name.removeprefix("_foreach_").removesuffix("_")):
        return OperatorKind.ELEMENTWISE
    return OperatorKind.OTHER


def _is_elementwise(name: str) -> bool:
    """Whether operators of this name work element by element.

    The in-place forms often lack the tag. `max` and `min` also reduce, and are composite where they do not.
    """
    tags = tags_of(name)
    is_odd = name in ("max", "min") or {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output} & tags
    return name in _UNTAGGED or (torch.Tag.pointwise in tags and not is_odd)


@functools.cache
def tags_of(name: str) -> frozenset[torch.Tag]:
    """The tags of all the overloads that have this name, in place or not."""
    return frozenset(tag for form in {name, name.removesuffix("_")} for func in overloads_of(form) for tag in func.tags)


@functools.cache
def may_be_view(name: str) -> bool:
    return name in ("__get__", "__getitem__", "__iter__") or any(func.is_view for func in overloads_of(name))
