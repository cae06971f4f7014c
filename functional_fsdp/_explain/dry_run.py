"""Runs one rank's communication for a step on `meta` tensors, with the real schedule and wire, and no process group."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._call.call import Forward
from functional_fsdp._comm.coordinator import Coordinator
from functional_fsdp._comm.groups import ProcessGroups
from functional_fsdp._comm.handshake import Handshaker
from functional_fsdp._comm.transport import PointToPoint
from functional_fsdp._comm.watchdog import Watchdog
from functional_fsdp._gather.backward import managed_backward
from functional_fsdp._layout.grid import Grid, GroupRanks
from functional_fsdp._params.params import Params
from functional_fsdp._shard.function import ShardFn
from functional_fsdp._torch.arguments import among

META = torch.device("meta")


class Nobody:
    """A backend, and each of its works."""

    supports_coalescing = False

    def __getattr__(self, name: str) -> Any:
        return lambda *args: self


class Unconnected(ProcessGroups):
    def _backend(self, teams: list[GroupRanks]) -> Any:
        return Nobody()


class Stage:
    """As much of a `World` as a call needs, for its rank 0."""

    def __init__(self, grid: Grid, ranks_per_host: int, kind: str) -> None:
        self.device = META
        self.place = grid.place(0)
        self.watchdog = Watchdog(0, len(grid.ranks), float("inf"))
        hosts = {rank: rank // ranks_per_host for rank in grid.ranks}
        self.topology = Unconnected(grid, 0, hosts, META, "gloo" if kind == "cpu" else "nccl", self.watchdog).topology()
        self.coordinator = Coordinator(0, Handshaker(PointToPoint(None, 0, [0], self.watchdog)), self.watchdog)


class Scales(_torch.TorchDispatchMode):
    """Weighs the tensors that are made under it, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = [tensor.untyped_storage() for tensor in among(Tensor, args, kwargs)]
        for storage in (tensor.untyped_storage() for tensor in among(Tensor, [result], None)):
            if not any(storage is other for other in given):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes: int) -> None:
        self.now += nbytes
        self.peak = max(self.peak, self.now)


def rehearse(shard_fn: ShardFn, params: Params, uses: Sequence[tuple[int, bool]]) -> None:
    """`uses` has, in the model's order, each weight's index, and whether the backward pass reads it there."""
    with torch.inference_mode(False), torch.enable_grad():
        call, _, _ = shard_fn._open(params, shard_fn._forward())
    coordinator = call.coordinator
    spec = call.spec
    call.register()
    call.begin()
    with coordinator.inside(Forward("a rehearsal", call)):
        for index, _ in uses:
            call.weights.fetch(spec.weights[index])
        coordinator.meet("the end of the call")
    call.end()
    # Autograd holds a unit's gradients until it has been through all uses of the unit.
    first = {spec.weights[i].unit: at for at, (i, _) in reversed(list(enumerate(uses))) if spec.is_live[i]}
    held: dict[int, dict[int, Tensor]] = {}
    with managed_backward(coordinator):
        for at, (index, is_read) in reversed(list(enumerate(uses))):
            weight = spec.weights[index]
            if is_read:
                call.weights.fetch(weight)
            if spec.is_live[index]:
                grads = held.setdefault(weight.unit, {})
                grads[index] = grads[index].add_(_like(weight.meta)) if index in grads else _like(weight.meta)
                if first[weight.unit] == at:
                    del grads
                    call.grads.receive(weight.unit, held.pop(weight.unit), is_complete=True)
        coordinator.collect(call)
        call.grads.take_means()


def _like(meta: Tensor) -> Tensor:
    return torch.empty(meta.shape, dtype=meta.dtype, device=META)
