"""Runs one rank's communication for a step on `meta` tensors, with the real schedule and wire, and no process group."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._call.call import Forward
from functional_fsdp._comm.coordinator import Engine
from functional_fsdp._comm.groups import Teams
from functional_fsdp._comm.handshake import Control
from functional_fsdp._comm.transport import PointToPoint
from functional_fsdp._comm.watchdog import Watch
from functional_fsdp._gather.backward import managed_backward
from functional_fsdp._layout.grid import Grid, Team
from functional_fsdp._params.params import Params
from functional_fsdp._shard.function import ShardFn
from functional_fsdp._torch.arguments import among

META = torch.device("meta")


class Nobody:
    """A backend, and each of its works."""

    supports_coalescing = False

    def __getattr__(self, name: str) -> Any:
        return lambda *args: self


class Unconnected(Teams):
    def _backend(self, teams: list[Team]) -> Any:
        return Nobody()


class Stage:
    """As much of a `World` as a call needs, for its rank 0."""

    def __init__(self, grid: Grid, ranks_per_host: int, kind: str) -> None:
        self.device, self.place, self.watch = META, grid.place(0), Watch(0, len(grid.ranks), float("inf"))
        hosts = {rank: rank // ranks_per_host for rank in grid.ranks}
        self.wire = Unconnected(grid, 0, hosts, META, "gloo" if kind == "cpu" else "nccl", self.watch).wire()
        self.engine = Engine(0, Control(PointToPoint(None, 0, [0], self.watch)), self.watch)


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
        supply, _, _ = shard_fn._open(params, shard_fn._forward())
    engine, blueprint = supply.engine, supply.blueprint
    engine.register(supply)
    supply.edition, supply.running = supply.number, True
    with engine.inside(Forward("a rehearsal", supply)):
        for index, _ in uses:
            supply.fetch(blueprint.weights[index])
        engine.meet("the end of the call")
    supply.running = False
    # Autograd holds a unit's gradients until it has been through all uses of the unit.
    first = {blueprint.weights[i].unit: at for at, (i, _) in reversed(list(enumerate(uses))) if blueprint.is_live[i]}
    held: dict[int, dict[int, Tensor]] = {}
    with managed_backward(engine):
        for at, (index, is_read) in reversed(list(enumerate(uses))):
            weight = blueprint.weights[index]
            if is_read:
                supply.fetch(weight)
            if blueprint.is_live[index]:
                grads = held.setdefault(weight.unit, {})
                grads[index] = grads[index].add_(_like(weight.meta)) if index in grads else _like(weight.meta)
                if first[weight.unit] == at:
                    del grads
                    supply.receive(weight.unit, held.pop(weight.unit), is_complete=True)
        engine.collect(supply)
        supply.take_gradients()


def _like(meta: Tensor) -> Tensor:
    return torch.empty(meta.shape, dtype=meta.dtype, device=META)
