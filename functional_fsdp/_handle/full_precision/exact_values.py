"""What a rounded tensor would hold without mixed precision, and the table of the tensors for which that is known."""

import itertools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._torch.views import geometry_of

from ..handle import Handle
from ..source import laid_out, merged
from .expressions import ConstantExpr, Expression, ViewExpr, WeightExpr

next_number = itertools.count().__next__  # Orders exact values and calls by when they began.


class StoredTensor(Tensor):
    """A tensor that is its own exact value, and that a write may be meant to last in. `UncastBuffer` is one."""

    has_new_data = False  # Its `.data` was assigned, so it is no longer a view of what it was made from.

    def mark_new_data(self) -> None:
        self.has_new_data = True


class ExactValue:
    """The unrounded value of a dense tensor, which all its views share.

    It is an `expression` or a `stored` copy. An expression holds only until the tensor is changed in a way that was not
    tracked. A copy always holds: wherever it no longer rounds to the tensor, the tensor's value counts.
    """

    __slots__ = (
        "argument",
        "compute_dtype",
        "expression",
        "is_exposed",
        "is_written",
        "number",
        "rounded",
        "stored",
        "version",
    )

    def __init__(
        self, tensor: Tensor, compute_dtype: torch.dtype, expression: Expression | None, argument: Tensor | None = None
    ) -> None:
        self.rounded = tensor.detach()
        self.compute_dtype = compute_dtype
        self.number = next_number()
        self.expression = expression
        self.version = _torch.version(tensor)  # That the expression is for.
        self.argument = argument  # The caller's tensor, if this is the cast of a call's argument. `stored` begins so.
        self.stored: Tensor | None = None
        self.is_exposed = False  # The tensor may have been written to unseen.
        self.is_written = False  # The tensor was there before, and a write changed it.

    def is_valid(self) -> bool:
        """Whether the value is still known. It drops an expression that no longer holds."""
        if self.expression is not None and (self.is_exposed or _torch.version(self.rounded) != self.version):
            self.expression = None
        return self.expression is not None or self.stored_dtype is not None

    @property
    def stored_dtype(self) -> torch.dtype | None:
        """The dtype of the copy that writes go to, or None if there is only an expression."""
        stored = self.argument if self.stored is None else self.stored
        return None if stored is None else stored.dtype

    def stored_view(self, tensor: Tensor) -> Tensor:
        """The part of the stored copy that matches a view of the rounded tensor."""
        if self.stored is None:
            assert self.argument is not None
            with torch.inference_mode(False):
                self.stored = laid_out(self.argument.detach(), self.rounded, self.argument.dtype)
        return self.stored.as_strided(*geometry_of(tensor))

    def expression_for(self, tensor: Tensor, to_write: bool = False) -> Expression:
        """An expression for a view of the rounded tensor. The target of a write must be a `ViewExpr`."""
        if self.expression is None:
            return ConstantExpr(merged(tensor.detach(), self.stored_view(tensor)))
        is_whole = not to_write and geometry_of(tensor) == geometry_of(self.rounded)
        return self.expression if is_whole else ViewExpr(self.expression, self.rounded, geometry_of(tensor))

    def materialize(self, dtype: torch.dtype) -> Tensor:
        """Evaluates the expression into a stored copy, and rounds that into the tensor so that the two agree."""
        if self.expression is not None:
            with _torch.plain_mode():
                value = self.expression.value(dtype, {})
                self.stored = laid_out(value, self.rounded, value.dtype)
                self.expression = None
            with _torch.no_overrides(), torch.inference_mode(self.rounded.is_inference()):
                self.rounded.data.copy_(self.stored)
        return self.stored_view(self.rounded)

    def set_expression(self, expression: Expression) -> None:
        """After a write to the tensor, which this expression includes."""
        self.expression = expression
        self.version = _torch.version(self.rounded)
        self.is_exposed = False

    def mark_exposed(self) -> None:
        self.is_exposed = True

    def mark_written(self) -> None:
        self.is_written = True


# By the tensor's id, for as long as the tensor lives, which may be beyond its call. None means that the value is lost:
# the tensor was computed from rounded weights, by a call that is over.
_table: dict[int, tuple[weakref.ref[Tensor], ExactValue | None]] = {}
_NO_ENTRY = (None, None)


def exact_value_of(tensor: Tensor) -> ExactValue | None:
    """A tensor's exact value, if it has one that still holds."""
    _, exact = _table.get(id(tensor), _NO_ENTRY)
    return exact if exact is not None and exact.is_valid() else None


def has_entry(tensor: Tensor) -> bool:
    """Whether a tensor has an exact value, which may no longer hold."""
    _, exact = _table.get(id(tensor), _NO_ENTRY)
    return exact is not None


def is_lost(tensor: Tensor) -> bool:
    """Whether an earlier call computed the tensor from rounded weights, so that its exact value cannot be had."""
    return id(tensor) in _table and not has_entry(tensor)


def is_table_empty() -> bool:
    return not _table


def tensors_with_exact_values() -> list[tuple[Tensor, ExactValue]]:
    pairs = ((reference(), exact) for reference, exact in list(_table.values()))
    return [(tensor, exact) for tensor, exact in pairs if tensor is not None and exact is not None]


def add_entry(tensor: Tensor, exact: ExactValue) -> None:
    key = id(tensor)
    table = _table  # The callback may run while the interpreter shuts down, when globals are gone.
    table[key] = weakref.ref(tensor, lambda _: table.pop(key, None)), exact


def remove_entry(tensor: Tensor) -> None:
    _table.pop(id(tensor), None)


def retire_entry(tensor: Tensor) -> None:
    """For a tensor that is no longer tracked. Only a stored copy stays right without that, so only that is kept."""
    reference, exact = _table.get(id(tensor), _NO_ENTRY)
    if reference is None or exact is None:
        return
    expression = exact.expression
    has_compute_dtype = exact.rounded.dtype == exact.compute_dtype
    if expression is not None and expression.needs_weights and (has_compute_dtype or not expression.held):
        _table[id(tensor)] = reference, None
    elif exact.stored is None or exact.argument is not None or not has_compute_dtype:
        del _table[id(tensor)]


def mark_exposed(tensors: Iterable[Tensor]) -> None:
    """Notes that an operation may write to these tensors in a way that is not tracked."""
    for tensor in tensors:
        if exact := exact_value_of(tensor):
            exact.mark_exposed()


def expression_of(tensor: Tensor) -> Expression:
    """An expression for the value that an operand has now. A call's argument counts as it is, like any activation."""
    if isinstance(tensor, Handle):
        source = tensor._source
        view = tensor._view
        return WeightExpr(source, view) if source.copy is None else ConstantExpr(source.read_exact(view).clone())
    exact = exact_value_of(tensor)
    if exact and exact.argument is None:
        return exact.expression_for(tensor)
    return ConstantExpr(tensor.detach().clone())
