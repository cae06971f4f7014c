"""Keeps a derivative of a derivative within the memory window.

Each earlier pass used a weight once more, so its gradient has a contribution from each. Autograd would hold the
first, for every weight of the model, until the last one comes. Here each is sent as soon as it is made.
"""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from functional_fsdp import _internals
from functional_fsdp._backward import join_backward
from functional_fsdp._handle import plain
from functional_fsdp._nodes import Use, send
from functional_fsdp._supply import PENDING_UNITS, Supply
from functional_fsdp._wire import Weight

# Nodes of a view or a cast. They save nothing, so each contribution can pass through them on its own.
VIEWS = frozenset(f"{name}Backward0" for name in "T Transpose Permute View Alias Squeeze Unsqueeze ToCopy".split())
Grads = tuple[Tensor | None, ...]


class Contribution(NamedTuple):
    place: int  # Among the results of the node that makes it.
    views: list[Any]
    supply: Supply
    weight: Weight


@contextlib.contextmanager
def sending_early(nodes: Iterable[Any]) -> Iterator[None]:
    made = [(node, one) for node in nodes if node.name() not in VIEWS for one in _contributions(node)]
    counts = collections.Counter((one.supply, one.weight) for _, one in made)
    units = {(supply, weight.unit) for (supply, weight), count in counts.items() if count > 1}
    taken = collections.defaultdict(list)
    for node, one in made if len(units) > PENDING_UNITS else ():
        binding = one.supply.binding()
        if (one.supply, one.weight.unit) in units and not (binding and binding.has_hooks(one.weight.index)):
            taken[node].append(one)
    with contextlib.ExitStack() as hooks:
        for node, contributions in taken.items():
            hooks.enter_context(node.register_hook(functools.partial(_take, contributions)))
        del nodes, made, taken  # The pass frees the graph as it goes.
        yield


def _contributions(node: Any) -> Iterator[Contribution]:
    for place, (target, output) in enumerate(node.next_functions):
        views = []
        while target is not None and target.name() in VIEWS:
            views.append(target)
            target, output = target.next_functions[0]
        if isinstance(target, _internals.FunctionNode) and _internals.function_of(target) is Use:
            use: Any = target
            yield Contribution(place, views, use.supply, use.supply.blueprint.live_units[use.unit][output])


def _take(contributions: list[Contribution], results: Grads, _: Grads) -> Grads:
    left = list(results)
    for place, views, supply, weight in contributions:
        enter, grad = supply.enter(), left[place]
        if grad is None or supply.running or enter is None or not _internals.will_run(enter):
            continue
        if weight.index not in supply.frozen and (backward := join_backward(supply)):
            for view in views:
                grad = view(grad)
            left[place] = None
            send(backward, supply, weight.unit, {weight.index: plain(grad)}, is_complete=False)
    return tuple(left)
