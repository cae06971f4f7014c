"""The ranks that share a model, and the library's own connections between them."""

import atexit
import datetime
import functools
import os
import secrets
import socket
import threading
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.device_mesh import DeviceMesh

from . import _internals
from ._control import Control, Vote
from ._engine import Engine
from ._transport import Collectives, PointToPoint, Transport
from ._watch import Watch

CPU = torch.device("cpu")
# The watch enforces the timeout, and can name a rank. The backends' own timeouts must not come first.
NEVER = datetime.timedelta(days=7)


class World:
    def __init__(self, device: torch.device, members: tuple[int, ...], mesh: DeviceMesh | None) -> None:
        self.device, self.ranks = device, len(members)
        self.rank = members.index(dist.get_rank()) if dist.is_initialized() else 0
        self.parent = dist.group.WORLD
        self.group: Any = None
        self.watch = Watch(self.rank, self.ranks, float("inf"))
        self.transport: Transport
        if self.ranks == 1:
            self.transport = link = PointToPoint(None, 0, 1, self.watch)
            self.control = Control(link)
        elif dist.get_backend() == "fake":  # One process plays a rank of many, and nobody answers a handshake.
            self.group = self.parent
            backend = _internals.backend_of(self.group, device)
            self.transport = Collectives(backend, self.rank, self.ranks, self.watch, reduce_scatter=False)
            self.control = Control(PointToPoint(None, 0, 1, self.watch))
        else:
            self._connect(members)
        if mesh is None:
            alone = self.group is None
            mesh = _internals.mesh_of_one(device.type) if alone else DeviceMesh.from_group(self.group, device.type)
        self.mesh = mesh
        self.engine = Engine(self.rank, self.control, self.watch)
        self.inits = 0

    def __deepcopy__(self, memo: object) -> "World":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a rank's shards cannot be pickled. Use ff.save, or pickle ff.full_state_dict(params).")

    def _connect(self, members: tuple[int, ...]) -> None:
        is_subset = self.ranks < dist.get_world_size()
        new_group = functools.partial(dist.new_group, list(members), NEVER, use_local_synchronization=is_subset)
        self.group = host_group = new_group(backend="gloo")
        link = PointToPoint(_internals.backend_of(host_group, CPU), self.rank, self.ranks, self.watch)
        self.control = Control(link)
        host = zlib.crc32(socket.gethostname().encode())
        agreed = self.control.vote(Vote([host], bits={"run": secrets.randbits(64) if self.rank == 0 else 0}))
        if self.device.type == "cpu":
            self.transport = PointToPoint(link.backend, self.rank, self.ranks, self.watch)
        else:
            self.group = new_group(backend="nccl")
            backend = _internals.backend_of(self.group, self.device)
            # All-to-all sends each gradient across the slow link once per rank, which suits one node only.
            self.transport = Collectives(backend, self.rank, self.ranks, self.watch, not agreed.same_wish)

        def disconnect() -> None:
            link.disconnect()
            if _internals.is_registered(self.group):
                self.transport.disconnect()

        # A restarted job may get the same store, and must not read the last run's verdict.
        store = PrefixStore(f"functional_fsdp/{agreed.bits['run']:x}", host_group.get_group_store().clone())
        self.watch.timeout = _internals.default_timeout().total_seconds()
        self.watch.start(store, lambda: _internals.is_registered(host_group), disconnect)
        _intercept_collectives()


_worlds: dict[tuple[torch.device, tuple[int, ...]], World] = {}  # The most recently asked for is last.


def world_for(device: torch.device | str | int | None, mesh: DeviceMesh | None) -> World:
    """Collective the first time for a device and a set of ranks."""
    device = _pick_device(mesh.device_type if device is None and mesh is not None else device)
    if not dist.is_initialized() and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    members = tuple(range(dist.get_world_size())) if dist.is_initialized() else (0,)
    if mesh is not None:
        members = _members_of(mesh, device)
    for key in [key for key, world in _worlds.items() if world.parent is not dist.group.WORLD]:
        del _worlds[key]
    world = _worlds.pop((device, members), None) or World(device, members, mesh)
    _worlds[device, members] = world
    return world


def latest_world() -> World:
    """The ranks of the model that was sharded last, else all ranks."""
    return next((w for w in reversed(_worlds.values()) if w.parent is dist.group.WORLD), None) or world_for(None, None)


class Fence:
    """Lets `fence()` also head a `with` block."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        return None


def fence() -> Fence:
    """Waits until every rank has reached this point of a call, with none of the library's messages in flight.

    Call it before a collective that does not go through `torch.distributed`. Those that do are fences already.
    Outside a call it does nothing.

    >>> import functional_fsdp as ff
    >>> with ff.fence():
    ...     pass  # another library's collective
    """
    for world in list(_worlds.values()):
        if world.engine.is_inside():
            world.engine.meet("fence()")
    return Fence()


@functools.cache
def _intercept_collectives() -> object:
    return _internals.before_collectives(_before_collective)


def _before_collective(name: str, group: dist.ProcessGroup) -> None:
    for world in list(_worlds.values()):
        if world.ranks == 1 or group.size() == 1 or world.parent is not dist.group.WORLD:
            continue
        is_everyone = group.size() == dist.get_world_size()
        if group is world.group or world.engine.is_inside(or_under_grad=is_everyone):
            world.engine.meet(f"the collective {name}")
        elif is_everyone and threading.get_ident() == world.watch.thread:
            world.watch.collectives += 1
            world.watch.last_collective = f"torch.distributed's {name}"


def _pick_device(wanted: torch.device | str | int | None) -> torch.device:
    if wanted is None:
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(wanted)
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise ValueError(f"device must be the CPU or a CUDA device, not {device}")
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but PyTorch sees no GPU")
    if device.index is None:
        chosen = torch.cuda.current_device() or int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
        device = torch.device("cuda", chosen)
    torch.cuda.set_device(device)
    return device


def _members_of(mesh: DeviceMesh, device: torch.device) -> tuple[int, ...]:
    members = tuple(mesh.mesh.flatten().tolist())
    if mesh.ndim != 1:
        raise ValueError(f"mesh has {mesh.ndim} dimensions. Pass the one to shard over, such as mesh['shard'].")
    if mesh.device_type != device.type:
        raise ValueError(f"mesh is on {mesh.device_type}, but device is {device}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not in the mesh {list(members)}")
    if members != tuple(sorted(members)):
        raise ValueError(f"the mesh's ranks must be in ascending order, not {list(members)}")
    return members


def is_inside_a_call() -> bool:
    return any(world.engine.is_inside() for world in list(_worlds.values()))
