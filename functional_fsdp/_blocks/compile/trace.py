"""Compiles one variant of a module, unless its trace shows something that only eager code on handles gets right."""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Container, Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

from functional_fsdp import _errors
from functional_fsdp._gather.options import RematChoice
from functional_fsdp._handle import operations
from functional_fsdp._handle.precision import UncastBuffer
from functional_fsdp._torch import arguments
from functional_fsdp._torch.arguments import among, name_of, written_by
from functional_fsdp._torch.compiler import dynamo
from functional_fsdp._torch.compiler.compiled_modules import CompileOptions
from functional_fsdp._torch.running_statistics import updated_statistics
from functional_fsdp._torch.typedefs import Args, Kwargs

from ..remat import selective_contexts
from . import casting
from .dtype_tracker import DtypeTracker, Role, may_cast
from .options import copied
from .plain_weights import PlainWeights, storage_of

Variant = Callable[[nn.Module, Args, Kwargs], object]  # Runs a module as the code of one compilation.
Caller = Callable[[nn.Module, Args, Kwargs], object]  # What is traced to call a module, with casts or without.
MISS = object()  # What a variant returns, without running anything, if its guards fail.

# These would be wrong for a plain weight, which is no leaf and lasts for one run.
_LEAF_ATTRIBUTES = frozenset(
    "is_leaf grad grad_fn retain_grad register_hook register_post_accumulate_grad_hook".split()
)
# The only files of this package that a trace may enter.
_TRACEABLE = {__file__, *(module.__file__ for module in (casting, dynamo, arguments, operations))}
_CASTS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)


class NotCompilable(Exception):
    """The module cannot be compiled whole. Nothing has run, so it can still run eagerly."""


def compile_and_run(
    module: nn.Module,
    weights: PlainWeights,
    remat: RematChoice,
    is_mixed: bool,
    name: str,
    options: CompileOptions,
    keep: Callable[[Variant], None],
) -> object:
    """Compiles the module for these arguments, and runs it. `keep` gets the variant, which never compiles again."""
    try:
        # Most modules need no cast, and are traced faster without the mode that makes them.
        if not weights.uncast_buffers:
            return _attempt(module, weights, remat, _call_without_casts, is_mixed, name, options, keep)
    except NotCompilable:
        if not is_mixed:
            raise
    return _attempt(module, weights, remat, casting.call_with_casts, False, name, options, keep)


def _attempt(
    module: nn.Module,
    weights: PlainWeights,
    remat: RematChoice,
    call: Caller,
    needs_one_dtype: bool,
    name: str,
    options: CompileOptions,
    keep: Callable[[Variant], None],
) -> object:
    """Compiles the module through one caller. The variant is kept even if a checkpoint cuts its run short."""
    inspection = TraceInspection(weights, needs_one_dtype)
    entry = dynamo.fresh_function(_entry, name)
    compiled = torch.compile(entry, **copied({**options, "fullgraph": True}))
    versions = weights.versions()
    try:
        with dynamo.configured(inspection.recompute_casts), inspection.active():
            result = compiled(call, remat, module, weights.args, weights.kwargs)
        # The backend knows what a Triton kernel writes, and the trace does not.
        if written := [name for name, version in weights.versions().items() if version != versions[name]]:
            inspection.has_passed = False
            raise RuntimeError(
                f"a kernel in a compiled block wrote to {written[0]}, which a call cannot follow. "
                "Have the kernel write to a clone, and copy_() that into the weight, under with_state."
            )
        return result
    except Exception as error:
        if inspection.reason or dynamo.is_failure_to_trace(error):
            inspection.has_passed = False
            raise NotCompilable(inspection.reason or dynamo.summary(error)) from error
        raise
    finally:
        if inspection.has_passed and dynamo.has_compiled(entry):
            keep(functools.partial(dynamo.without_compiling(entry), call, remat))


