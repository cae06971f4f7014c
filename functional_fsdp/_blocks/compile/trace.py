"""Compiles one variant of a module, unless its trace shows something that only handles get right."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

from functional_fsdp import _errors
from functional_fsdp._gather.options import RematChoice
from functional_fsdp._handle import operations
from functional_fsdp._handle.precision import UncastBuffer
from functional_fsdp._torch import arguments, dynamo
from functional_fsdp._torch.arguments import among, name_of, written_by

from ..remat import selective_contexts
from . import casting as mixed
from .options import CompileOptions, copied
from .plain_weights import Loan, storage_of

Variant = Callable[[nn.Module, list[Any], dict[str, Any]], Any]
MISS = object()

# A plain weight is no leaf, and lasts for one run.
_OF_LEAVES = frozenset("is_leaf grad grad_fn retain_grad register_hook register_post_accumulate_grad_hook".split())
_TRACEABLE = {__file__, *(module.__file__ for module in (mixed, dynamo, arguments, operations))}
_CASTS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)


class Refused(Exception):
    """Nothing has run, so the module can still run eagerly."""


def compile_and_run(
    module: nn.Module,
    loan: Loan,
    remat: RematChoice,
    is_mixed: bool,
    name: str,
    options: CompileOptions,
    keep: Callable[[Variant], None],
) -> Any:
    """`keep` gets the variant, which never compiles again: where its guards fail, it returns `MISS`."""
    try:
        if not loan.loose:  # Most modules need no cast, and are traced faster without the mode that makes them.
            return _attempt(module, loan, remat, _call, is_mixed, name, options, keep)
    except Refused:
        if not is_mixed:
            raise
    return _attempt(module, loan, remat, mixed.call, False, name, options, keep)


def _attempt(
    module: nn.Module,
    loan: Loan,
    remat: RematChoice,
    call: Callable[..., Any],
    needs_one_dtype: bool,
    name: str,
    options: CompileOptions,
    keep: Callable[[Variant], None],
) -> Any:
    inspection = Inspection(loan, needs_one_dtype)
    entry = dynamo.fresh_function(_entry, name)
    compiled = torch.compile(entry, **copied({**options, "fullgraph": True}))
    versions = loan.versions()
    try:
        with dynamo.configured(inspection.recompute_casts), inspection.active():
            result = compiled(call, remat, module, loan.args, loan.kwargs)
        if written := [name for name, version in loan.versions().items() if version != versions[name]]:
            inspection.has_passed = False  # The backend knows what a Triton kernel writes, and the trace does not.
            raise RuntimeError(
                f"a kernel in a compiled block wrote to {written[0]}, which a call cannot follow. "
                "Have the kernel write to a clone, and copy_() that into the weight, under with_state."
            )
        return result
    except Exception as error:
        if inspection.reason or dynamo.is_failure_to_trace(error):
            inspection.has_passed = False
            raise Refused(inspection.reason or dynamo.summary(error)) from error
        raise
    finally:
        if inspection.has_passed and dynamo.has_compiled(entry):
            keep(functools.partial(dynamo.without_compiling(entry), call, remat))


def _entry(call: Callable[..., Any], remat: RematChoice, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return MISS
    if remat == "selective":
        result = checkpoint(call, module, args, kwargs, use_reentrant=False, context_fn=selective_contexts)
    elif remat:
        result = checkpoint(call, module, args, kwargs, use_reentrant=False)
    else:
        result = call(module, args, kwargs)
    dynamo.while_tracing(_inspect)
    return result


def _call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return dynamo.call_module(module, args, kwargs)


_inspections: list["Inspection"] = []


def _inspect(context: Any) -> None:
    inspection = _inspections[-1]
    inspection.reason = next(inspection.objections(dynamo.Trace(context, "result")), "")
    inspection.has_passed = not inspection.reason
    if inspection.reason:
        raise Refused(inspection.reason)


class Inspection:
    """Looks at a finished trace, before the backend spends time on it."""

    def __init__(self, loan: Loan, needs_one_dtype: bool) -> None:
        self._loan = loan
        self._needs_one_dtype = needs_one_dtype
        self._rehearsal = mixed.Rehearsal(loan)
        self.reason = ""
        self.has_passed = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        _inspections.append(self)
        mixed.running.append(self._rehearsal)
        try:
            yield
        finally:
            _inspections.pop()
            mixed.running.pop()

    def objections(self, trace: dynamo.Trace) -> Iterator[str]:
        results = trace.results()
        for code in trace.code():
            if code.co_filename.startswith(_errors.OWN_FOLDERS):
                if code.co_filename not in _TRACEABLE:
                    yield f"it uses a weight that is not in its own slots, or calls this package ({code.co_qualname})"
            elif not code.co_filename.startswith(_errors.TORCH_FOLDER) and (
                names := _OF_LEAVES.intersection(code.co_names)
            ):
                yield f"{code.co_qualname} uses .{min(names)}"
        for changed in trace.changed_objects():
            yield f"it changes the Python object {changed}"
        inputs = trace.inputs()
        weights = {storage_of(fake) for fake, real in inputs if storage_of(real) in self._loan.lent}
        if any(hasattr(real, "_redirects") for _, real in inputs):
            yield "it uses a weight that is not in one of its own slots"
        if not weights.isdisjoint(storage_of(dynamo.fake_value(node)) for node in results):
            yield "it returns a weight"
        if any(isinstance(real, UncastBuffer) for _, real in inputs):
            yield "it uses a buffer of another dtype that is neither its own nor an argument"
        if any(self._rehearsal.role(node) == mixed.LOOSE for node in results):
            yield "it returns a buffer of another dtype, or what it has computed from such buffers alone"
        if self._rehearsal.lacks_a_twin:
            yield "it writes to a buffer what only eager code can compute in the buffer's precision"
        twinned = (dynamo.fake_value(node) for node in results if node in self._rehearsal.twins)
        if torch.is_grad_enabled() and any(not fake.requires_grad for fake in twinned):
            yield "it returns what may be a new value for a buffer of another dtype"
        written = set()
        has_checkpoint = False
        for target, args, kwargs, result in trace.operations():
            written |= set(map(storage_of, _written(target, args, kwargs, result)))
            has_checkpoint |= "checkpoint" in name_of(target)
            if "inference_mode" in name_of(target):  # The backends fail on it, and leave that mode on.
                yield "it enters inference mode"
            if self._needs_one_dtype and mixed.may_cast(target, args, kwargs):
                yield "its weights meet another dtype"
        if written & weights:
            yield "it writes to a weight"
        if written & {storage_of(fake) for fake, real in inputs if self._loan.followed.get(storage_of(real))}:
            yield "it writes to an argument of the call that compute_dtype has cast"
        if has_checkpoint and written & {storage_of(fake) for fake, _ in inputs}:
            yield "it writes to a buffer or an input, and has a checkpoint"

    def recompute_casts(self, joint: torch.fx.GraphModule, _: Any) -> torch.fx.GraphModule:
        """A cast of a weight, such as autocast's, would be saved whole. The backward pass makes it again instead."""
        is_cast = {node: False for node, real in dynamo.joint_inputs(joint) if storage_of(real) in self._loan.lent}
        for node in joint.graph.nodes:
            is_view = getattr(node.target, "is_view", False)
            if (is_view or node.target in _CASTS) and node.args[0] in is_cast:
                is_cast[node] = is_cast[node.args[0]] or not is_view
                if is_cast[node] and getattr(node.meta.get("val"), "ndim", 0) > 1:
                    dynamo.set_policy(node, CheckpointPolicy.MUST_RECOMPUTE)
        return joint


def _written(target: Any, args: Any, kwargs: Any, result: Any) -> list[Tensor]:
    """By the operation's name, by a version that has moved, or by what batch norm does without saying so."""
    found = written_by(target, args, kwargs)
    found += [tensor for tensor in among(Tensor, [result], None) if dynamo.was_written(tensor)]
    if name_of(target) in ("batch_norm", "instance_norm", "native_batch_norm"):
        found += _running_statistics(target, args, kwargs)
    return found


def _running_statistics(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Those that a norm updates."""
    first = 1 if func in (F.batch_norm, F.instance_norm) else 3
    is_training = args[5] if len(args) > 5 else kwargs.get("training", kwargs.get("use_input_stats", True))
    named = [kwargs.get("running_mean"), kwargs.get("running_var")]
    return among(Tensor, [*args[first : first + 2], *named], None) if is_training else []
