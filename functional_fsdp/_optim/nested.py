"""The tensors in one weight's optimizer state, wherever they are: in lists, in dicts, or inside a tensor subclass."""

import collections
import copy
import dataclasses
import numbers
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from functional_fsdp._layout.leaves import Leaf
from functional_fsdp._layout.quantised.flattened import Recipe
from functional_fsdp._torch import pytree

Path = tuple[Hashable, ...]
State = dict[Any, Any]
TABLE = 256  # The most values that a table of 8-bit codes has.


@dataclasses.dataclass(eq=False)
class Parts:
    """The plain tensors of a tensor subclass, such as its codes and its scales. It names no class, so it can be saved.

    It is no dict, since `Optimizer.load_state_dict` would cast what is in one to the weight's dtype.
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
    flatten_with_keys_fn=lambda it: ([(pytree.MappingKey(n), t) for n, t in it.tensors.items()], tuple(it.tensors)),
)


def mapped(change: Callable[[Path, Any], Any], node: Any, stop_at: Any = Tensor, path: Path = ()) -> Any:
    """New containers, with `change` of each value that is a `stop_at`. A pytree's map would cost more than a step."""
    if isinstance(node, stop_at):
        return change(path, node)
    if isinstance(node, dict):
        changed = {key: mapped(change, value, stop_at, (*path, key)) for key, value in node.items()}
        if type(node) is dict:
            return changed
        node = copy.copy(node)
        dict.update(node, changed)
        return node
    if isinstance(node, Parts):
        return Parts(mapped(change, node.tensors, stop_at, path))
    if type(node) in (list, tuple, collections.deque):
        items = [mapped(change, item, stop_at, (*path, at)) for at, item in enumerate(node)]
        return collections.deque(items, node.maxlen) if type(node) is collections.deque else type(node)(items)
    return node


def found_in(node: Any, kind: Any = Tensor) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    mapped(found.setdefault, node, kind)
    return found


def strangers_in(node: Any) -> list[Any]:
    """The objects that may hold tensors where `mapped` does not look."""
    if isinstance(node, dict) or type(node) in (list, tuple, set, frozenset, collections.deque):
        items = [*node, *node.values()] if isinstance(node, dict) else node
        return [stranger for item in items for stranger in strangers_in(item)]
    return [] if isinstance(node, _PLAIN) else [node]


def copied(state: State) -> State:
    clones = {id(tensor): tensor.clone() for tensor in found_in(state).values()}
    is_flat = all(isinstance(value, Tensor) for value in state.values())
    return {key: clones[id(value)] for key, value in state.items()} if is_flat else copy.deepcopy(state, clones)


def name_at(path: Path) -> str:
    return ".".join(map(str, path))


# ---- Tensor subclasses


def is_wrapper(value: object) -> bool:
    """Not a `DTensor`, nor the result of a collective, though they too wrap a tensor."""
    if type(value) is Tensor or not (isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__")):
        return False
    is_distributed = any(cls.__module__.startswith("torch.distributed.") for cls in type(value).__mro__)
    return not is_distributed and value.layout == torch.strided


def parts_of(wrapper: Any) -> Parts:
    tensors: dict[str, Tensor] = {}
    for name in wrapper.__tensor_flatten__()[0]:
        inner = getattr(wrapper, name)
        deeper = parts_of(inner).tensors if is_wrapper(inner) else None
        tensors |= {name: inner} if deeper is None else {f"{name}.{key}": part for key, part in deeper.items()}
    return Parts(tensors)


def opened(state: State) -> State:
    """With `Parts` in place of each tensor subclass."""
    if all(type(value) is Tensor for value in state.values()):
        return state
    result: State = mapped(lambda _, tensor: parts_of(tensor) if is_wrapper(tensor) else tensor, state)
    return result


def recipe_of(wrapper: Any) -> Recipe:
    """Unlike a weight's, this one's parts may be sharded."""
    names, context = wrapper.__tensor_flatten__()
    inner = {name: recipe_of(part) if is_wrapper(part := getattr(wrapper, name)) else None for name in names}
    return Recipe(type(wrapper), inner, context, wrapper.shape, wrapper.stride())


def made(recipe: Recipe, parts: Parts) -> Tensor:
    tensors = [parts[path.removeprefix(".")] for path in recipe.paths()]
    wrapper: Tensor = recipe.make(iter(tensors), tensors[0].device)
    return wrapper


def through_parts(change: Callable[[Tensor], Tensor], node: Any) -> Any:
    """`change` of each tensor. A subclass is made again, around what becomes of its parts."""

    def changed(_: Path, tensor: Tensor) -> Tensor:
        return made(recipe_of(tensor), mapped(changed, parts_of(tensor))) if is_wrapper(tensor) else change(tensor)

    return mapped(changed, node)


# ---- How state is split


def leaf_like(weight: Leaf, shape: tuple[int, ...]) -> Leaf:
    """State of the weight's shape is split as the weight is, and any other by its own rows."""
    return weight if shape == weight.shape else Leaf(weight.names, tuple(shape), is_weight=True)


def is_worth_splitting(weight: Leaf, whole: Tensor) -> bool:
    """A count, a table of codes, or a factor with a value for each row or column stays on every rank."""
    is_large = whole.numel() > TABLE and whole.numel() not in weight.shape
    return weight.is_split and (whole.shape == weight.shape or is_large)