def _entry(call: Caller, remat: RematChoice, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
    """The function that is compiled."""
    if not torch.compiler.is_dynamo_compiling():  # The guards failed, so Python itself runs it.
        return MISS
    if remat == "selective":
        result = checkpoint(call, module, args, kwargs, use_reentrant=False, context_fn=selective_contexts)
    elif remat:
        result = checkpoint(call, module, args, kwargs, use_reentrant=False)
    else:
        result = call(module, args, kwargs)
    dynamo.while_tracing(_inspect)
    return result


def _call_without_casts(module: nn.Module, args: Args, kwargs: Kwargs) -> object:
    return dynamo.call_module(module, args, kwargs)


def _inspect(context: object) -> None:
    TraceInspection.current.get().inspect(dynamo.FinishedTrace(context, "result"))


class TraceInspection:
    """Looks at a finished trace for what compiled code would get wrong, before the backend spends time on it."""

    # That of the running trace. The compiler passes its callbacks nothing of ours.
    current: ClassVar[contextvars.ContextVar["TraceInspection"]] = contextvars.ContextVar("TraceInspection.current")

    def __init__(self, weights: PlainWeights, needs_one_dtype: bool) -> None:
        """`needs_one_dtype` is for a trace without casts, under mixed precision."""
        self._weights = weights
        self._needs_one_dtype = needs_one_dtype
        self._dtypes = DtypeTracker(weights)
        self.reason = ""  # The first objection.
        self.has_passed = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = TraceInspection.current.set(self)
        try:
            with self._dtypes.active():
                yield
        finally:
            TraceInspection.current.reset(token)

    def inspect(self, trace: dynamo.FinishedTrace) -> None:
        objections = itertools.chain(self._to_python(trace), self._to_tensors(trace), self._to_operations(trace))
        self.reason = next(objections, "")
        self.has_passed = not self.reason
        if self.reason:
            raise NotCompilable(self.reason)

    def _to_python(self, trace: dynamo.FinishedTrace) -> Iterator[str]:
        """Objections to the Python code that was traced."""
        for code in trace.code():
            if code.co_filename.startswith(_errors.OWN_FOLDERS):
                if code.co_filename not in _TRACEABLE:
                    yield f"it uses a weight that is not in its own slots, or calls this package ({code.co_qualname})"
            elif not code.co_filename.startswith(_errors.TORCH_FOLDER):
                names = _LEAF_ATTRIBUTES.intersection(code.co_names)
                if names:
                    yield f"{code.co_qualname} uses .{min(names)}"
        for changed in trace.changed_objects():
            yield f"it changes the Python object {changed}"

    def _to_tensors(self, trace: dynamo.FinishedTrace) -> Iterator[str]:
        """Objections to what goes into the graph, and to what comes out."""
        inputs = trace.inputs()
        results = trace.results()
        weights = _traced_storages(inputs, self._weights.gathered)
        if any(hasattr(real, "_redirects") for _, real in inputs):
            yield "it uses a weight that is not in one of its own slots"
        if not weights.isdisjoint(storage_of(dynamo.fake_value(node)) for node in results):
            yield "it returns a weight"
        if any(isinstance(real, UncastBuffer) for _, real in inputs):
            yield "it uses a buffer of another dtype that is neither its own nor an argument"
        if any(self._dtypes.role(node) is Role.UNCAST_BUFFER for node in results):
            yield "it returns a buffer of another dtype, or what it has computed from such buffers alone"
        if self._dtypes.lacks_exact_value:
            yield "it writes to a buffer what only eager code can compute in the buffer's precision"
        rounded = (dynamo.fake_value(node) for node in results if node in self._dtypes.exact_values)
        if torch.is_grad_enabled() and any(not fake.requires_grad for fake in rounded):
            yield "it returns what may be a new value for a buffer of another dtype"

    def _to_operations(self, trace: dynamo.FinishedTrace) -> Iterator[str]:
        """Objections to what the graph does."""
        written = set()
        has_checkpoint = False
        for target, args, kwargs, result in trace.operations():
            written |= set(map(storage_of, _written(target, args, kwargs, result)))
            has_checkpoint |= "checkpoint" in name_of(target)
            if "inference_mode" in name_of(target):  # The backends fail on it, and leave that mode on.
                yield "it enters inference mode"
            if self._needs_one_dtype and may_cast(target, args, kwargs):
                yield "its weights meet another dtype"
        inputs = trace.inputs()
        if written & _traced_storages(inputs, self._weights.gathered):
            yield "it writes to a weight"
        if written & _traced_storages(inputs, self._weights.cast_arguments):
            yield "it writes to an argument of the call that compute_dtype has cast"
        if has_checkpoint and written & {storage_of(fake) for fake, _ in inputs}:
            yield "it writes to a buffer or an input, and has a checkpoint"

    def recompute_casts(self, joint: torch.fx.GraphModule, _: object) -> torch.fx.GraphModule:
        """A pass that has backward make each cast of a weight again, such as autocast's. It would be saved whole."""
        # For each weight, and each view or cast of one: whether a cast lies on the way.
        is_cast = {
            node: False for node, real in dynamo.joint_inputs(joint) if storage_of(real) in self._weights.gathered
        }
        for node in joint.graph.nodes:
            is_view = getattr(node.target, "is_view", False)
            if (is_view or node.target in _CASTS) and node.args[0] in is_cast:
                is_cast[node] = is_cast[node.args[0]] or not is_view
                if is_cast[node] and getattr(node.meta.get("val"), "ndim", 0) > 1:
                    dynamo.set_policy(node, CheckpointPolicy.MUST_RECOMPUTE)
        return joint


def _traced_storages(inputs: list[tuple[object, object]], real_storages: Container[object]) -> set[object]:
    """The storages, in the trace, of the inputs that really have one of these."""
    return {storage_of(fake) for fake, real in inputs if storage_of(real) in real_storages}


def _written(target: object, args: Args, kwargs: Kwargs, result: object) -> list[Tensor]:
    """The tensors that a traced operation wrote to, going by its name, by versions, and by what a norm does."""
    written = written_by(target, args, kwargs)
    written += [tensor for tensor in among(Tensor, [result], None) if dynamo.was_written(tensor)]
    return written + updated_statistics(target, args, kwargs)
