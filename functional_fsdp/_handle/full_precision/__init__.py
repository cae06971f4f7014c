"""Under mixed precision, what is written to a weight, a buffer or an argument is computed in the stored precision.

The model only ever sees the compute dtype. But a tensor that it computes from stored ones has a *twin*, the recipe for
its unrounded value, and a write takes its operands' twins. So a call that only reads computes nothing twice, and
gathers nothing more.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import among, name_of, swapped, written_by
from functional_fsdp._torch.views import Geometry

from ..handle import Handle
from ..operations import CASTS, PRODUCTS, RESHAPING, is_arithmetic, is_known, widened
from ..source import laid_out, merged
from .expressions import Constant, Gathered, Item, Memo, Recipe, Step, Window

# A residual stream that begins at a position table would otherwise be followed through the whole model.
MOST_HELD = 8
MOST_STEPS = 128
Run = Callable[[Any, Any, Any], Any]
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_HARMLESS = frozenset({"__set__", "__deepcopy__", "__reduce_ex__", "grad", "backward", "register_hook"})
_numbers = itertools.count()


class Stored(Tensor):
    """A tensor that is not rounded, and that a write may be meant to last in."""

    has_new_data = False  # Its `.data` was assigned, so it is no longer a view of what it was made from.


class Followed(Tensor):
    """An ordinary tensor has this class while it has a twin, so that what is done to it is seen."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # In a function that the user compiled.
            _torch.let_compiled_code_take(Followed)
            return _without_overrides(func, args, kwargs or {})
        if len(types) > 1 and any(issubclass(other, Handle | Stored) for other in types):
            return NotImplemented  # They follow it too.
        is_simple = len(types) == 1 and is_known(name_of(func))  # It runs none of the user's code.
        return follow(_without_overrides if is_simple else _as_plain, func, args, kwargs or {})


PLAIN = (Tensor, Followed)


class Twin:
    """Shared by a dense tensor and its views."""

    __slots__ = ("exact", "is_exposed", "is_written", "narrow", "number", "origin", "recipe", "rounded", "version")

    def __init__(
        self, tensor: Tensor, narrow: torch.dtype, recipe: Recipe | None, origin: Tensor | None = None
    ) -> None:
        self.rounded = tensor.detach()
        self.narrow = narrow
        self.number = next(_numbers)
        self.recipe = recipe
        self.version = _torch.version(tensor)
        self.origin = origin  # The argument that it is a cast of.
        self.exact: Tensor | None = None  # In place of the recipe. Where it does not round to `rounded`, it is stale.
        self.is_exposed = False  # It may have been written to unseen.
        self.is_written = False  # The tensor was there before, and a write changed it.

    def is_valid(self) -> bool:
        if self.recipe is not None and (self.is_exposed or _torch.version(self.rounded) != self.version):
            self.recipe = None
        return self.recipe is not None or self.dtype is not None

    @property
    def dtype(self) -> torch.dtype | None:
        """That of the stored copy, if it has one that writes go to."""
        stored = self.origin if self.exact is None else self.exact
        return None if stored is None else stored.dtype

    def stored_view(self, tensor: Tensor) -> Tensor:
        if self.exact is None:
            assert self.origin is not None
            with torch.inference_mode(False):
                self.exact = laid_out(self.origin.detach(), self.rounded, self.origin.dtype)
        return self.exact.as_strided(*_geometry(tensor))

    def recipe_for(self, tensor: Tensor, to_write: bool = False) -> Recipe:
        if self.recipe is None:
            return Constant(merged(tensor.detach(), self.stored_view(tensor)))
        is_whole = not to_write and _geometry(tensor) == _geometry(self.rounded)
        return self.recipe if is_whole else Window(self.recipe, self.rounded, _geometry(tensor))

    def settle(self, dtype: torch.dtype) -> Tensor:
        """Trades the recipe for its value, which stays right whatever happens to the tensor."""
        if self.recipe is not None:
            with _torch.plain_mode():
                value = self.recipe.value(dtype, {})
                self.exact = laid_out(value, self.rounded, value.dtype)
                self.recipe = None
            with _torch.no_overrides(), torch.inference_mode(self.rounded.is_inference()):
                self.rounded.data.copy_(self.exact)
        return self.stored_view(self.rounded)


