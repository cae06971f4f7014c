"""Reductions that wait for the last micro-batch: of whole gradients on request, and between replicas always."""

import functools

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._comm.messages import MessagePlan, Weight
from functional_fsdp._comm.world import World
from functional_fsdp._schedule.pending import PendingCollective
from functional_fsdp._torch.dtypes import wide
from functional_fsdp._tracing.grad_tape import Tape

from ._variables import Variables

BATCH_BYTES = 2**24  # Small gradients travel together, up to this size.


class Hoard:
    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}  # By the leaf's place among the variables.

    def take_gradients(self, tape: Tape, variables: Variables) -> None:
        tape.takers = {id(variables.leaves[at]): functools.partial(self._take, at) for at in variables.weights}

    def reduce(self, variables: Variables) -> list[Tensor | None]:
        """This rank's part of each mean over ranks, or None where no rank had a gradient. Collective."""
        means: dict[int, Tensor] = {}
        for world in dict.fromkeys(world for world, _ in variables.weights.values()):
            mine = {"held": sum(1 << place for place in self._sums)}
            anywhere = world.coordinator.meet("the one reduction of accumulate", mine)["held"]
            batches: list[list[Weight]] = []
            room, topology = 0, world.fastest_topology
            for place, (owner, whole) in variables.weights.items():
                if owner is world and anywhere >> place & 1:
                    leaf = world.place.sliced(whole)
                    meta = torch.empty(leaf.shape, dtype=wide(variables.leaves[place].dtype), device="meta")
                    if meta.nbytes >= room:
                        batches.append([])
                        room = BATCH_BYTES
                    batches[-1].append(Weight(place, 0, leaf, meta, meta.dtype))
                    room -= meta.nbytes
            with _torch.plain_mode():
                for batch in batches:
                    held = [weight for weight in batch if weight.index in self._sums]
                    sums = {w.index: self._sums.pop(w.index).to(topology.device, w.stored) for w in held}
                    means |= PendingCollective(MessagePlan(batch, topology).reduce(sums)).wait()
        return [means.get(place) for place in range(len(variables.leaves))]

    def _take(self, place: int, grad: Tensor) -> None:
        with _torch.plain_mode():
            if place in self._sums:
                self._sums[place].add_(grad)
            else:
                self._sums[place] = grad.to_dense().to(wide(grad.dtype), copy=True)


def spare_replicas(tape: Tape, variables: Variables) -> None:
    tape.uncrossed = {id(variables.leaves[place]) for place in variables.weights}


def average_replicas(sums: dict[int, Tensor], variables: Variables) -> None:
    """In place, for gradients that were averaged over the shards only. `sums` has the same keys on all ranks."""
    groups: dict[tuple[World, torch.dtype], list[list[Tensor]]] = {}
    for place, (world, _) in variables.weights.items():
        if place in sums and world.place.replicas > 1:
            batches = groups.setdefault((world, sums[place].dtype), [[]])
            if sum(tensor.nbytes for tensor in batches[-1]) >= BATCH_BYTES:
                batches.append([])
            batches[-1].append(sums[place])
    for (world, _), batches in groups.items():
        world.coordinator.check("averaging the replicas")
        with _torch.plain_mode():
            for batch in batches:
                flat = torch.cat([tensor.reshape(-1) for tensor in batch]).to(world.fastest_topology.device)
                PendingCollective(world.fastest_topology.average_replicas([flat], goes_on=False)).wait()
                for tensor, mean in zip(batch, flat.split([tensor.numel() for tensor in batch]), strict=True):
                    tensor.copy_(mean.view(tensor.shape))
