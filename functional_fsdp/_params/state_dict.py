"""Whole weights, for the unsharded model and for other tools."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._comm.handshake import checksum
from functional_fsdp._comm.messages import MessageLayout, Weight
from functional_fsdp._comm.world import World, is_inside_a_call
from functional_fsdp._layout.leaves import Leaf
from functional_fsdp._schedule.pending import PendingCollective

from .params import Params, check_dtype, require_params, stored_as

BATCH_BYTES = 2**24  # Small weights travel together, up to this size.


def full_state_dict(params: Params, *, rank0_only: bool = False, dtype: torch.dtype | None = None) -> dict[str, Any]:
    """Returns plain CPU tensors that the unsharded model loads with `strict=True`. Collective.

    Tied names share one tensor, and buffers are rank 0's. A quantised weight stays in its library's form. If the
    model was pruned or parametrized after sharding, the keys are those that it has now.

    Args:
        params: `Params`, or their gradients.
        rank0_only: The other ranks get an empty dict.
        dtype: For the floating tensors. Defaults to their stored dtype.

    Examples:
        >>> import torch, functional_fsdp as ff
        >>> model = torch.nn.Linear(4, 3)
        >>> model.load_state_dict(ff.full_state_dict(ff.shard(model, device="cpu").init()))
        <All keys matched successfully>
    """
    require_params(params, "full_state_dict's argument")
    check_dtype("dtype", dtype)
    with params._world.coordinator.together():
        params = follow_model_changes(params)
    layout = params._layout
    wants_result = not rank0_only or params._world.rank == 0
    state: dict[str, Any] = {}
    for name, whole in whole_leaves(params, dtype, "full_state_dict"):
        if wants_result:
            is_padded = whole.untyped_storage().nbytes() != whole.nbytes
            state |= dict.fromkeys(layout.leaves[name].names, whole.to("cpu", copy=is_padded))
    params._world.watchdog.raise_if_lost()
    if not wants_result or len(params) < len(layout.leaves):  # Gradients, say, are only some of a state dict.
        return state
    state |= layout.extras(state)
    for name, weight in layout.quantised.items():
        state |= zip(weight.entry_names(name), weight.entries([state[n] for n in weight.names(name)]), strict=True)
    return {name: state[name] for name in layout.keys if name in state}


def follow_model_changes(params: Params) -> Params:
    """The Params under the names that the model has now. Raises if it has changed in a way that they cannot follow."""
    if params._layout.origin is None or is_inside_a_call():  # In a call the model has handles.
        return params
    present: Params = params._layout.origin.present(params)
    return present


def require_current(params: Params) -> None:
    """Raises if the model has changed since `shard`.

    A checkpoint keeps the Params' own names, and `load` matches by those.
    """
    if params._layout.origin is not None and not is_inside_a_call():
        params._layout.origin.require_current(params)


def whole_leaves(params: Params, dtype: torch.dtype | None, doing: str) -> Iterator[tuple[str, Tensor]]:
    """Each leaf in turn, whole and with memory of its own, on every rank. All ranks must run it to its end."""
    world = params._world
    leaves = params._layout.leaves
    with world.coordinator.together():
        local_shards = {name: params._local_shard(name) for name in params}
    shards = [local_shard.local.detach() for local_shard in local_shards.values()]
    metas = [
        torch.empty(leaves[name].shape, dtype=stored_as(shard, None if leaves[name].part_of else dtype), device="meta")
        for name, shard in zip(local_shards, shards, strict=True)
    ]
    revisions = [
        (name, meta.dtype, meta.shape, local_shard.revision)
        for (name, local_shard), meta in zip(local_shards.items(), metas, strict=True)
        if leaves[name].is_weight
    ]
    world.coordinator.meet(f"{doing} of Params #{checksum((list(local_shards), revisions)):08x}")
    buffers = {
        name: [list(local_shard.local.shape), str(stored_as(local_shard.local, dtype))]
        for name, local_shard in local_shards.items()
        if not leaves[name].is_weight
    }
    buffers = world.handshaker.collect(buffers if world.rank == 0 else None).get(0, buffers)  # A buffer may have grown.
    batch: list[Weight] = []

    def send() -> list[tuple[str, Tensor]]:
        with _torch.plain_mode():
            wholes = PendingCollective(MessageLayout(batch, world.topology).gather(shards)).wait()
            done = [
                (weight.leaf.name, _joined(wholes.pop(weight.index), leaves[weight.leaf.name], world))
                for weight in batch
            ]
        batch.clear()
        return done

    for index, (name, meta) in enumerate(zip(local_shards, metas, strict=True)):
        if leaves[name].is_weight:
            # By whole sizes, since ranks with slices of other sizes must send at the same points.
            if sum(metas[weight.index].nbytes for weight in batch) + meta.nbytes > BATCH_BYTES:
                yield from send()
            sliced = world.place.sliced(leaves[name])
            batch.append(Weight(index, 0, sliced, meta.new_empty(sliced.shape), meta.dtype))
            continue
        shape, dtype_name = buffers[name]
        whole = torch.empty(shape, dtype=getattr(torch, dtype_name.removeprefix("torch.")), device=world.device)
        world.transport.broadcast(whole.copy_(shards[index]) if world.rank == 0 else whole)
        yield name, whole
    yield from send()


def _joined(own_slice: Tensor, leaf: Leaf, world: World) -> Tensor:
    """The whole of a weight, from this rank's tensor-parallel slice of it. Collective."""
    if leaf.tp_dim is None:
        return own_slice
    whole = own_slice.new_empty(leaf.shape)
    for owner in range(world.place.slices):
        target = dataclasses.replace(world.place, slice=owner).slice_of(leaf, whole)
        part = own_slice if owner == world.place.slice else own_slice.new_empty(target.shape)
        world.slices.broadcast(part, owner)
        target.copy_(part)
    return whole
