"""Reads the autograd graph, to keep the gradients of weights with several uses within the memory window."""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from functional_fsdp import _torch
from functional_fsdp._comm.messages import Weight
from functional_fsdp._gather.backward import join_backward
from functional_fsdp._gather.call_state import CallState
from functional_fsdp._gather.reducer import PENDING_UNITS
from functional_fsdp._handle.handle import plain

from .nodes import Use, send

# Nodes of a view or a cast. They save nothing, so each contribution can pass through them on its own.
VIEWS = frozenset(f"{name}Backward0" for name in "T Transpose Permute View Alias Squeeze Unsqueeze ToCopy".split())
VIEWS |= {"RewrapBackward"}  # From a split weight's gradient to its slice's.
Grads = tuple[Tensor | None, ...]


class Contribution(NamedTuple):
    place: int  # Among the results of the node that makes it.
    views: list[Any]
    call: CallState
    weight: Weight


def nodes_under(roots: Iterable[Any], newer_than: int = -1) -> set[Any]:
    seen = {root for root in roots if root is not None}
    stack = list(seen)
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None and node not in seen and (newer_than < 0 or _torch.node_number(node) > newer_than):
                seen.add(node)
                stack.append(node)
    return seen


def send_early(nodes: Iterable[Any]) -> list[RemovableHandle]:
    """Takes each contribution to a weight's gradient as it is made, where a weight has several.

    Autograd would hold the first until the last one comes. For two passes over a model, or a derivative of a
    derivative, that is the whole model's gradient.
    """
    made = [(node, one) for node in nodes if node.name() not in VIEWS for one in _contributions(node)]
    counts = collections.Counter((one.call, one.weight) for _, one in made)
    units = {(call, weight.unit) for (call, weight), count in counts.items() if count > 1}
    taken = collections.defaultdict(list)
    for node, one in made if len(units) > PENDING_UNITS else ():
        binding = one.call.binding
        if (one.call, one.weight.unit) in units and not (binding and binding.has_hooks(one.weight.index)):
            taken[node].append(one)
    return [node.register_hook(functools.partial(_take, contributions)) for node, contributions in taken.items()]


def _contributions(node: Any) -> Iterator[Contribution]:
    for place, (target, output) in enumerate(node.next_functions):
        views = []
        while target is not None and target.name() in VIEWS:
            views.append(target)
            target, output = target.next_functions[0]
        if isinstance(target, _torch.FunctionNode) and _torch.function_of(target) is Use:
            use: Any = target
            yield Contribution(place, views, use.call, use.call.spec.live_units[use.unit][output])


def _take(contributions: list[Contribution], results: Grads, _: Grads) -> Grads:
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
