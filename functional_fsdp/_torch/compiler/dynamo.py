"""The private PyTorch calls that compiled blocks need. `_torch` does not import them, since they load the compiler.

The tests of compiled blocks depend on each of them.
"""

import contextlib
import itertools
import operator
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor, fx, nn
from torch._dynamo import eval_frame, exc
from torch._dynamo.comptime import comptime
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, ListVariable, TensorVariable, TupleVariable
from torch._dynamo.variables import VariableTracker as VariableTracker
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.torch_function import TorchFunctionModeStackVariable
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes

from functional_fsdp import _torch

from ..typedefs import Args, Func, Kwargs

_C: Any = torch._C
_IS_OFF = os.environ.get("TORCHDYNAMO_DISABLE") == "1"
_numbers = itertools.count()

# ---- Running

make_subclass: Callable[[type, Tensor, bool], Tensor] = Tensor._make_subclass
NO_TORCH_DISPATCH = _C._disabled_torch_dispatch_impl
version: Callable[[Tensor], int] = operator.attrgetter("_version")  # Not for inference tensors.
push_hooks = _C._autograd._push_saved_tensors_default_hooks  # The inside of `saved_tensors_hooks`.
pop_hooks = _C._autograd._pop_saved_tensors_default_hooks
without_compiling: Callable[[Func], Func] = torch._dynamo.run


def call_module(module: nn.Module, args: Args, kwargs: Kwargs) -> object:
    """Runs a module's hooks and its `forward`. Its class's own `__call__`, if it has one, is running already."""
    return module._call_impl(*args, **kwargs)


def count_hooks(module: nn.Module) -> int:
    forward = len(module._forward_hooks) + len(module._forward_pre_hooks)
    return forward + len(module._backward_hooks) + len(module._backward_pre_hooks)


def needs_eager() -> bool:
    """Whether compiled code would hide its operations from a transform or a mode, or the compiler is turned off."""
    return bool(
        _torch.under_transforms()
        or forward_ad._current_level >= 0
        or (_C._len_torch_dispatch_stack() and not all(mode.ignore_compile_internals() for mode in dispatch_modes()))
        or eval_frame._stance.stance == "force_eager"
        or _C._get_tracing_state()
        or torch._dynamo.config.disable
        or _IS_OFF
    )


def function_modes() -> list[TorchFunctionMode]:
    return [_C._get_function_stack_at(place) for place in range(_C._len_torch_function_stack())]


def set_function_modes(modes: list[TorchFunctionMode]) -> None:
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def is_in_custom_backward() -> bool:
    return isinstance(_C._current_autograd_node(), _torch.FunctionNode)


# ---- Compiling


def fresh_name() -> str:
    """A new name for a function to compile. The compiler learns which sizes vary by that name."""
    return f"block_{next(_numbers)}"


def fresh_function(function: Func, name: str) -> Func:
    """A copy of a function with a new code object, which is what the compiler's cache and its limits belong to."""
    return types.FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)


def has_compiled(function: Func) -> bool:
    return bool(eval_frame._debug_get_cache_entry_list(function.__code__))


def recompile_limit() -> int:
    return int(torch._dynamo.config.recompile_limit)


@contextlib.contextmanager
def configured(joint_pass: Callable[[fx.GraphModule, object], fx.GraphModule]) -> Iterator[None]:
    """The compiler's settings for a block, with a pass over the joint graph of forward and backward.

    By default a hook on one block would not stop it from sharing the code of another, and would never run. Donated
    buffers would make a second backward pass, as of `vjp`, raise. Side effects under a checkpoint are let through,
    since the trace is inspected for those that last. On CUDA, dropout under a checkpoint would otherwise draw from
    generators of its own, which no seed reaches, no saved state restores and `jit` does not capture.
    """
    functorch: Any = torch._functorch.config
    users_pass = functorch.joint_custom_pass

    def both(joint: fx.GraphModule, inputs: object) -> fx.GraphModule:
        return joint_pass(users_pass(joint, inputs) if users_pass else joint, inputs)

    with (
        torch._dynamo.config.patch(skip_nnmodule_hook_guards=False, skip_fwd_side_effects_in_bwd_under_checkpoint=True),
        functorch.patch(donated_buffer=False, joint_custom_pass=both, graphsafe_rng_functionalization=False),
    ):
        yield


def is_failure_to_trace(error: Exception) -> bool:
    """Whether the error comes from tracing, and not from the backend or the compiled code."""
    return isinstance(error, exc.TorchDynamoException) and not isinstance(error, exc.ShortenTraceback)


def summary(error: Exception) -> str:
    """The first line of a compiler's error, and the place in the model that it is about."""
    where = [f" ({frame.filename}, line {frame.lineno})" for frame in getattr(error, "real_stack", None) or ()]
    return str(error).strip().partition("\n")[0] + "".join(where[-1:])


# ---- Reading a trace

while_tracing = comptime  # Calls a function when the trace gets there, and leaves nothing in the compiled code.


