"""Reductions that wait for the last micro-batch: of whole gradients on request, and between replicas always."""

import abc

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._comm.messages import MessageLayout, Weight
from functional_fsdp._comm.world import World
from functional_fsdp._schedule.pending import PendingCollective
from functional_fsdp._torch.dtypes import wide
from functional_fsdp._tracing.grad_tape import GradSink

from ._variables import Variables

BATCH_BYTES = 2**24  # Small gradients travel together, up to this size.


class DeferredReduction(abc.ABC):
    """The end of each gradient's reduction, which runs once for all micro-batches."""

    @abc.abstractmethod
    def sink_for(self, variables: Variables) -> GradSink:
        """The sink that stops one micro-batch's reductions short."""

    @abc.abstractmethod
    def finish(self, sums: dict[int, Tensor], variables: Variables) -> None:
        """Completes the sums of what the micro-batches returned, by each leaf's index. Collective."""


class DeferWholeGradients(DeferredReduction):
    """Sums whole gradients on each rank, and sends nothing until the end."""

    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}  # By the leaf's index among the variables.

    def sink_for(self, variables: Variables) -> GradSink:
        return GradSink(_indices(variables), self._take)

    def finish(self, sums: dict[int, Tensor], variables: Variables) -> None:
        for index, mean in self._reduce(variables).items():
            sums[index] = sums[index] + mean if index in sums else mean

    def _reduce(self, variables: Variables) -> dict[int, Tensor]:
        """This rank's part of each mean over ranks, for the leaves that had a gradient on any."""
        means: dict[int, Tensor] = {}
        for world in dict.fromkeys(world for world, _ in variables.weights.values()):
            bits = {"held": sum(1 << index for index in self._sums)}
            anywhere = world.coordinator.meet("the one reduction of accumulate", bits)["held"]
            batches: list[list[Weight]] = []
            room = 0
            topology = world.fastest_topology
            for index, (owner, whole) in variables.weights.items():
                if owner is world and anywhere >> index & 1:
                    leaf = world.place.sliced(whole)
                    meta = torch.empty(leaf.shape, dtype=wide(variables.leaves[index].dtype), device="meta")
                    if meta.nbytes >= room:
                        batches.append([])
                        room = BATCH_BYTES
                    batches[-1].append(Weight(index, 0, leaf, meta, meta.dtype))
                    room -= meta.nbytes
            with _torch.plain_mode():
                for batch in batches:
                    held = [weight for weight in batch if weight.index in self._sums]
                    wholes = {w.index: self._sums.pop(w.index).to(topology.device, w.stored) for w in held}
                    means |= PendingCollective(MessageLayout(batch, topology).reduce(wholes)).wait()
        return means

    def _take(self, index: int, grad: Tensor) -> None:
        with _torch.plain_mode():
            if index in self._sums:
                self._sums[index].add_(grad)
            else:
                self._sums[index] = grad.to_dense().to(wide(grad.dtype), copy=True)


class DeferReplicas(DeferredReduction):
    """Averages each micro-batch's gradients over the shards' ranks, and their sum over the replicas."""

    def sink_for(self, variables: Variables) -> GradSink:
        return GradSink(_indices(variables), take=None)

    def finish(self, sums: dict[int, Tensor], variables: Variables) -> None:
        _average_replicas(sums, variables)


def _indices(variables: Variables) -> dict[int, int]:
    """The index among the variables of each leaf that is a shard, by the leaf's id."""
    return {id(variables.leaves[index]): index for index in variables.weights}


def _average_replicas(sums: dict[int, Tensor], variables: Variables) -> None:
    """Averages the sums over the replicas, in place. `sums` has the same keys on all ranks."""
    groups: dict[tuple[World, torch.dtype], list[list[Tensor]]] = {}
    for index, (world, _) in variables.weights.items():
        if index in sums and world.place.replicas > 1:
            batches = groups.setdefault((world, sums[index].dtype), [[]])
            if sum(tensor.nbytes for tensor in batches[-1]) >= BATCH_BYTES:
                batches.append([])
            batches[-1].append(sums[index])
    for (world, _), batches in groups.items():
        world.coordinator.meet_unless_promised("averaging the replicas")
        with _torch.plain_mode():
            for batch in batches:
                flat = torch.cat([tensor.reshape(-1) for tensor in batch]).to(world.fastest_topology.device)
                PendingCollective(world.fastest_topology.average_replicas([flat], goes_on=False)).wait()
                for tensor, mean in zip(batch, flat.split([tensor.numel() for tensor in batch]), strict=True):
                    tensor.copy_(mean.view(tensor.shape))
