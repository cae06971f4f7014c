"""The library's own process groups: one for each team of ranks that talks, on one kind of device."""

import collections
import datetime
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from . import _internals
from ._control import checksum
from ._grid import Axis, Grid, Team, by_host
from ._offload import Courier
from ._transport import Collectives, PointToPoint, Transport
from ._watch import Watch
from ._wire import Wire

# The watch enforces the timeout, and can name a rank. The backends' own timeouts must not come first.
NEVER = datetime.timedelta(days=7)


_made: collections.Counter[Team] = collections.Counter()


def new_group(teams: Sequence[Team], backend: str) -> Any:
    """This rank's group. All ranks of all the teams make the call."""
    mine = next(team for team in teams if dist.get_rank() in team)
    if sum(map(len, teams)) == dist.get_world_size():
        return {team: dist.new_group(list(team), NEVER, backend) for team in teams}[mine]
    _made[mine] += 1
    with _internals.naming_groups(f"functional_fsdp_{checksum(mine):08x}_{_made[mine]}"):
        return dist.new_group(list(mine), NEVER, backend, use_local_synchronization=True)


def close_group(group: Any) -> None:
    """Makes every operation that is waiting fail."""
    if not _internals.is_registered(group):
        return
    if "nccl" in dist.get_backend(group):
        group.abort()
    else:
        backend = _internals.backend_of(group, torch.device("cpu"))
        PointToPoint(backend, group.rank(), [0] * group.size(), Watch(0, 1, 0)).disconnect()


class Teams:
    """All ranks of the grid must ask for the same things in the same order."""

    def __init__(
        self, grid: Grid, rank: int, hosts: dict[int, int], device: torch.device, backend: str, watch: Watch
    ) -> None:
        self._grid, self._rank, self._hosts, self._device, self._watch = grid, rank, hosts, device, watch
        self._kind = backend
        self._groups: dict[Team, Any] = {}
        self._transports: dict[Team, Transport] = {}

    def along(self, *axes: Axis) -> Transport:
        return self._transport(self._grid.teams(*axes))

    def group(self, *axes: Axis) -> Any:
        return self._group(self._grid.teams(*axes))

    def wire(self, courier: Courier | None = None) -> Wire:
        shards = self._grid.teams(Axis.SHARD)
        near, far = by_host(shards, self._hosts) or (shards, None)
        transports = self._transport(near), self._transport(far) if far else None, self.along(Axis.REPLICA)
        return Wire(self._device, *transports, courier)

    def mesh(self, axes: Sequence[Axis]) -> DeviceMesh:
        if len(self._grid.ranks) == 1 and len(axes) == 1:
            return _internals.mesh_of_one(self._device.type, self._rank)
        if len(axes) == 1:
            return DeviceMesh.from_group(self.group(*axes), self._device.type)
        ranks = self._grid.tensor.reshape([self._grid.shape[axis] for axis in axes])
        names = tuple(("replicate", "tp", "shard")[axis] for axis in axes)
        return DeviceMesh.from_group(
            [self.group(axis) for axis in axes], self._device.type, ranks, mesh_dim_names=names
        )

    def disconnect(self) -> None:
        for team, transport in list(self._transports.items()):
            if len(team) > 1 and (self._kind == "gloo" or _internals.is_registered(self._groups[team])):
                transport.disconnect()

    def _group(self, teams: list[Team]) -> Any:
        if (mine := self._mine(teams)) not in self._groups:
            self._groups[mine] = new_group(teams, self._kind)
        return self._groups[mine]

    def _transport(self, teams: list[Team]) -> Transport:
        if (mine := self._mine(teams)) not in self._transports:
            backend = self._backend(teams) if len(mine) > 1 else None
            kind = PointToPoint if self._kind == "gloo" or backend is None else Collectives
            self._transports[mine] = kind(backend, mine.index(self._rank), [self._hosts[r] for r in mine], self._watch)
        return self._transports[mine]

    def _backend(self, teams: list[Team]) -> Any:
        return _internals.backend_of(self._group(teams), self._device)

    def _mine(self, teams: list[Team]) -> Team:
        return next(team for team in teams if self._rank in team)