class TracedFrame:
    """The local variables of the function that is being traced, for a callback of `while_tracing`."""

    def __init__(self, context: Any) -> None:
        self._translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()

    def read(self, name: str) -> Any:
        """A local variable, with a node for each tensor, and None for what is no constant, list or tuple."""

        def python(variable: VariableTracker) -> object:
            variable = variable.realize()
            if isinstance(variable, TensorVariable):
                return variable.as_proxy().node
            if isinstance(variable, ListVariable | TupleVariable):
                return [python(item) for item in variable.items]
            return variable.as_python_constant() if variable.is_python_constant() else None

        return python(self._translator.symbolic_locals[name])

    def assign(self, name: str, constant: object) -> None:
        self._translator.symbolic_locals[name] = ConstantVariable.create(constant)

    def variable(self, name: str) -> VariableTracker:
        """A local variable as the compiler holds it, for `assign_list` in a later frame."""
        variable: VariableTracker = self._translator.symbolic_locals[name]
        return variable

    def assign_list(self, name: str, variables: list[VariableTracker | None]) -> None:
        items = [ConstantVariable.create(None) if variable is None else variable for variable in variables]
        self._translator.symbolic_locals[name] = ListVariable(items)


class FinishedTrace:
    """All that a trace has recorded. Its tensors are fake ones, which share storage where the real ones would."""

    def __init__(self, context: object, result: str) -> None:
        """`result` names the local variable that the traced function is about to return."""
        translator = TracedFrame(context)._translator
        self._output = translator.output
        self._result = translator.symbolic_locals[result]

    def code(self) -> list[types.CodeType]:
        return list(self._output.tracing_context.traced_code)

    def changed_objects(self) -> Iterator[str]:
        """Names the Python objects that the code changes. An attribute that is set and restored does not count."""
        effects = self._output.side_effects
        for variable in effects._get_modified_vars():
            is_old = isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting)
            if not is_old or isinstance(variable, TorchFunctionModeStackVariable):
                continue
            stored = effects.store_attr_mutations.get(variable)
            if not (stored and all(_is_as_before(variable, name, new) for name, new in stored.items())):
                yield str(getattr(variable.source, "name", variable))

    def inputs(self) -> list[tuple[object, object]]:
        """The fake value of each input, with the real one that it stands for."""
        nodes = self._output.graph.find_nodes(op="placeholder")
        return [(fake_value(node), real_value(node)) for node in nodes]

    def results(self) -> list[fx.Node]:
        nodes = []

        def visit(variable: VariableTracker) -> None:
            variable = variable.realize()
            if isinstance(variable, TensorVariable):
                nodes.append(variable.as_proxy().node)

        VariableTracker.visit(visit, self._result)
        return nodes

    def operations(self) -> Iterator[tuple[object, Args, Kwargs, object]]:
        """The target, the arguments and the result of each node, those under checkpoints and the like included."""
        roots = [module for module in self._output.nn_modules.values() if isinstance(module, fx.GraphModule)]
        graphs = [inner.graph for root in roots for inner in root.modules() if isinstance(inner, fx.GraphModule)]
        for node in (node for graph in (self._output.graph, *graphs) for node in graph.nodes):
            target = getattr(Tensor, node.target, None) if node.op == "call_method" else node.target
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), fake_value)
            yield target, args, kwargs, fake_value(node)


def real_value(node: fx.Node) -> object:
    """The real value that an input of the graph stands for."""
    return getattr(node.meta.get("grapharg"), "example", None)


def example_shape(fake: Tensor) -> list[int]:
    """The shape in this run, read without adding a guard. A size that depends on data counts as large."""
    hints = (size if isinstance(size, int) else size.node.hint for size in fake.shape)
    return [1024 if hint is None else hint for hint in hints]


def was_written(fake: Tensor) -> bool:
    return _torch.version(fake) > 0


def joint_inputs(joint: fx.GraphModule) -> Iterator[tuple[fx.Node, object]]:
    """The inputs of a graph of forward and backward, each with the real value that it stands for."""
    given = InstructionTranslator.current_tx().output.graphargs
    for node in joint.graph.find_nodes(op="placeholder"):
        if type(origin := node.meta.get("desc")).__name__ == "PlainAOTInput":
            yield node, given[origin.idx].example


def set_policy(node: fx.Node, policy: object) -> None:
    """Tags a node as a checkpoint would. A tag is undone where a later checkpoint begins, so this one is the last."""
    node.meta["recompute"] = policy
    node.meta["ac_graph_id"] = 2**62


def _is_as_before(variable: Any, name: str, new: VariableTracker) -> bool:
    """Whether the trace set an object's attribute to the constant that it had already."""
    is_plain = type(variable).__name__ in ("UserDefinedObjectVariable", "UnspecializedNNModuleVariable")
    before = getattr(variable.value, name, ...) if is_plain else ...
    return before is not ... and new.is_python_constant() and new.as_python_constant() is before


def fake_value(node: fx.Node) -> Any:
    """What a node computes, in fake tensors."""
    return node.meta.get("example_value")
