"""The first Params, from rank 0's model or state dict."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from . import _internals
from ._engine import checksum
from ._errors import listed
from ._layout import Layout, Leaf, refuse_differences, wrong_shape
from ._params import Params
from ._piece import Piece, converted
from ._slots import Slots
from ._supply import differs
from ._world import World

Source = Mapping[str, Any] | None


def init(world: World, layout: Layout, slots: Slots, source: Source) -> Params:
    engine = world.engine
    with engine.together():
        tree = slots.read()
        own = dict(zip(slots.names, slots.weights, strict=True))
        own |= slots.buffers | {leaf: table[name] for _, table, name, leaf in tree.buffers if leaf is not None}
        if source is not None and not isinstance(source, Mapping):
            raise TypeError(f"init takes a state dict, not {type(source).__name__}")
        values = own if source is None else _by_first_name(layout, source, is_complete=world.rank == 0)
        unsaved = [(table, name) for _, table, name, leaf in tree.buffers if leaf is None]
        if world.rank == 0:
            _refuse_empty(values)
            for table, name in unsaved:
                slots.placed(table, name, world.device)
    shapes = [(leaf, own[leaf.name].dtype, tuple(own[leaf.name].shape)) for leaf in layout.leaves.values()]
    shapes_unsaved = [(name, table[name].dtype, table[name].shape) for table, name in unsaved]
    trainable = [name for name in slots.names if own[name].requires_grad]
    model = f"{type(slots.model).__name__} #{checksum((shapes, shapes_unsaved, trainable)):08x}"
    sharded = sum(isinstance(values.get(name), DTensor) << place for place, name in enumerate(layout.leaves))
    sharded = engine.meet(f"init of {model} (names, shapes, dtypes and flags)", {"sharded": sharded})["sharded"]
    world.inits += 1
    pieces = {}
    with _internals.plain_mode():
        for place, (name, leaf) in enumerate(layout.leaves.items()):
            if sharded >> place & 1:
                local = converted(values[name].detach(), leaf, world).local.to(own[name].dtype, copy=True)
            else:
                local = _rows_from_rank_0(values.get(name), own[name], leaf, world)
            pieces[name] = Piece(local, stamp=world.inits << 32)
        views = {id(view) for view, _, _ in slots.views}
        for table, name in unsaved:
            if id(mine := table[name]) not in views and mine.layout == torch.strided:
                shared = _from_rank_0(slots.placed(table, name, world.device) if world.rank == 0 else None, mine, world)
                if world.rank and (mine.is_meta or differs(shared, mine.to(world.device)).any()):
                    slots.place(table, name, shared)
    return Params(world, layout, pieces, trainable)


def _by_first_name(layout: Layout, source: Mapping[str, Any], is_complete: bool) -> dict[str, Tensor]:
    """A tied weight may be stored under any of its names, or under all."""
    values: dict[str, Tensor] = {}
    wrong = []
    for name, leaf in layout.leaves.items():
        given = {alias: source[alias] for alias in leaf.names if alias in source}
        for alias, value in given.items():
            if not isinstance(value, Tensor):
                raise TypeError(f"{alias} must be a tensor, not {type(value).__name__}")
            if value.shape != leaf.shape:
                wrong.append(wrong_shape(alias, value.shape, leaf.shape))
            elif not _alike(values.setdefault(name, value), value):
                raise ValueError(f"{name} and {alias} are tied in the model, but differ in the state dict")
    missing = [name for name, leaf in layout.leaves.items() if is_complete and source.keys().isdisjoint(leaf.names)]
    unexpected = [name for name in source if name not in layout.first_names and name not in layout.keys]
    refuse_differences("the state dict does not fit the model", missing, unexpected, wrong)
    return values


def _alike(first: Tensor, second: Tensor) -> bool:
    if first is second or isinstance(first, DTensor) or first.is_meta or first.is_set_to(second):
        return True
    return not differs(first, second.to(first)).any()


def _refuse_empty(values: Mapping[str, Tensor]) -> None:
    if empty := [name for name, value in values.items() if value.is_meta]:
        raise ValueError(
            f"{listed(empty, 3)} have no values: the model is on the meta device, or was donated. "
            "Pass init a state dict."
        )


def _rows_from_rank_0(value: Tensor | None, like: Tensor, leaf: Leaf, world: World) -> Tensor:
    whole = _from_rank_0(value, like, world)
    return leaf.part(whole, world.rank, world.ranks).clone(memory_format=torch.contiguous_format)


def _from_rank_0(value: Tensor | None, like: Tensor, world: World) -> Tensor:
    if world.rank == 0 and value is not None:
        whole = value.detach().to(world.device, like.dtype).resolve_conj().contiguous()
    else:
        whole = torch.empty(like.shape, dtype=like.dtype, device=world.device)
    world.transport.broadcast(whole)
    return whole
