"""Autograd's engine, its nodes and its hooks."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.checkpoint import _StopRecomputationError

from .compiler.frames import never_compiled
from .dispatch import under_transforms
from .tensors import no_overrides
from .typedefs import _C, Func


def rearm_hooks(parameter: Tensor) -> None:
    """After `become`, which leaves them on the Python object and takes them from autograd."""
    if parameter._backward_hooks:
        parameter._backward_hooks = parameter._backward_hooks
    if parameter._post_accumulate_grad_hooks:
        parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


def gradient_hooks(parameter: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return list((parameter._backward_hooks or {}).values())


def accumulation_hooks(parameter: Tensor) -> list[Callable[[Tensor], None]]:
    return list((parameter._post_accumulate_grad_hooks or {}).values())


_is_leaf = operator.attrgetter("is_leaf")
_hooks_of = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def any_has_hooks(parameters: Iterable[Tensor]) -> bool:
    with no_overrides():
        return any(map(any, map(_hooks_of, parameters)))


def are_bare_leaves(tensors: Sequence[Tensor]) -> bool:
    """Whether all are leaves, and none has a hook."""
    with no_overrides():
        return all(map(_is_leaf, tensors)) and not any_has_hooks(tensors)


def has_hooks(node: Node) -> bool:
    """A node shows its hooks only through the handle of another, since they share one dict."""
    for register in node.register_hook, node.register_prehook:
        handle = register(id)
        hooks = handle.hooks_dict_ref() or {}
        del hooks[handle.id]
        if hooks:
            return True
    return False


def only_leaves_follow() -> bool:
    """Whether the running node is the oldest of its pass, and no callback waits for its end. It walks the graph."""
    if len(_passes) != 1 or _passes[0].has_callback:
        return False
    running = _C._current_autograd_node()
    number = node_number(running)
    nodes = [root.grad_fn if isinstance(root, Tensor) else root.node for root in _passes[0].roots]
    seen = {None, running, *nodes}
    for node in nodes:
        if node is not None:
            if node._sequence_nr() <= number and node is not running:
                return False
            for below, _ in node.next_functions:
                if below not in seen:
                    seen.add(below)
                    nodes.append(below)
    return True


@dataclasses.dataclass(eq=False)
class _Pass:
    roots: Any
    has_callback: bool = False  # Other than the library's own.


class _Engine(_C._ImperativeEngine):
    """Every instance stands for the one engine, which does not tell what callbacks it has."""

    def queue_callback(self, callback: Callable[[], None]) -> None:
        for running in _passes:
            running.has_callback = True
        super().queue_callback(callback)


_passes: list[_Pass] = []  # Those that are running.
is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled  # A range costs microseconds, even when it is off.
backward_id: Callable[[], int] = _C._current_graph_task_id  # -1 outside a backward pass.
will_run: Callable[[object], bool] = _C._will_engine_execute_node
fills_every_leaf: Callable[[], bool] = torch.autograd._is_checkpoint_valid  # `.backward()` without `inputs`.
after_backward: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback
FunctionNode: type = _C._FunctionBase  # The `ctx` of a custom autograd function is its node.
LeafNode: type = _C._functions.AccumulateGrad
RecomputationDone = _StopRecomputationError  # Raised by `checkpoint` to stop early. Not a failure.


def bare_apply(function: type) -> Func:
    """`function.apply`, without the checks for `torch.func` that cost as much as the rest."""
    apply: Func = vars(FunctionNode)["apply"].__get__(None, function)
    return apply


def has_tangents() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active. Both need more of a function than `backward`."""
    return under_transforms() or torch.autograd.forward_ad._current_level >= 0


def run_first(node: Any) -> None:
    """Autograd runs the ready node with the highest number, so this one runs as soon as it is ready."""
    node._set_sequence_nr(2**62)


def run_after(node: Any, number: int) -> None:
    """As if it had been made before the node with this number."""
    node._set_sequence_nr(max(number - 1, 0))


next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr


def running_node_number() -> int:
    node = _C._current_autograd_node()
    return -1 if node is None else node_number(node)


def function_of(node: Any) -> type:
    cls: type = node._forward_cls
    return cls


def is_compiled(function: type) -> bool:
    """Whether an autograd function is the one that `torch.compile` makes for a graph."""
    return function.__module__.startswith("torch._functorch._aot_autograd.")


def node_number(node: Node) -> int:
    return node._sequence_nr()


def maybe_in_custom_forward() -> bool:
    """`Function.apply` turns off both kinds of differentiation around `forward`."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


SavedTensorHooks = tuple[Func, Func]  # Pack and unpack.


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The innermost pair, which is the only one that runs."""
    hooks: SavedTensorHooks | None = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks


def replace_saved_tensor_hooks(pack: Func, unpack: Func) -> None:
    _C._autograd._pop_saved_tensors_default_hooks()
    _C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def around_backward(context: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
    """Runs every later `.backward()` and `autograd.grad` in a context, which sees an exception before the user does.

    Autograd has no callback for a failure, and on a GPU the failure is on a thread that the user's code is not.
    """
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    def run_backward(roots: object, *args: object, **kwargs: object) -> object:
        _passes.append(running := _Pass(roots))
        try:
            with context():
                return run(roots, *args, **kwargs)
        finally:
            _passes.remove(running)

    autograd.Variable._execution_engine = _Engine()
    autograd._engine_run_backward = never_compiled(run_backward, nor_its_callees=False)
