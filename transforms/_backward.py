"""Runs one backward pass for a transform, on all ranks, and leaves `.grad` on nothing.

`torch.func.grad` refuses activation checkpointing, and reentrant checkpointing refuses `torch.autograd.grad`. So
a graph with a custom function in it, which may be such a checkpoint, gets a full `.backward()`.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._call import early_reduction
from functional_fsdp._gather.backward import managed_backward
from functional_fsdp._handle.handle import plain
from functional_fsdp._sharded import Sharded
from functional_fsdp._tracing.grad_tape import Tape

from ._keep_grads import KeepGrads
from ._second_order import is_dtensors, watch_for_lost_graphs
from ._variables import Variables


def pull(
    pairs: Sequence[tuple[Tensor, Tensor]],
    variables: Variables,
    tape: Tape,
    create_graph: bool,
    retain_graph: bool = False,
) -> list[Tensor | None]:
    """The gradient of each leaf, from outputs paired with their cotangents. `tape` saw the outputs being made."""
    leaves = variables.leaves
    with torch.enable_grad():
        pairs = [(out.view_as(out), given) for out, given in pairs if out.requires_grad]
    # Through its token, each call gets its gradients on this rank too, even if this rank's loss ignores it.
    tokens = [token for _, token in tape.calls if token is not None]
    roots = [root for root, _ in pairs] + tokens
    seeds = [seed if create_graph else seed.detach() for _, seed in pairs] + [token.detach() for token in tokens]
    inputs = [*leaves, tape.anchor]
    nodes = early_reduction.nodes_under(root.grad_fn for root in roots)
    ours = set(map(id, inputs))
    others = [node.variable for node in nodes if hasattr(node, "variable") and id(node.variable) not in ours]
    # Weights that the function closes over, and that require gradients, are a derivative further out.
    create_graph |= torch.is_grad_enabled() and any(isinstance(other, Sharded) for other in others)
    is_attached = create_graph or not all(leaf.is_leaf for leaf in leaves)
    custom = [node for node in nodes if _is_custom(node)]
    may_checkpoint = not all(is_dtensors(it) or _torch.is_compiled(it) for it in map(_torch.function_of, custom))
    is_full = may_checkpoint and not (is_attached or tape.meets_other_graphs)
    is_higher = any(call is not None and call.call.passes for call, _ in tape.calls)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # Calls unwind strictly newest first.
        guard = stack.enter_context(KeepGrads(ours, others))
        stack.enter_context(watch_for_lost_graphs(custom if create_graph else []))
        for hook in early_reduction.send_early(nodes) if is_higher else ():
            stack.enter_context(hook)
        stack.callback(_clear, [] if is_attached else leaves)
        found: Sequence[Tensor | None] = [None] * len(inputs)
        del nodes, others, custom
        with contextlib.ExitStack() as scopes:
            passes = [scopes.enter_context(managed_backward(coordinator)) for coordinator in tape.coordinators]

            def started(_: object) -> None:
                for backward in passes:
                    backward.task = _torch.backward_id()

            for root, _ in pairs:
                root.grad_fn.register_prehook(started)  # type: ignore[union-attr]
            if roots and is_attached:
                for backward in passes:
                    backward.can_deliver = False
                found = torch.autograd.grad(roots, inputs, seeds, True, create_graph, allow_unused=True)
            elif roots and is_full:
                edges = list(map(torch.autograd.graph.get_gradient_edge, roots))  # Tensors would end the mode.
                with guard.watching():
                    torch.autograd.backward(edges, seeds, retain_graph=retain_graph)
            elif roots:
                torch.autograd.backward(roots, seeds, retain_graph=retain_graph, inputs=inputs)
            # A rank may have no use for the Params, so only all ranks together can tell that they were forgotten.
            grads = found if is_attached else [leaf.grad for leaf in leaves]
            is_used = bool(tape.sink and tape.sink.take and tokens) or any(
                grads[place] is not None for place in variables.weights
            )
            is_bare = not is_used and not variables.own_weights().isdisjoint(guard.noted())
            for backward in passes:
                backward.news = {"bare": 1} if is_bare else {"used": int(is_used)}
            del grads
        found = found[:-1] if is_attached else [leaf.grad for leaf in leaves]
        news = {name for backward in passes for name, bit in backward.news.items() if bit}
        if "bare" in news and "used" not in news:
            raise RuntimeError(
                "the loss depends on the model's own weights and on none of its Params, so every gradient would be "
                "zero. Call shard_fn(params, x) where it calls model(x), and shard_fn.method(name)(params, x) for "
                "another method. An adopted model is differentiated with loss.backward()."
            )
        return [grad if grad is None else plain(grad) for grad in found]


def _clear(leaves: Sequence[Tensor]) -> None:
    for leaf in leaves:
        leaf.grad = None


def _is_custom(node: Any) -> bool:
    is_function = isinstance(node, _torch.FunctionNode)
    return is_function and not _torch.function_of(node).__module__.startswith("functional_fsdp.")
