"""Reads the autograd graph, for the few things that cannot be known while it is being built."""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import _internals
from ._backward import join_backward
from ._handle import plain
from ._supply import PENDING_UNITS, Supply

Node = Any


def nodes_under(roots: Iterable[Node], newer_than: int = -1) -> set[Node]:
    seen = {root for root in roots if root is not None}
    stack = list(seen)
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None and node not in seen and (newer_than < 0 or _internals.node_number(node) > newer_than):
                seen.add(node)
                stack.append(node)
    return seen


def send_early(nodes: Iterable[Node], supply: Supply) -> None:
    """Takes each contribution to a weight's gradient as it is made, where a weight has several.

    Autograd would hold the whole gradient until the last one. For two passes over a model, that is the whole model.
    """
    edges = collections.defaultdict(list)
    for node in nodes:
        for place, use, output in _edges_into(node, supply):
            edges[supply.blueprint.live_units[use.unit][output]].append((node, place))
    binding = supply.binding()
    repeated = {w.unit for w, found in edges.items() if len(found) > 1}
    if len(repeated) <= PENDING_UNITS or binding is None:
        return
    taken = collections.defaultdict(list)
    for weight, found in edges.items():
        if weight.unit in repeated and not binding.has_hooks(weight.index):
            for node, place in found:
                taken[node].append((place, weight))
    for node, places in taken.items():
        node.register_hook(functools.partial(_take, supply, places))


def _edges_into(node: Node, supply: Supply) -> Iterator[tuple[int, Node, int]]:
    for place, (target, output) in enumerate(node.next_functions):
        if isinstance(target, _internals.FunctionNode) and hasattr(target, "unit") and target.supply is supply:  # type: ignore[attr-defined]
            yield place, target, output


def _take(supply: Supply, places: list[Any], grads: tuple[Tensor | None, ...], _: object) -> Any:
    enter = supply.enter()
    if torch.is_grad_enabled() or enter is None or not _internals.will_run(enter) or not join_backward(supply):
        return None
    left = list(grads)
    for place, weight in places:
        grad, left[place] = left[place], None
        if grad is not None and weight.index not in supply.frozen:
            supply.receive(weight.unit, {weight.index: plain(grad)}, is_complete=False)
    return tuple(left)
