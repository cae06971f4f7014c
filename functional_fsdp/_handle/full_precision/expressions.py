"""How a rounded tensor was computed, so that the same steps can be taken again from the stored values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from functional_fsdp._torch.arguments import swapped
from functional_fsdp._torch.views import Geometry, View

from ..operations import unrounded, widened
from ..source import Source, laid_out

Memo = dict["Recipe", Any]
_HOLE = torch.empty((), device="meta")  # Stands for an operand, so that a step keeps no rounded tensor alive.


class Recipe:
    depth = 0
    held: frozenset[int] = frozenset()  # The ids of the recipes in it that keep a tensor alive.
    needs_weights = False

    def value(self, dtype: torch.dtype, memo: Memo) -> Tensor:
        """In at least this dtype. Its memory may be shared, so it is only for reading."""
        if self not in memo:
            memo[self] = widened(self._compute(dtype, memo), dtype)
        value: Tensor = memo[self]
        return value

    def _compute(self, dtype: torch.dtype, memo: Memo) -> Tensor:
        raise NotImplementedError


class Constant(Recipe):
    def __init__(self, tensor: Tensor) -> None:
        """Nothing else may write to the tensor."""
        self._tensor, self.held = tensor, frozenset([id(self)] if tensor.ndim else [])

    def _compute(self, dtype: torch.dtype, memo: Memo) -> Tensor:
        return self._tensor


class Gathered(Recipe):
    """A view of a weight as the call found it. It costs nothing unless its value is asked for."""

    needs_weights = True

    def __init__(self, source: Source, view: View) -> None:
        self._source = source.as_it_is_now()
        self._view = view

    def _compute(self, dtype: torch.dtype, memo: Memo) -> Tensor:
        return self._source.read_exact(self._view)


class Composite(Recipe):
    def __init__(self, parts: Sequence[Recipe]) -> None:
        self._parts = parts
        self.depth = 1 + max(part.depth for part in parts)
        self.held = frozenset().union(*(part.held for part in parts))
        self.needs_weights = any(part.needs_weights for part in parts)


class Window(Composite):
    """A view, by its place in the memory of a dense tensor."""

    def __init__(self, whole: Recipe, layout: Tensor, geometry: Geometry) -> None:
        super().__init__([whole])
        self._layout = (layout.shape, layout.stride())
        self._geometry = geometry

    def open(self, dtype: torch.dtype, memo: Memo) -> tuple[Tensor, Tensor]:
        """A new copy of the whole, and this view of it."""
        whole = self._parts[0].value(dtype, memo)
        whole = laid_out(whole, torch.empty_strided(*self._layout, dtype=whole.dtype, device="meta"))
        return whole, whole.as_strided(*self._geometry)

    def _compute(self, dtype: torch.dtype, memo: Memo) -> Tensor:
        return self.open(dtype, memo)[1]


class Step(Composite):
    """An operation. Its value is its result, or for one that writes, the whole that its target is a view of."""

    def __init__(
        self,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        operands: Sequence[Recipe],
        narrow: torch.dtype,
        target: int | None = None,
    ) -> None:
        """`operands` are in the order of `swapped`. Among the arguments, `narrow` stands for the stored dtype."""
        super().__init__(operands)
        self._func = func
        self._narrow = narrow
        self._target = target
        self._args, self._kwargs = swapped(lambda _: _HOLE, args, kwargs)

    def results(self, dtype: torch.dtype, memo: Memo) -> Any:
        values = [part.value(dtype, memo) for at, part in enumerate(self._parts) if at != self._target]
        whole = None
        if self._target is not None:
            window = self._parts[self._target]
            assert isinstance(window, Window)
            whole, target = window.open(dtype, memo)
            values.insert(self._target, target)
        args, kwargs = swapped(lambda _: values.pop(0), self._args, self._kwargs)
        result = unrounded(self._func, args, kwargs, self._narrow, dtype)
        return result if whole is None else whole

    def _compute(self, dtype: torch.dtype, memo: Memo) -> Tensor:
        result: Tensor = self.results(dtype, memo)
        return result


class Item(Composite):
    """One of the results of a step that has several."""

    def __init__(self, step: Step, place: int) -> None:
        super().__init__([step])
        self._step = step
        self._place = place

    def _compute(self, dtype: torch.dtype, memo: Memo) -> Tensor:
        if self._step not in memo:
            memo[self._step] = self._step.results(dtype, memo)
        item: Tensor = memo[self._step][self._place]
        return item
