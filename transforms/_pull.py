"""Runs one backward pass for a transform, on all ranks, and leaves `.grad` on nothing.

`torch.func.grad` refuses activation checkpointing, and reentrant checkpointing refuses `torch.autograd.grad`. So
a graph with a custom function in it, which may be such a checkpoint, gets a full `.backward()`.
"""

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from functional_fsdp import _graph, _internals
from functional_fsdp._arguments import among
from functional_fsdp._backward import managed_backward
from functional_fsdp._engine import Engine
from functional_fsdp._sharded import Sharded


def pull(
    outputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    leaves: Sequence[Tensor],
    engines: Sequence[Engine],
    calls: Sequence[tuple[Any, Tensor | None]],
    create_graph: bool,
    retain_graph: bool = False,
) -> list[Tensor | None]:
    with torch.enable_grad():
        pairs = [(out.view_as(out), given) for out, given in zip(outputs, cotangents, strict=True) if out.requires_grad]
    # Through its token, each call gets its gradients on this rank too, even if this rank's loss ignores it.
    pairs += [(token, token) for _, token in calls if token is not None]
    roots, seeds = [root for root, _ in pairs], [seed if create_graph else seed.detach() for _, seed in pairs]
    nodes = _graph.nodes_under(root.grad_fn for root in roots)
    ours = set(map(id, leaves))
    others = [node.variable for node in nodes if hasattr(node, "variable") and id(node.variable) not in ours]
    # Weights that the function closes over, and that require gradients, are a derivative further out.
    create_graph |= torch.is_grad_enabled() and any(isinstance(other, Sharded) for other in others)
    for binding, _ in calls:
        if binding.supply.passes:  # The graph holds an earlier derivative, which used the weights too.
            _graph.send_early(nodes, binding.supply)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # Calls unwind strictly newest first.
        is_full = not create_graph and any(map(_is_foreign, nodes))
        guard = stack.enter_context(_KeepGrads(ours, others))
        passes = [stack.enter_context(managed_backward(engine)) for engine in engines]

        def started(_: object) -> None:
            for backward in passes:
                backward.task = _internals.backward_id()

        for root in roots[: len(roots) - sum(token is not None for _, token in calls)]:
            root.grad_fn.register_prehook(started)  # type: ignore[union-attr]
        del nodes, others
        if not roots or not leaves:
            pass
        elif create_graph:
            for backward in passes:
                backward.can_deliver = False
            return list(torch.autograd.grad(roots, leaves, seeds, create_graph=True, allow_unused=True))
        elif is_full:
            edges = list(map(torch.autograd.graph.get_gradient_edge, roots))  # Tensors would end the mode.
            with guard.watching():
                torch.autograd.backward(edges, seeds, retain_graph=retain_graph)
        else:
            torch.autograd.backward(roots, seeds, retain_graph=retain_graph, inputs=leaves)
    grads = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return grads


def _is_foreign(node: Any) -> bool:
    if not isinstance(node, _internals.FunctionNode):
        return False
    return not _internals.function_of(node).__module__.startswith(("functional_fsdp.", "torch.distributed.tensor."))


class _KeepGrads:
    """Sets aside the `.grad` of every other leaf, and puts it back afterwards."""

    def __init__(self, ours: set[int], others: Iterable[Tensor]) -> None:
        self._ours = ours
        self._saved: dict[int, tuple[weakref.ref[Tensor], Tensor | None]] = {}
        for tensor in others:
            self.note(tensor)

    def note(self, tensor: Tensor) -> None:
        with _internals.no_overrides():
            is_known = id(tensor) in self._ours or (
                id(tensor) in self._saved and self._saved[id(tensor)][0]() is tensor
            )
            if not is_known and tensor.requires_grad and tensor.is_leaf:
                self._saved[id(tensor)] = weakref.ref(tensor), tensor.grad
                tensor.grad = None

    def watching(self) -> TorchFunctionMode:
        """A leaf that is used only inside a reentrant checkpoint is not in the graph until it is recomputed."""
        return _Watching(self)

    def __enter__(self) -> "_KeepGrads":
        return self

    def __exit__(self, *error: object) -> None:
        with _internals.no_overrides():
            for reference, grad in self._saved.values():
                if (tensor := reference()) is not None:
                    tensor.grad = grad


class _Watching(TorchFunctionMode):
    def __init__(self, guard: _KeepGrads) -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled():
            for tensor in among(Tensor, args, kwargs):
                self._guard.note(tensor)
        return func(*args, **(kwargs or {}))
