"""Reduces each contribution to a weight's gradient as soon as it is made, where autograd would hold it for long."""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from functional_fsdp import _torch
from functional_fsdp._comm.messages import Weight
from functional_fsdp._gather.backward import join_backward
from functional_fsdp._gather.call_state import CallState
from functional_fsdp._gather.reducer import PENDING_UNITS
from functional_fsdp._handle.handle import plain

from .nodes import Use, send

# Nodes of a view or a cast. They save nothing, so each contribution can pass through them on its own.
VIEW_NODES = frozenset(f"{name}Backward0" for name in "T Transpose Permute View Alias Squeeze Unsqueeze ToCopy".split())
VIEW_NODES |= {"RewrapBackward"}  # From a split weight's gradient to its slice's.
Grads = tuple[Tensor | None, ...]


class Contribution(NamedTuple):
    """One use's part of a weight's gradient."""

    place: int  # Among the results of the node that makes it.
    views: list[Any]  # The nodes on its way to the weight, which can be called as functions.
    call: CallState
    weight: Weight


def send_early(nodes: Iterable[Node]) -> list[RemovableHandle]:
    """Hooks those of the nodes that make one of several contributions to a weight's gradient, and returns the hooks.

    Autograd would hold the first until the last one comes. For two passes over a model, or a derivative of a
    derivative, that is the whole model's gradient.
    """
    made = [(node, part) for node in nodes if node.name() not in VIEW_NODES for part in _contributions(node)]
    counts = collections.Counter((part.call, part.weight) for _, part in made)
    units = {(call, weight.unit) for (call, weight), count in counts.items() if count > 1}
    if len(units) <= PENDING_UNITS:
        return []
    taken = collections.defaultdict(list)
    for node, contribution in made:
        _, _, call, weight = contribution
        binding = call.binding
        if (call, weight.unit) in units and not (binding and binding.has_hooks(weight.index)):  # A hook needs the sum.
            taken[node].append(contribution)
    return [node.register_hook(functools.partial(_take, contributions)) for node, contributions in taken.items()]


def _contributions(node: Node) -> Iterator[Contribution]:
    for place, (target, output) in enumerate(node.next_functions):
        views = []
        while target is not None and target.name() in VIEW_NODES:
            views.append(target)
            target, output = target.next_functions[0]
        if isinstance(target, _torch.FunctionNode) and _torch.function_of(target) is Use:
            use: Any = target
            yield Contribution(place, views, use.call, use.call.spec.live_units[use.unit][output])


def _take(contributions: list[Contribution], results: Grads, _: Grads) -> Grads:
    """A node's hook, which sends these contributions to the schedule and leaves None in their place."""
    left = list(results)
    for place, views, call, weight in contributions:
        enter = call.grads.entry
        grad = left[place]
        if grad is None or call.is_running or enter is None or not _torch.will_run(enter):
            continue
        if weight.index not in call.edits.frozen and (backward := join_backward(call)):
            for view in views:
                grad = view.apply(grad)[0] if hasattr(view, "apply") else view(grad)  # The first is a custom function.
            left[place] = None
            send(backward, call, weight.unit, {weight.index: plain(grad)}, is_complete=False)
    return tuple(left)