_twins: dict[int, tuple[weakref.ref[Tensor], Twin | None]] = {}  # None if it was rounded from weights for good.


def twin_of(tensor: Tensor) -> Twin | None:
    twin = _twins.get(id(tensor), (None, None))[1]
    return twin if twin is not None and twin.is_valid() else None


def attach(tensor: Tensor, twin: Twin) -> None:
    key = id(tensor)
    table = _twins
    table[key] = weakref.ref(tensor, lambda _: table.pop(key, None)), twin
    if type(tensor) is Tensor:
        tensor.__class__ = Followed


def living() -> list[tuple[Tensor, Twin]]:
    pairs = ((reference(), twin) for reference, twin in list(_twins.values()))
    return [(tensor, twin) for tensor, twin in pairs if tensor is not None and twin is not None]


def release(tensor: Tensor) -> None:
    """Makes a tensor ordinary again. It keeps a twin that needs no following."""
    if type(tensor) is Followed:
        tensor.__class__ = Tensor  # type: ignore[assignment]
    reference, twin = _twins.get(id(tensor), (None, None))
    if reference is None or twin is None:
        return
    is_narrow = twin.rounded.dtype == twin.narrow
    if twin.recipe is not None and twin.recipe.needs_weights and (is_narrow or not twin.recipe.held):
        _twins[id(tensor)] = reference, None
    elif twin.exact is None or twin.origin is not None or not is_narrow:
        del _twins[id(tensor)]


def release_all(twins: Container[Twin | None]) -> None:
    for tensor, twin in living():
        if twin in twins:
            release(tensor)


@contextlib.contextmanager
def for_one_call() -> Iterator[Callable[[bool], None]]:
    """Recipes end with their call, so it settles those of the tensors that the model keeps in order to store."""
    first = next(_numbers)

    def own() -> list[tuple[Tensor, Twin]]:
        return [(tensor, twin) for tensor, twin in living() if twin.number > first and twin.origin is None]

    def settle(wrote_weights: bool) -> None:
        """Such a call may have kept a backup. Any call may have updated an average that is no buffer."""
        for tensor, twin in own():
            is_average = twin.is_written and twin.rounded.dtype != twin.narrow
            if (wrote_weights or is_average) and twin.is_valid() and twin.recipe and twin.recipe.needs_weights:
                with _torch.no_overrides():
                    if not tensor.requires_grad:
                        twin.settle(torch.float32)

    try:
        yield settle
    finally:
        for tensor, _ in own():
            release(tensor)


@contextlib.contextmanager
def unfollowed(tensors: Sequence[Tensor]) -> Iterator[None]:
    hidden = [tensor for tensor in tensors if type(tensor) is Followed]
    for tensor in hidden:
        tensor.__class__ = Tensor  # type: ignore[assignment]
    try:
        yield
    finally:
        for tensor in hidden:
            if _twins.get(id(tensor), (None, None))[1] is not None:  # Its call may have ended in between.
                tensor.__class__ = Followed


def _without_overrides(func: Any, args: Any, kwargs: Any) -> Any:
    with _torch.no_overrides():
        return func(*args, **kwargs)


def _as_plain(func: Any, args: Any, kwargs: Any) -> Any:
    tensors = _operands(args, kwargs)
    if not any(type(tensor) is Followed for tensor in tensors):  # It is somewhere deeper among the arguments.
        return _without_overrides(func, args, kwargs)
    with unfollowed(tensors):
        return func(*args, **kwargs)


# ---- The rule, which compiled code follows too


def continues(name: str, rounded: Sequence[Sequence[int]], has_activation: bool, result: Sequence[int]) -> bool:
    """Whether a result has a twin, given the shapes of the operands that were rounded from stored ones.

    One that is broadcast over an activation, or multiplied with one as a matrix, is being applied and not updated.
    """
    if not rounded or not is_arithmetic(name):
        return False
    return not has_activation or ((name not in PRODUCTS or name == "lerp") and result in rounded)


def is_narrowed(name: str, buffer: torch.dtype, result: torch.dtype) -> bool:
    """Whether a buffer lost precision by meeting an activation. A cast is the model's own choice."""
    return result.itemsize < buffer.itemsize and name not in CASTS


# ---- Following operations


class _Thread(threading.local):
    is_busy = False  # An operation passes through several classes. The outermost follows it.


