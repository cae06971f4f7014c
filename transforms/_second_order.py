"""Makes a second derivative raise where a custom function's `backward` left the graph.

Autograd would take such a gradient for a constant, and return a wrong number.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from functional_fsdp import _torch
from functional_fsdp._tracing import grad_tape

Grads = tuple[Tensor | None, ...]


@contextlib.contextmanager
def watch_for_lost_graphs(nodes: Sequence[Node]) -> Iterator[None]:
    """Checks what these nodes of custom functions return, during a backward pass with `create_graph`."""
    with contextlib.ExitStack() as hooks:
        for node in nodes:
            hooks.enter_context(node.register_hook(functools.partial(_guard_lost_graphs, _torch.function_of(node))))
        yield


def _guard_lost_graphs(function: Any, results: Grads, given: Grads) -> Grads:
    """A node's hook. It gives each gradient that should have a graph, and has none, a node that raises."""
    code = getattr(function.backward, "__code__", None)
    is_declared = code is not None and code.co_qualname.startswith("once_differentiable.")
    links = [grad for grad in given if grad is not None and grad.requires_grad]
    if not (links or is_declared):
        return results

    def guarded(grad: Tensor | None) -> Tensor | None:
        if grad is None or (not is_declared and (grad.grad_fn or any(grad is incoming for incoming in given))):
            return grad
        anchors = [tape.anchor for tape in grad_tape.recording()]
        lost: Tensor = _NotDifferentiable.apply(function, grad.detach(), *links, *anchors)
        return lost

    return tuple(map(guarded, results))


class _NotDifferentiable(torch.autograd.Function):
    """The identity, with a backward that raises. `links` tie it into the graph that the gradient should depend on."""

    @staticmethod
    def forward(ctx: Any, function: type, grad: Tensor, *links: Tensor) -> Tensor:
        ctx.function = function
        ctx.set_materialize_grads(False)
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        if grads[0] is not None:
            raise RuntimeError(_message(ctx.function))
        return (None,) * len(ctx.needs_input_grad)


def _message(function: type) -> str:
    if is_from_dtensor(function):
        return (
            "the gradient of an operation on a sharded leaf, or of a tensor-parallel layer, is not itself "
            "differentiable, to this order and in this version of PyTorch. Read a leaf inside a call, with "
            "shard_fn.method, or use tree_dot."
        )
    return (
        f"the backward of the custom function {function.__name__} is not itself differentiable, which jvp and a "
        "derivative of a derivative need"
    )


def is_from_dtensor(function: type) -> bool:
    return function.__module__.startswith("torch.distributed.tensor.")
