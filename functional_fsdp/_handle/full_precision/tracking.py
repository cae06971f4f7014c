"""Sees each operation on a weight, a buffer or a tensor with an exact value, and keeps the exact values up to date."""

import contextlib
import threading
from collections.abc import Callable, Container, Iterator, Sequence

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import name_of, written_by
from functional_fsdp._torch.typedefs import Args, Func, Kwargs, Types
from functional_fsdp._torch.views import geometry_of

from ..handle import Handle
from ..operations import RESHAPING, is_arithmetic, is_known
from . import exact_values
from .exact_values import ExactValue, StoredTensor, exact_value_of, expression_of, mark_exposed
from .expressions import Expression, ItemExpr, OperationExpr, ViewExpr
from .propagation import has_memory, is_dense, is_within_limits, operands_of, rounded_to
from .writes import SET_DATA, Runner, exact_operand, stored_dtype_of, write_exactly

# Functions that are no operators, and are known not to write to a tensor's values.
_HARMLESS = frozenset({"__set__", "__deepcopy__", "__reduce_ex__", "grad", "backward", "register_hook"})


class TrackedTensor(Tensor):
    """An ordinary tensor has this class while it has an exact value, so that what is done to it is seen."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> object:
        if torch.compiler.is_dynamo_compiling():  # In a function that the user compiled.
            _torch.let_compiled_code_take(TrackedTensor)
            return _without_overrides(func, args, kwargs or {})
        if len(types) > 1 and any(issubclass(other, Handle | StoredTensor) for other in types):
            return NotImplemented  # They call `track` too.
        is_simple = len(types) == 1 and is_known(name_of(func))  # It runs none of the user's code.
        return track(_without_overrides if is_simple else _as_plain, func, args, kwargs or {})


PLAIN_TYPES = (Tensor, TrackedTensor)


def _without_overrides(func: Func, args: Args, kwargs: Kwargs) -> object:
    with _torch.no_overrides():
        return func(*args, **kwargs)


def _as_plain(func: Func, args: Args, kwargs: Kwargs) -> object:
    """Runs an operation as if its tracked operands were plain, and lets other tensor subclasses see it."""
    tensors = operands_of(args, kwargs)
    if not any(type(tensor) is TrackedTensor for tensor in tensors):  # It is somewhere deeper among the arguments.
        return _without_overrides(func, args, kwargs)
    with untracked(tensors):
        return func(*args, **kwargs)


# ---- Which tensors are tracked


def start_tracking(tensor: Tensor, exact: ExactValue) -> None:
    exact_values.add_entry(tensor, exact)
    if type(tensor) is Tensor:
        tensor.__class__ = TrackedTensor


def stop_tracking(tensor: Tensor) -> None:
    """Makes a tensor ordinary again."""
    if type(tensor) is TrackedTensor:
        tensor.__class__ = Tensor  # type: ignore[assignment]
    exact_values.retire_entry(tensor)


def stop_tracking_all(values: Container[ExactValue | None]) -> None:
    """For every tensor that has one of these exact values, which takes in their views."""
    for tensor, exact in exact_values.tensors_with_exact_values():
        if exact in values:
            stop_tracking(tensor)


@contextlib.contextmanager
def untracked(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Gives tracked tensors their plain class for a while. They keep their exact values."""
    hidden = [tensor for tensor in tensors if type(tensor) is TrackedTensor]
    for tensor in hidden:
        tensor.__class__ = Tensor  # type: ignore[assignment]
    try:
        yield
    finally:
        for tensor in hidden:
            if exact_values.has_entry(tensor):  # Its call may have ended in between.
                tensor.__class__ = TrackedTensor


@contextlib.contextmanager
def for_one_call() -> Iterator[Callable[[bool], None]]:
    """Stops tracking what a call has computed when it ends, since an expression can gather only during its call.

    The function that it yields evaluates, just before that, the expressions whose values a later call may store.
    """
    first = exact_values.next_number()

    def computed() -> list[tuple[Tensor, ExactValue]]:
        pairs = exact_values.tensors_with_exact_values()
        return [(tensor, exact) for tensor, exact in pairs if exact.number > first and exact.argument is None]

    def materialize_kept(wrote_weights: bool) -> None:
        """A call that wrote weights may have kept a backup. Any call may have updated an average that is no buffer."""
        for tensor, exact in computed():
            is_average = exact.is_written and exact.rounded.dtype != exact.compute_dtype
            is_wanted = wrote_weights or is_average
            if is_wanted and exact.is_valid() and exact.expression and exact.expression.needs_weights:
                with _torch.no_overrides():
                    if not tensor.requires_grad:
                        exact.materialize(torch.float32)

    try:
        yield materialize_kept
    finally:
        for tensor, _ in computed():
            stop_tracking(tensor)


# ---- Operations


class _Reentry(threading.local):
    """An operation passes through several classes' `__torch_function__`, and only the outermost tracks it."""

    is_tracking = False


_reentry = _Reentry()


def track(run: Runner, func: Func, args: Args, kwargs: Kwargs) -> object:
    """Does `run(func, args, kwargs)`. A write takes exact operands, and any other result may get an exact value."""
    if _reentry.is_tracking:
        return run(func, args, kwargs)
    name = name_of(func)
    if name == "__set__" or not is_known(name) or kwargs.get("inplace"):
        return _run_unknown(run, func, args, kwargs)
    _reentry.is_tracking = True
    try:
        if targets := written_by(func, args, kwargs):
            return _write(run, func, args, kwargs, targets)
        result = run(func, args, kwargs)
        track_results(func, args, kwargs, result)
        return result
    finally:
        _reentry.is_tracking = False


