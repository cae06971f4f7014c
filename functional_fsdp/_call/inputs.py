"""Casts a call's floating arguments, and gives the caller whatever the model does to them.

The model gets the caller's own containers, which hold the casts for as long as it runs.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._handle import full_precision
from functional_fsdp._handle.source import merged
from functional_fsdp._layout.leaves import byte_range

from .outputs import ATOMS, OPAQUE, places_in
from .slots import Bound

Place = tuple[Any, Callable[[Any, Any, Any], None], Any, Any]  # A container, its setter, a key and what was there.
_BUILT_IN = (dict, list, tuple, collections.OrderedDict, collections.defaultdict, collections.deque)


class Cast:
    def __init__(self, given: Tensor, dtype: torch.dtype) -> None:
        is_enabled = torch.is_grad_enabled()
        # An inference tensor would not count the writes to it.
        with torch.inference_mode(False), torch.set_grad_enabled(is_enabled):
            self.given = given
            self.seen = given.to(dtype)
        self._version = _torch.version(self.seen)
        self._node = self.seen.grad_fn
        self.twin = None
        if given.layout is torch.strided and not given.is_nested and not _torch.is_transformed(self.seen):
            self.twin = full_precision.Twin(self.seen, dtype, None, origin=given)
            full_precision.attach(self.seen, self.twin)

    def is_written(self) -> bool:
        return self._has_new_version() or (self.twin is not None and self.twin.is_written)

    def may_be_written(self) -> bool:
        return self.is_written() or (self.twin is not None and self.twin.is_exposed)

    def write_back(self) -> None:
        given = self.given
        seen = self.seen
        twin = self.twin
        if twin is None:
            given.copy_(seen)
        elif not seen.is_set_to(twin.rounded):  # Its data was replaced, or its shape was changed.
            is_alike = seen.shape == given.shape
            given.data = merged(seen.detach(), given.detach()) if is_alike else seen.detach().to(given.dtype)
        else:
            values = merged(seen.detach(), twin.stored_view(seen))
            if seen.grad_fn is not self._node and not (given.is_leaf and given.requires_grad):
                with torch.enable_grad():
                    given.copy_(full_precision.with_values(seen, values))
            elif self._has_new_version():
                given.detach().copy_(values)
            elif 0 not in given.stride():  # A kernel that had its pointer may only have read it.
                given.data.copy_(values)

    def _has_new_version(self) -> bool:
        return _torch.version(self.seen) != self._version


@contextlib.contextmanager
def cast_inputs(args: Any, kwargs: Any, dtype: torch.dtype | None, binding: Bound | None) -> Iterator[tuple[Any, Any]]:
    if dtype is None:
        yield args, kwargs
        return
    casts: list[Cast] = []

    def cast(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or not tensor.is_floating_point() or tensor.dtype == dtype:
            return tensor
        casts.append(Cast(tensor, dtype))
        return casts[-1].seen

    there = Walk(cast)
    try:
        yield [there.visit(arg) for arg in args], {name: there.visit(arg) for name, arg in kwargs.items()}
    finally:
        if casts:
            full_precision.release_all({cast.twin for cast in casts})
        if there.places:
            back = Walk(lambda tensor: tensor)
            back.swaps = {id(new): (new, old) for old, new in there.swaps.values() if new is not old}
            for value in (*args, *kwargs.values(), *(place[0] for place in there.places)):
                back.visit(value)
            if binding is not None and binding.call.may_differentiate:
                binding.inputs.append(functools.partial(_as_they_were, back.places))
    written = [cast for cast in casts if cast.may_be_written()]
    _refuse_overlaps(written, casts)
    for one in written:
        with torch.inference_mode(one.given.is_inference()):
            one.write_back()


class Walk:
    """Changes the leaves of a pytree where they are. Only tuples are rebuilt, and `q is k` stays true."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        self._change = change
        self.swaps: dict[int, tuple[Any, Any]] = {}  # By the id of the first: an object, and what takes its place.
        self.places: list[Place] = []

    def visit(self, value: Any, leaves: set[int] | None = None) -> Any:
        """Inside a registered class, any object may be on the way to its `leaves`."""
        if type(value) in ATOMS:
            return value
        if id(value) in self.swaps:
            return self.swaps[id(value)][1]
        if isinstance(value, Tensor):
            is_leaf = leaves is None or id(value) in leaves
            return self.swaps.setdefault(id(value), (value, self._change(value)))[1] if is_leaf else value
        if isinstance(value, OPAQUE):
            return value
        if type(value) not in _BUILT_IN and leaves is None:
            found = _torch.pytree.tree_leaves(value, is_leaf=lambda node: isinstance(node, OPAQUE))
            if found and found[0] is value:
                return value
            leaves = set(map(id, found))
        self.swaps[id(value)] = value, value
        if isinstance(value, tuple):
            items = [self.visit(item, leaves) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                self.swaps[id(value)] = value, type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
            return self.swaps[id(value)][1]
        for entries, put in places_in(value):
            for key, old in entries:
                if (new := self.visit(old, leaves)) is not old:
                    put(value, key, new)
                    self.places.append((value, put, key, old))
        return value


@contextlib.contextmanager
def _as_they_were(places: list[Place]) -> Iterator[None]:
    """A checkpoint that recomputes must find the casts in the containers."""
    with contextlib.ExitStack() as undo:
        tables = {id(place[0]): {put: dict(entries) for entries, put in places_in(place[0])} for place in places}
        for container, put, key, cast in places:
            if key in (now := tables[id(container)][put]):
                undo.callback(put, container, key, now[key])
                put(container, key, cast)
        yield


def _refuse_overlaps(written: list[Cast], casts: list[Cast]) -> None:
    for first, second in itertools.product(written, casts):
        if first is not second and first.twin and second.twin and first.is_written() and _overlap(first, second):
            raise RuntimeError(
                f"the call wrote to an argument of shape {tuple(first.given.shape)} that shares its memory with "
                "another one, and compute_dtype cast each on its own. Pass the tensor once, or cast it before the call."
            )


def _overlap(*casts: Cast) -> bool:
    first, second = (cast.given for cast in casts)
    if first.untyped_storage() is not second.untyped_storage() or not (first.numel() and second.numel()):
        return False
    (start, end) = byte_range(first)
    (low, high) = byte_range(second)
    if end <= low or high <= start:
        return False
    # Keys and values that are slices of one tensor may be interleaved.
    marks = torch.zeros(first.untyped_storage().nbytes() // first.itemsize, dtype=torch.bool, device="cpu")
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())
