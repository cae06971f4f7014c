"""Makes the backward nodes of an operation on sharded tensors use `Sharded`'s dispatch too.

Hooks on those nodes also give each gradient the sharding of its operand.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import among
from functional_fsdp._torch.typedefs import Args, Func, Kwargs

from .sharding import Sharding
from .tensor import Sharded, as_sharded, make_sharded
from .torch_dispatch import ShardedDispatchMode, sharded_dispatch

Edges = dict[tuple[Node | None, int], Sharding | None]  # Each operand's gradient edge, and its sharding if it has one.
Grads = tuple[Tensor | None, ...]


def recorded(func: Func, args: Args, kwargs: Kwargs) -> Any:
    """Runs a function that autograd records, and hooks the nodes that it makes."""
    with sharded_dispatch():
        operands = among(Tensor, args, kwargs)
        edges = _edges(operands)
        first = _torch.next_node_number()
        result = func(*args, **kwargs)
        outputs = among(Tensor, [list(result) if isinstance(result, tuple) else result], None)
        _hook_nodes([*outputs, *operands], edges, first)
    return result


def _edges(operands: Iterable[Tensor]) -> Edges:
    """Where the operands' gradients go. Bases count too, since a write to a view is recorded as one to its base."""
    bases = [base for tensor in operands if (base := _torch.view_base(tensor)) is not None]
    tensors = [tensor for tensor in (*operands, *bases) if tensor.requires_grad]
    pairs = ((get_gradient_edge(tensor), tensor) for tensor in tensors)
    return {
        (edge.node, edge.output_nr): as_sharded(t)._sharding if isinstance(t, DTensor) else None for edge, t in pairs
    }


def _hook_nodes(tensors: Sequence[Tensor], edges: Edges, first: int) -> None:
    """Hooks the nodes under these tensors that were made since sequence number `first`."""
    waiting = [tensor.grad_fn for tensor in tensors]  # A view's node is made when it is asked for.
    new_numbers = range(first, _torch.next_node_number())
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen or hasattr(node, "variable") or _torch.node_number(node) not in new_numbers:
            continue
        seen.add(node)
        onward = node.next_functions
        waiting += [edge[0] for edge in onward if edge not in edges]
        shardings = {index: edges[edge] for index, edge in enumerate(onward) if edge in edges}
        starts: list[int] = []  # The next sequence number, as of when the node began to run.
        node.register_prehook(functools.partial(_before_node, starts))
        node.register_hook(functools.partial(_after_node, starts, shardings))


def _before_node(starts: list[int], grads: Grads) -> None:
    for grad in among(DTensor, grads, None):
        as_sharded(grad)
    starts[:] = [_torch.next_node_number()]
    if _torch.DTENSOR_IGNORES_SUBCLASSES:
        _torch.push_for_this_node(ShardedDispatchMode())


def _after_node(starts: list[int], shardings: dict[int, Sharding | None], grads: Grads, _: Grads) -> Grads:
    with _torch.no_overrides():
        laid_out = tuple(
            grad if grad is None or index not in shardings else _with_sharding(grad, shardings[index])
            for index, grad in enumerate(grads)
        )
        if torch.is_grad_enabled():  # Under `create_graph`, the node has made nodes of its own.
            _hook_nodes([grad for grad in laid_out if grad is not None], {}, starts[0])
    return laid_out


def _with_sharding(grad: Tensor, sharding: Sharding | None) -> Tensor:
    """A gradient with this sharding, or a plain one for None."""
    if sharding is None:
        return _plain(grad)
    if isinstance(grad, DTensor) and as_sharded(grad)._sharding is sharding:
        return grad
    like = _torch.local_of(grad) if isinstance(grad, DTensor) else grad
    local = sharding.part(torch.empty((), device="meta").expand(sharding.shape))
    return make_sharded(torch.empty(local.shape, dtype=like.dtype, device=like.device), sharding).copy_(grad.to_dense())


def _plain(grad: Tensor) -> Tensor:
    if not isinstance(grad, Sharded):
        return grad
    return torch.empty(grad.shape, dtype=grad.dtype, device=grad.device).copy_(grad)