def track_results(func: Func, args: Args, kwargs: Kwargs, result: object) -> None:
    """Gives exact values to the results of an operation that wrote nothing."""
    results = result if isinstance(result, tuple | list) else (result,)
    tensors = [(at, item) for at, item in enumerate(results) if type(item) is Tensor or isinstance(item, StoredTensor)]
    if not tensors:
        return
    name = name_of(func)
    if not is_arithmetic(name) or _torch.under_transforms():
        return
    operation = None
    with _torch.no_overrides():
        operands = operands_of(args, kwargs)
        for position, tensor in tensors:
            if not has_memory(tensor) or _track_if_view(tensor, operands) or name == "__get__":
                continue
            compute_dtype = rounded_to(name, operands, tensor)
            if compute_dtype is None or not is_dense(tensor):
                continue
            if operation is None:
                operation = OperationExpr(func, args, kwargs, list(map(expression_of, operands)), compute_dtype)
            if is_within_limits(operation):
                expression = ItemExpr(operation, position) if results is result else operation
                start_tracking(tensor, ExactValue(tensor, compute_dtype, expression))


def _track_if_view(result: Tensor, operands: Sequence[Tensor]) -> bool:
    """Whether the result is a view of an operand. It then shares that operand's exact value, if there is one."""
    storage = result.untyped_storage()
    for operand in operands:
        if has_memory(operand) and operand.untyped_storage() is storage:
            exact = exact_value_of(operand)
            if exact and result.dtype == operand.dtype:
                start_tracking(result, exact)
            elif exact:
                exact.mark_exposed()
            return True
    return False


def _run_unknown(run: Runner, func: Func, args: Args, kwargs: Kwargs) -> object:
    """Runs a function whose name does not tell what it writes to."""
    if func == SET_DATA and not isinstance(args[0], Handle):
        _set_data(run, *args)
        return None
    if name_of(func) not in _HARMLESS:
        operands = operands_of(args, kwargs)
        only_reads_input = getattr(func, "__module__", None) == "torch.nn.functional" and not kwargs.get("inplace")
        mark_exposed(operands[1:] if only_reads_input else operands)
    return run(func, args, kwargs)


def _write(run: Runner, func: Func, args: Args, kwargs: Kwargs, targets: list[Tensor]) -> object:
    with _torch.no_overrides():
        dtypes = [dtype for target in targets if (dtype := stored_dtype_of(target))]
    name = name_of(func)
    if name in RESHAPING or _torch.under_transforms():
        if name != "detach_":
            mark_exposed(targets)
        return run(func, args, kwargs)
    if not dtypes:
        return _write_to_temporaries(run, func, args, kwargs, targets)
    widest = max(dtypes, key=lambda dtype: dtype.itemsize)
    return write_exactly(run, func, args, kwargs, targets, widest)


def _write_to_temporaries(run: Runner, func: Func, args: Args, kwargs: Kwargs, targets: list[Tensor]) -> object:
    """Runs a write to tensors that are not stored, and adds it to each one's expression."""
    name = name_of(func)
    updates = []
    with _torch.no_overrides():
        operands = operands_of(args, kwargs)
        can_record = is_arithmetic(name) and all(isinstance(item, Handle) or has_memory(item) for item in operands)
        expressions: list[Expression] = []
        for target in targets:
            exact = exact_value_of(target)
            compute_dtype = exact.compute_dtype if exact else _rounded_by_write(name, operands, target)
            if compute_dtype is None or not can_record:
                continue
            expressions = expressions or list(map(expression_of, operands))
            positions = [position for position, operand in enumerate(operands) if operand is target]
            position = positions[-1 if "out" in kwargs else 0]
            parts = list(expressions)
            if exact:
                parts[position] = exact.expression_for(target, to_write=True)
            else:
                parts[position] = ViewExpr(expressions[position], target, geometry_of(target))
            operation = OperationExpr(func, args, kwargs, parts, compute_dtype, position)
            updates.append((target, exact, compute_dtype, operation, geometry_of(target)))
    mark_exposed(targets)
    result = run(func, args, kwargs)
    with _torch.no_overrides():
        for target, exact, compute_dtype, operation, geometry in updates:
            if not is_within_limits(operation) or geometry_of(target) != geometry:
                continue
            if exact is None:
                exact = ExactValue(target, compute_dtype, operation)
                exact.mark_written()
                start_tracking(target, exact)
            exact.set_expression(operation)
    return result


def _rounded_by_write(name: str, operands: Sequence[Tensor], target: Tensor) -> torch.dtype | None:
    """As `rounded_to`, for a target with no exact value yet. A view gets none, since its base would not share it."""
    is_base = type(target) in PLAIN_TYPES and has_memory(target) and _torch.view_base(target) is None
    return rounded_to(name, operands, target) if is_base and is_dense(target) else None


def _set_data(run: Runner, tensor: Tensor, value: Tensor) -> None:
    """Does `tensor.data = value`. A buffer keeps its dtype, and anything else is from now on a view of the value."""
    if isinstance(tensor, StoredTensor):
        with _torch.no_overrides():
            dtype = stored_dtype_of(tensor)
        if dtype is not None:
            value = exact_operand(value, dtype)
        tensor.mark_new_data()
    mark_exposed([tensor])
    run(SET_DATA, (tensor, value), {})
    exact_values.remove_entry(tensor)
    if exact := exact_value_of(value):
        start_tracking(tensor, exact)
    else:
        stop_tracking(tensor)
