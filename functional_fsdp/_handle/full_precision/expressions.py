"""Records how a rounded tensor was computed, so that the same operations can run again on the stored values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functional_fsdp._torch.arguments import swapped
from functional_fsdp._torch.typedefs import Args, Func, Kwargs
from functional_fsdp._torch.views import Geometry, View

from ..operations import run_exact, widened
from ..source import Source, laid_out

Memo = dict["Expression", Any]  # What has been evaluated for one write: a tensor, or all results of an operation.
_PLACEHOLDER = torch.empty((), device="meta")  # Stands for an operand, so that no rounded tensor is kept alive.


class Expression:
    """A tensor that is computed only if its value is asked for."""

    depth = 0  # Of the tree of expressions under it.
    held: frozenset[int] = frozenset()  # The ids of the expressions in it that keep a tensor alive.
    needs_weights = False  # Evaluating it may gather.

    def value(self, dtype: torch.dtype, memo: Memo) -> Tensor:
        """Evaluates it in at least this dtype. The result's memory may be shared, so it is only for reading."""
        if self not in memo:
            memo[self] = widened(self._compute(dtype, memo), dtype)
        value: Tensor = memo[self]
        return value

    def _compute(self, dtype: torch.dtype, memo: Memo) -> Tensor:
        raise NotImplementedError


class ConstantExpr(Expression):
    """A tensor that is taken as it is. Nothing else may write to it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.held = frozenset([id(self)] if tensor.ndim else [])

    def _compute(self, dtype: torch.dtype, memo: Memo) -> Tensor:
        return self._tensor


class WeightExpr(Expression):
    """A view of a weight that has not been written to. Evaluating it gathers the weight in its stored dtype."""

    needs_weights = True

    def __init__(self, source: Source, view: View) -> None:
        self._source = source.snapshot()
        self._view = view

    def _compute(self, dtype: torch.dtype, memo: Memo) -> Tensor:
        return self._source.read_exact(self._view)


class CompositeExpr(Expression):
    """An expression that is made of others."""

    def __init__(self, parts: Sequence[Expression]) -> None:
        self._parts = parts
        self.depth = 1 + max(part.depth for part in parts)
        self.held = frozenset().union(*(part.held for part in parts))
        self.needs_weights = any(part.needs_weights for part in parts)


class ViewExpr(CompositeExpr):
    """A view of another expression, by its place in the memory of a dense tensor with the strides of `layout`."""

    def __init__(self, base: Expression, layout: Tensor, geometry: Geometry) -> None:
        super().__init__([base])
        self._layout = (layout.shape, layout.stride())
        self._geometry = geometry

    def writable(self, dtype: torch.dtype, memo: Memo) -> tuple[Tensor, Tensor]:
        """A new copy of the base, and this view of it."""
        value = self._parts[0].value(dtype, memo)
        base = laid_out(value, torch.empty_strided(*self._layout, dtype=value.dtype, device="meta"))
        return base, base.as_strided(*self._geometry)

    def _compute(self, dtype: torch.dtype, memo: Memo) -> Tensor:
        _, view = self.writable(dtype, memo)
        return view


class OperationExpr(CompositeExpr):
    """The result of an operation, or for one that writes, the base that its target is a view of."""

    def __init__(
        self,
        func: Func,
        args: Args,
        kwargs: Kwargs,
        operands: Sequence[Expression],
        compute_dtype: torch.dtype,
        target: int | None = None,
    ) -> None:
        """`operands` stand for the tensors among the arguments, in order. The one at `target` is written to."""
        super().__init__(operands)
        self._func = func
        self._compute_dtype = compute_dtype
        self._target = target
        self._args, self._kwargs = swapped(lambda _: _PLACEHOLDER, args, kwargs)

    def run(self, dtype: torch.dtype, memo: Memo) -> Any:
        """Returns what the operation does, which may be several tensors."""
        values = [part.value(dtype, memo) for position, part in enumerate(self._parts) if position != self._target]
        base = None
        if self._target is not None:
            view = self._parts[self._target]
            assert isinstance(view, ViewExpr)
            base, target = view.writable(dtype, memo)
            values.insert(self._target, target)
        args, kwargs = swapped(lambda _: values.pop(0), self._args, self._kwargs)
        result = run_exact(self._func, args, kwargs, self._compute_dtype, dtype)
        return result if base is None else base

    def _compute(self, dtype: torch.dtype, memo: Memo) -> Tensor:
        result: Tensor = self.run(dtype, memo)
        return result


class ItemExpr(CompositeExpr):
    """One of the results of an operation that has several."""

    def __init__(self, operation: OperationExpr, position: int) -> None:
        super().__init__([operation])
        self._operation = operation
        self._position = position

    def _compute(self, dtype: torch.dtype, memo: Memo) -> Tensor:
        if self._operation not in memo:
            memo[self._operation] = self._operation.run(dtype, memo)
        item: Tensor = memo[self._operation][self._position]
        return item
