"""Finds the tensors in whatever a call returns, and ties them to the call's backward pass."""

import collections
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._gather.reducer import PENDING_UNITS
from functional_fsdp._handle import aliases, full_precision, precision, recompute
from functional_fsdp._handle.handle import Handle, plain
from functional_fsdp._params.params import Params

from . import early_reduction
from .binding import Binding
from .nodes import Exit

DEEPEST = 8
OPAQUE = (nn.Module, Params, type, types.ModuleType, types.FunctionType, types.MethodType)
ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Reaches into containers and into any object's attributes. What is mutable is changed in place."""
    return _visit(tree, change, {}, DEEPEST)


def _visit(value: Any, change: Callable[[Tensor], Tensor], seen: dict[int, tuple[Any, Any]], depth: int) -> Any:
    if type(value) in ATOMS:
        return value
    if id(value) in seen:
        return seen[id(value)][1]
    if isinstance(value, Tensor):
        return seen.setdefault(id(value), (value, change(value)))[1]
    if not depth or isinstance(value, OPAQUE):
        return value
    seen[id(value)] = value, value
    if isinstance(value, tuple):
        items = [_visit(item, change, seen, depth - 1) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            seen[id(value)] = value, type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return seen[id(value)][1]
    for entries, put in places_in(value):
        for key, old in entries:
            if (new := _visit(old, change, seen, depth - 1)) is not old:
                put(value, key, new)
    return value


def places_in(value: Any) -> list[tuple[list[tuple[Any, Any]], Callable[[Any, Any, Any], None]]]:
    names = _slots_of(type(value))  # type: ignore[arg-type]
    attributes = [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name, None)) for name in names)]
    places: list[Any] = [(attributes, object.__setattr__)]
    if isinstance(value, dict | list | collections.deque):
        places.append((list(value.items() if isinstance(value, dict) else enumerate(value)), type(value).__setitem__))
    return places


@functools.lru_cache(256)
def _slots_of(cls: type) -> list[str]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


class Outputs:
    def __init__(self, value: Any) -> None:
        """Runs while the call is bound. A weight that is returned becomes an ordinary tensor."""
        self.floats: list[Tensor] = []
        self.value = map_tensors(self._collect, value)

    def differentiable(self) -> int:
        """A bit for each floating output that requires a gradient on this rank."""
        return sum(tensor.requires_grad << place for place, tensor in enumerate(self.floats))

    def tie(self, binding: Binding, token: Tensor | None, anywhere: int) -> Any:
        """Makes sure that a backward pass from an output finds the call, on every rank if on any."""
        call = binding.call
        first_node = binding.nodes.start
        mine = [tensor for tensor in self.floats if tensor.requires_grad]
        nodes = _nodes_of(mine, first_node)
        uses_weights = token is None or not call.weights.counts.keys().isdisjoint(call.spec.live_units)
        if not nodes or not uses_weights:
            loose = mine or [t for place, t in enumerate(self.floats) if anywhere >> place & 1] or self.floats
            anchor = torch.empty((), requires_grad=True) if token is None else token
            tied = {id(t): Exit.apply(anchor, t) for t in loose if not _torch.is_transformed(t)}
            self.value = map_tensors(lambda tensor: tied.get(id(tensor), tensor), self.value)
            nodes = _nodes_of(list(tied.values()), first_node)
        for node in nodes:
            node.register_prehook(functools.partial(recompute.resume, binding))
        if sum(count > 1 for count in call.weights.counts.values()) > PENDING_UNITS:
            early_reduction.send_early(early_reduction.nodes_under(nodes, newer_than=first_node))
        return self.value

    def _collect(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor:
            tensor = precision.without_uncast_class(plain(aliases.stand_in(tensor)))
            if isinstance(tensor, DTensor) and isinstance(_torch.local_of(tensor), Handle):
                tensor = tensor.clone()
            full_precision.release(tensor)
        if tensor.is_floating_point() or tensor.is_complex():
            self.floats.append(tensor)
        return tensor


def _nodes_of(tensors: list[Tensor], first_node: int) -> set[Any]:
    """A view that is later edited in place loses its own node, but not its base's."""
    bases = [base for tensor in tensors if (base := _torch.view_base(tensor)) is not None]
    nodes = (tensor.grad_fn for tensor in (*tensors, *bases))
    return {node for node in nodes if node is not None and first_node <= _torch.node_number(node) < 2**62}
