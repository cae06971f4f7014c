"""Reads and replaces what a container or any other object holds, for a call's arguments and results."""

import collections
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from functional_fsdp import _torch
from functional_fsdp._params.params import Params

ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
OPAQUE = (nn.Module, Params, type, types.ModuleType, types.FunctionType, types.MethodType)  # Never looked into.
_BUILT_IN = (dict, list, tuple, collections.OrderedDict, collections.defaultdict, collections.deque)
Entries = list[tuple[object, object]]  # Keys and values.
Setter = Callable[..., None]  # Takes the container, a key and a value.


def entries_of(value: object) -> list[tuple[Entries, Setter]]:
    """An object's attributes, and its items if it is a mutable container, each with the function that sets one."""
    names = _slots_of(type(value))  # type: ignore[arg-type]
    attributes = [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name, None)) for name in names)]
    groups: list[tuple[Entries, Setter]] = [(attributes, object.__setattr__)]
    if isinstance(value, dict | list | collections.deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        groups.append((list(items), type(value).__setitem__))
    return groups


@functools.lru_cache(256)
def _slots_of(cls: type) -> list[str]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def with_items(old: tuple[object, ...], items: list[object]) -> object:
    """A tuple of the same class with these items, or the old one if it has them already."""
    if all(new is before for new, before in zip(items, old, strict=True)):
        return old
    cls: Any = type(old)
    return cls(*items) if hasattr(old, "_fields") else cls(items)


class Replacement(NamedTuple):
    """An entry of a container that was given another value."""

    container: object
    setter: Setter
    key: object
    old: object


class TensorReplacer:
    """Replaces the tensors of a pytree where they are. Only tuples are rebuilt, and `q is k` stays true."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        self._change = change
        self._visited: dict[int, tuple[object, object]] = {}  # By an object's id: itself, and what takes its place.
        self.replacements: list[Replacement] = []

    def inverse(self) -> "TensorReplacer":
        """A replacer that puts back all that this one has replaced, wherever it finds it."""
        inverse = TensorReplacer(lambda tensor: tensor)
        inverse._visited = {id(new): (new, old) for old, new in self._visited.values() if new is not old}
        return inverse

    def visit(self, value: object, leaves: set[int] | None = None) -> object:
        """Returns what takes the value's place.

        Inside a registered pytree class, `leaves` has the ids of its leaves. Any attribute may lead to one.
        """
        if type(value) in ATOMS:
            return value
        if id(value) in self._visited:
            return self._visited[id(value)][1]
        if isinstance(value, Tensor):
            is_leaf = leaves is None or id(value) in leaves
            return self._remember(value, self._change(value)) if is_leaf else value
        if isinstance(value, OPAQUE):
            return value
        if type(value) not in _BUILT_IN and leaves is None:
            own_leaves = _torch.pytree.tree_leaves(value, is_leaf=lambda node: isinstance(node, OPAQUE))
            if own_leaves and own_leaves[0] is value:  # It is not registered.
                return value
            leaves = set(map(id, own_leaves))
        self._remember(value, value)
        if isinstance(value, tuple):
            return self._remember(value, with_items(value, [self.visit(item, leaves) for item in value]))
        for entries, setter in entries_of(value):
            for key, old in entries:
                new = self.visit(old, leaves)
                if new is not old:
                    setter(value, key, new)
                    self.replacements.append(Replacement(value, setter, key, old))
        return value

    def _remember(self, old: object, new: object) -> object:
        self._visited[id(old)] = old, new
        return new
