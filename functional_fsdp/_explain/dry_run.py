"""Runs one rank's communication for a step on `meta` tensors, with the real schedule but no process group."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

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
from functional_fsdp._gather.call_spec import CallSpec
from functional_fsdp._layout.grid import Grid, GroupRanks
from functional_fsdp._params.params import Params
from functional_fsdp._shard.function import ShardFn
from functional_fsdp._torch.arguments import among
from functional_fsdp._torch.typedefs import Args, Kwargs, OpOverload, Types

META = torch.device("meta")


class NullBackend:
    """A process group's backend that sends nothing. Each method returns the backend itself, in place of a `Work`."""

    supports_coalescing = False

    def __getattr__(self, name: str) -> Callable[..., Self]:
        return lambda *args: self


class NullProcessGroups(ProcessGroups):
    """The process groups of a grid of ranks that do not exist."""

    def _backend(self, partition: list[GroupRanks]) -> Any:
        return NullBackend()


class SimulatedWorld:
    """As much of a `World` as a call needs, for its rank 0."""

    def __init__(self, grid: Grid, ranks_per_host: int, device_type: str) -> None:
        self.device = META
        self.place = grid.place(0)
        self.watchdog = Watchdog(0, len(grid.ranks), float("inf"))
        hosts = {rank: rank // ranks_per_host for rank in grid.ranks}
        backend = "gloo" if device_type == "cpu" else "nccl"
        self.topology = NullProcessGroups(grid, 0, hosts, META, backend, self.watchdog).topology()
        self.coordinator = Coordinator(0, Handshaker(PointToPoint(None, 0, [0], self.watchdog)), self.watchdog)


class MemoryTracker(_torch.TorchDispatchMode):
    """Counts the bytes of the tensors that are made under it, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0
        self.peak = 0

    def __torch_dispatch__(self, op: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> object:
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


def dry_run_step(shard_fn: ShardFn, params: Params, uses: Sequence[tuple[int, bool]]) -> CallSpec:
    """Gathers and reduces as a forward and a backward pass would, and returns the call's spec.

    `uses` has, in the model's order, each weight's index, and whether the backward pass reads it there.
    """
    with torch.inference_mode(False), torch.enable_grad():
        call, _, _ = shard_fn._open(params, shard_fn._forward())
    coordinator = call.coordinator
    spec = call.spec
    call.register()
    call.begin()
    with coordinator.inside(Forward("a dry run", call)):
        for index, _ in uses:
            call.weights.fetch(spec.weights[index])
        coordinator.meet("the end of the call")
    call.end()
    # Autograd holds a unit's gradients until it has been through all uses of the unit.
    backward_uses = list(enumerate(uses))[::-1]
    first_use = {spec.weights[index].unit: step for step, (index, _) in backward_uses if spec.is_live[index]}
    held: dict[int, dict[int, Tensor]] = {}
    with managed_backward(coordinator):
        for step, (index, is_read) in backward_uses:
            weight = spec.weights[index]
            if is_read:
                call.weights.fetch(weight)
            if spec.is_live[index]:
                grads = held.setdefault(weight.unit, {})
                grads[index] = (
                    grads[index].add_(_empty_like(weight.meta)) if index in grads else _empty_like(weight.meta)
                )
                if first_use[weight.unit] == step:
                    del grads
                    call.weights.release(weight.unit)
                    call.grads.receive(weight.unit, held.pop(weight.unit), is_complete=True)
        coordinator.collect(call)
        call.grads.take_means()
    return spec


def _empty_like(meta: Tensor) -> Tensor:
    return torch.empty(meta.shape, dtype=meta.dtype, device=META)
