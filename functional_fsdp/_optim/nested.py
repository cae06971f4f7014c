"""The tensors in one weight's optimizer state, wherever they are: in lists, in dicts, or inside a tensor subclass."""

import collections
import copy
import dataclasses
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from functional_fsdp._layout.leaves import Leaf
from functional_fsdp._layout.quantised.flattened import SubclassSpec
from functional_fsdp._torch import pytree
from functional_fsdp._torch.pytree import PyTree

T = TypeVar("T")
Path = tuple[Hashable, ...]  # The keys and indices that lead to a value in a weight's state.
State = dict[Any, Any]  # One weight's entry of `Optimizer.state`.
LARGEST_CODE_TABLE = 256  # The most values that a table of 8-bit codes has.


@dataclasses.dataclass(eq=False)
class Parts:
    """The plain tensors of a tensor subclass, such as its codes and its scales. It names no class, so it can be saved.

    It is no dict, since `Optimizer.load_state_dict` would cast what is in one to the weight's dtype. Checkpoints store
    the name of this class.
    """

    tensors: dict[str, Tensor]

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]


_PLAIN = Tensor, Parts, numbers.Number, np.bool_, str, type(None), torch.dtype, torch.Size

pytree.register_pytree_node(
    Parts,
    lambda parts: (list(parts.tensors.values()), tuple(parts.tensors)),
    lambda tensors, names: Parts(dict(zip(names, tensors, strict=True))),
    serialized_type_name="functional_fsdp.Parts",
    flatten_with_keys_fn=lambda parts: (
        [(pytree.MappingKey(name), part) for name, part in parts.tensors.items()],
        tuple(parts.tensors),
    ),
)


def map_state(change: Callable[[Path, Any], object], node: PyTree, stop_at: type = Tensor, path: Path = ()) -> PyTree:
    """New containers, with `change(path, value)` for each value that is a `stop_at`.

    A pytree's map would cost more than the step itself.
    """
    if isinstance(node, stop_at):
        return change(path, node)
    if isinstance(node, dict):
        changed = {}
        for key, value in node.items():
            at = (*path, key)
            changed[key] = change(at, value) if isinstance(value, stop_at) else map_state(change, value, stop_at, at)
        if type(node) is dict:
            return changed
        node = copy.copy(node)
        dict.update(node, changed)
        return node
    if isinstance(node, Parts):
        return Parts(map_state(change, node.tensors, stop_at, path))
    if type(node) in (list, tuple, collections.deque):
        items = [map_state(change, item, stop_at, (*path, at)) for at, item in enumerate(node)]
        return collections.deque(items, node.maxlen) if type(node) is collections.deque else type(node)(items)
    return node


@overload
def find_in_state(node: object) -> dict[Path, Tensor]: ...
@overload
def find_in_state(node: object, kind: type[T]) -> dict[Path, T]: ...
def find_in_state(node: object, kind: type = Tensor) -> Mapping[Path, object]:
    """Every value of this class in some state, by its path."""
    by_path: dict[Path, object] = {}
    map_state(by_path.setdefault, node, kind)
    return by_path


def opaque_objects_in(node: PyTree) -> list[object]:
    """The objects that may hold tensors where `map_state` does not look."""
    if isinstance(node, dict) or type(node) in (list, tuple, set, frozenset, collections.deque):
        items = [*node, *node.values()] if isinstance(node, dict) else node
        return [opaque for item in items for opaque in opaque_objects_in(item)]
    return [] if isinstance(node, _PLAIN) else [node]


def copy_state(state: State) -> State:
    """A deep copy, in which tensors that were one object still are."""
    clones = {id(tensor): tensor.clone() for tensor in find_in_state(state).values()}
    is_flat = all(isinstance(value, Tensor) for value in state.values())
    return {key: clones[id(value)] for key, value in state.items()} if is_flat else copy.deepcopy(state, clones)


def name_at(path: Path) -> str:
    return ".".join(map(str, path))


# ---- Tensor subclasses


def is_wrapper(value: object) -> bool:
    """Whether a value is a tensor subclass that wraps plain tensors.

    `DTensor`s and results of collectives do not count.
    """
    if type(value) is Tensor or not (isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__")):
        return False
    is_distributed = any(cls.__module__.startswith("torch.distributed.") for cls in type(value).__mro__)
    return not is_distributed and value.layout == torch.strided


def parts_of(wrapper: Any) -> Parts:
    """The plain tensors in a subclass, however deep, by their dotted attribute paths."""
    tensors: dict[str, Tensor] = {}
    for name in wrapper.__tensor_flatten__()[0]:
        inner = getattr(wrapper, name)
        if is_wrapper(inner):
            tensors |= {f"{name}.{key}": part for key, part in parts_of(inner).tensors.items()}
        else:
            tensors[name] = inner
    return Parts(tensors)


def unwrap_subclasses(state: State) -> State:
    """The state with `Parts` in place of each tensor subclass."""
    if set(map(type, state.values())) <= {Tensor}:
        return state
    result: State = map_state(lambda _, tensor: parts_of(tensor) if is_wrapper(tensor) else tensor, state)
    return result


def subclass_spec_of(wrapper: Any) -> SubclassSpec:
    """How to make this subclass again. Unlike with `SubclassSpec.of`, its parts may be sharded."""
    names, context = wrapper.__tensor_flatten__()
    parts = {name: getattr(wrapper, name) for name in names}
    inner = {name: subclass_spec_of(part) if is_wrapper(part) else None for name, part in parts.items()}
    return SubclassSpec(type(wrapper), inner, context, wrapper.shape, wrapper.stride())


def build_subclass(spec: SubclassSpec, parts: Parts) -> Tensor:
    tensors = [parts[path.removeprefix(".")] for path in spec.paths()]
    return spec.make(iter(tensors), tensors[0].device)


def map_plain_tensors(change: Callable[[Tensor], Tensor], node: PyTree) -> PyTree:
    """Maps `change` over the plain tensors in some state. A subclass is made again around its changed parts."""

    def changed(_: Path, tensor: Tensor) -> Tensor:
        return (
            build_subclass(subclass_spec_of(tensor), map_state(changed, parts_of(tensor)))
            if is_wrapper(tensor)
            else change(tensor)
        )

    return map_state(changed, node)


# ---- How state is split


def leaf_like(weight: Leaf, shape: tuple[int, ...]) -> Leaf:
    """How a tensor of state is split: as the weight is if it has the weight's shape, and else by its own rows."""
    return weight if shape == weight.shape else Leaf(weight.names, tuple(shape), is_weight=True)


def is_worth_splitting(weight: Leaf, whole: Tensor) -> bool:
    """Whether to shard a tensor of state.

    A count, a table of codes, or a factor with a value for each row or column stays whole on every rank.
    """
    is_large = whole.numel() > LARGEST_CODE_TABLE and whole.numel() not in weight.shape
    return weight.is_row_sharded and (whole.shape == weight.shape or is_large)