_thread = _Thread()


def follow(run: Run, func: Any, args: Any, kwargs: Any) -> Any:
    """`run(func, args, kwargs)`, for an operation that has a weight, a buffer or a followed tensor as an operand."""
    if _thread.is_busy:
        return run(func, args, kwargs)
    name = name_of(func)
    if name == "__set__" or not is_known(name) or kwargs.get("inplace"):
        return _unknown(run, func, args, kwargs)
    _thread.is_busy = True
    try:
        if targets := written_by(func, args, kwargs):
            return _write(run, func, args, kwargs, targets)
        result = run(func, args, kwargs)
        note(func, args, kwargs, result)
        return result
    finally:
        _thread.is_busy = False


def note(func: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Gives twins to the results of an operation that wrote nothing."""
    results = result if isinstance(result, tuple | list) else (result,)
    places = [at for at, one in enumerate(results) if type(one) is Tensor or isinstance(one, Stored)]
    if not places or not is_arithmetic(name := name_of(func)) or _torch.under_transforms():
        return
    step = None
    with _torch.no_overrides():
        operands = _operands(args, kwargs)
        for at in places:
            new = results[at]
            if not _has_memory(new) or _shares_a_twin(new, operands):
                continue
            if name != "__get__" and (narrow := _rounding(name, operands, new)) and _is_dense(new):
                step = step or Step(func, args, kwargs, [_recipe(operand) for operand in operands], narrow)
                if _fits(step):
                    attach(new, Twin(new, narrow, Item(step, at) if results is result else step))


def _shares_a_twin(new: Tensor, operands: Sequence[Tensor]) -> bool:
    """True for any view of an operand. It gets that operand's twin, if there is one."""
    storage = new.untyped_storage()
    for old in operands:
        if _has_memory(old) and old.untyped_storage() is storage:
            if (twin := twin_of(old)) and new.dtype == old.dtype:
                attach(new, twin)
            elif twin:
                twin.is_exposed = True
            return True
    return False


def _rounding(name: str, operands: Sequence[Tensor], result: Tensor) -> torch.dtype | None:
    """The dtype that the operands were rounded to, if the result is to have a twin."""
    if not result.is_floating_point():
        return None
    narrow = None
    rounded = []
    has_activation = False
    for tensor in operands:
        if isinstance(tensor, Handle):
            source = tensor._source
            is_rounded = source.call.may_write and source.call.is_running and source.exact_dtype(tensor._view)
            dtype = source.weight.meta.dtype if is_rounded else None
        elif not _has_memory(tensor):
            return None
        elif (twin := twin_of(tensor)) and twin.origin is None:
            dtype = twin.narrow
        elif isinstance(tensor, Stored):
            dtype = result.dtype if is_narrowed(name, tensor.dtype, result.dtype) else None
        else:
            dtype = None
            has_activation = has_activation or (tensor.is_floating_point() and tensor.ndim > 0)
        if dtype is not None:
            narrow = dtype
            rounded.append(tensor.shape)
    return narrow if continues(name, rounded, has_activation, result.shape) else None


def _recipe(tensor: Tensor) -> Recipe:
    """For the value that it has now."""
    if isinstance(tensor, Handle):
        source = tensor._source
        view = tensor._view
        return Gathered(source, view) if source.copy is None else Constant(source.read_exact(view).clone())
    if (twin := twin_of(tensor)) and twin.origin is None:
        return twin.recipe_for(tensor)
    return Constant(tensor.detach().clone())


def _unknown(run: Run, func: Any, args: Any, kwargs: Any) -> Any:
    if func == _SET_DATA and not isinstance(args[0], Handle):
        return _set_data(run, *args)
    if name_of(func) not in _HARMLESS:
        spares_its_input = getattr(func, "__module__", None) == "torch.nn.functional" and not kwargs.get("inplace")
        _expose(_operands(args, kwargs)[int(spares_its_input) :])
    return run(func, args, kwargs)


def _expose(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if twin := twin_of(tensor):
            twin.is_exposed = True


# ---- Writes


def exact(tensor: Tensor, dtype: torch.dtype, memo: Memo | None = None) -> Tensor:
    """An operand of a write to a tensor that is stored in this dtype. It has the operand's place in the graph."""
    with _torch.no_overrides():
        if not tensor.is_floating_point() or not (isinstance(tensor, Handle) or _has_memory(tensor)):
            return tensor
        if isinstance(tensor, Handle) and tensor._source.exact_dtype(tensor._view):
            recipe = _recipe(tensor)
        elif twin := twin_of(tensor):
            recipe = twin.recipe_for(tensor)
        else:
            return widened(tensor.as_subclass(Tensor) if isinstance(tensor, Stored) else tensor, dtype)
        with _torch.plain_mode():
            value = recipe.value(dtype, {} if memo is None else memo)
        return with_values(tensor, value) if value.shape == tensor.shape else widened(tensor, dtype)


def with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """A new tensor, whose gradient goes to `tensor`."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return values.clone()
    result = tensor.clone().to(values.dtype)  # A cast alone would leave a handle a handle.
    result.detach().copy_(values)
    return result


def for_data(target: Handle, value: Tensor, dtype: torch.dtype) -> Tensor | None:
    """For `target.data = value`, after which the two share their memory, in both precisions."""
    _check_operands(target, [value])
    if (twin := twin_of(value)) is None:
        return value if value.dtype == dtype and not isinstance(value, Handle) else None
    twin.settle(dtype)
    stored = twin.stored_view(value)
    return stored if _is_dense(value) and not twin.is_exposed else merged(value.detach(), stored)


def for_shards(func: Any, args: Any, kwargs: Any, refuses: bool = True) -> tuple[Any, Any]:
    """The operands of a write to a shard whose owner has paused its call, as for a backward pass."""
    if not _twins or not (targets := args[:1] if func == _SET_DATA else written_by(func, args, kwargs)):
        return args, kwargs
    kept = [
        tensor for tensor in _operands(args, kwargs) if id(tensor) in _twins and all(tensor is not t for t in targets)
    ]
    _refuse_rounded("a weight", kept if refuses else [])
    values = {id(t): exact(t, targets[0].dtype) for t in kept if _twins[id(t)][1] is not None}
    return swapped(lambda tensor: values.get(id(tensor), tensor), args, kwargs)


def _check_operands(target: Handle, operands: Sequence[Tensor]) -> None:
    if target._source.is_weight and (weight := target._source.weight).is_rounded:
        _refuse_rounded(weight.leaf.name, operands)


def _refuse_rounded(name: str, operands: Sequence[Tensor]) -> None:
    if any(id(tensor) in _twins and _twins[id(tensor)][1] is None for tensor in operands):
        raise RuntimeError(
            f"{name} would be written from a tensor that an earlier call computed from weights in the compute dtype, "
            "which would round what is stored. Keep that tensor in a buffer, or compute it outside a call. "
            "To store the rounded values, write a .clone() of it."
        )


def _stored_dtype(target: Tensor) -> torch.dtype | None:
    if not target.is_floating_point():
        return None
    if isinstance(target, Handle):
        return target._source.exact_dtype(target._view) or target.dtype
    if twin := twin_of(target):
        return twin.dtype
    return target.dtype if isinstance(target, Stored) else None


def _write(run: Run, func: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
    with _torch.no_overrides():
        dtypes = [dtype for target in targets if (dtype := _stored_dtype(target))]
        reshapes = name_of(func) in RESHAPING
    if reshapes or _torch.under_transforms():
        _expose(targets if name_of(func) != "detach_" else ())
        return run(func, args, kwargs)
    if not dtypes:
        return _write_to_temporaries(run, func, args, kwargs, targets)
    dtype = max(dtypes, key=lambda dtype: dtype.itemsize)
    memo = Memo()
    for handle in among(Handle, targets, None):
        _check_operands(handle, _operands(args, kwargs))
    is_out = kwargs.get("out") is not None
    first, named = (0, {"out": kwargs["out"]}) if is_out else (1, {} if args else kwargs)
    rest, others = swapped(
        lambda tensor: exact(tensor, dtype, memo), args[first:], {k: v for k, v in kwargs.items() if k not in named}
    )
    args = [*args[:first], *rest]
    kwargs = others | named
    twins = [(target, twin) for target in targets if (twin := twin_of(target))]
    if not twins:
        return run(func, args, kwargs)
    return _write_through(run, func, args, kwargs, twins)


def _write_through(run: Run, func: Any, args: Any, kwargs: Any, twins: list[tuple[Tensor, Twin]]) -> Any:
    """Runs the operation on stored values. A `copy_` of the result into each target keeps autograd informed."""
    with _torch.no_overrides():
        # Filling a row of a cache should not cost a pass over all of it.
        is_slice = name_of(func) == "__setitem__" and not _operands(args[1:2], {})
        if is_slice and (part := args[0][args[1]]).untyped_storage() is args[0].untyped_storage():
            args = (part, ..., args[2])
            twins = [(part, twins[0][1])]
        stand_ins = {}
        for target, twin in twins:
            if twin.dtype is None:
                twin.settle(torch.float32)
            stored = twin.stored_view(target)
            stored.copy_(merged(target.detach(), stored))
            stand_ins[id(target)] = with_values(target, stored) if torch.is_grad_enabled() else stored
    args, kwargs = swapped(lambda tensor: stand_ins.get(id(tensor), tensor), args, kwargs)
    result = run(func, args, kwargs)
    with _torch.no_overrides():
        for target, twin in twins:
            written = stand_ins[id(target)]
            if written.shape != target.shape:
                raise RuntimeError(
                    f"{name_of(func)} resized an argument that compute_dtype had cast. Give it its size."
                )
            twin.stored_view(target).copy_(written.detach())
            target.copy_(written)
            twin.is_written = True
    back = {id(stand_ins[id(target)]): target for target, _ in twins}
    if isinstance(result, tuple | list):
        return type(result)([back.get(id(one), one) for one in result])
    return back.get(id(result), result)


def _write_to_temporaries(run: Run, func: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
    """The operation is one more step in each target's recipe."""
    name = name_of(func)
    steps = []
    with _torch.no_overrides():
        operands = _operands(args, kwargs)
        recipes = list[Recipe]()
        for target in targets:
            twin = twin_of(target)
            is_new = type(target) in PLAIN and _has_memory(target) and _torch.view_base(target) is None
            narrow = (
                twin.narrow if twin else _rounding(name, operands, target) if is_new and _is_dense(target) else None
            )
            if narrow is None or not is_arithmetic(name) or not all(map(_can_be_kept, operands)):
                continue
            recipes = recipes or [_recipe(operand) for operand in operands]
            places = [at for at, operand in enumerate(operands) if operand is target]
            at = places[-1 if "out" in kwargs else 0]
            window = twin.recipe_for(target, to_write=True) if twin else Window(recipes[at], target, _geometry(target))
            step = Step(func, args, kwargs, [*recipes[:at], window, *recipes[at + 1 :]], narrow, at)
            steps.append((target, twin, narrow, step, _geometry(target)))
    _expose(targets)
    result = run(func, args, kwargs)
    with _torch.no_overrides():
        for target, twin, narrow, step, geometry in steps:
            if not _fits(step) or _geometry(target) != geometry:
                continue
            if twin is None:
                attach(target, twin := Twin(target, narrow, step))
                twin.is_written = True
            twin.recipe = step
            twin.version = _torch.version(twin.rounded)
            twin.is_exposed = False
    return result


def _set_data(run: Run, tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`. A buffer keeps its dtype, and anything else is from now on a view of the value."""
    with _torch.no_overrides():
        dtype = _stored_dtype(tensor) if isinstance(tensor, Stored) else None
    if dtype is not None:
        value = exact(value, dtype)
    if isinstance(tensor, Stored):
        tensor.has_new_data = True
    _expose([tensor])
    run(_SET_DATA, (tensor, value), {})
    _twins.pop(id(tensor), None)
    if twin := twin_of(value):
        attach(tensor, twin)
    else:
        release(tensor)


def _operands(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """In the order of `swapped`."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) is list or type(value) is tuple:
            found += _operands(value, {})
    return found


def _geometry(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _has_memory(tensor: Tensor) -> bool:
    is_ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not hasattr(tensor, "_redirects")
    return is_ordinary and tensor.layout is torch.strided and not tensor.is_nested


def _can_be_kept(tensor: Tensor) -> bool:
    return isinstance(tensor, Handle) or _has_memory(tensor)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.storage_offset() == 0 and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


def _fits(step: Step) -> bool:
    return len(step.held) <= MOST_HELD and step.depth <= MOST_STEPS
