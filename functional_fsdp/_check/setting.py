"""Where the check runs: its device, its ranks and their hosts."""

import dataclasses
import os
import socket

import torch

from .._world import World, device_for, world_for

STAND_IN = "CUDA stand-in"  # The name of the device that the tests emulate on CPUs.


@dataclasses.dataclass(frozen=True)
class Setting:
    world: World
    hosts: int
    is_small: bool  # Of the sizes that are timed.

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def rank(self) -> int:
        return self.world.rank

    @property
    def ranks(self) -> int:
        return self.world.ranks


def join(kind: str, is_small: bool) -> Setting:
    """Starts the process group as `shard` would."""
    if shares_a_device(kind):  # NCCL allows that only to ranks which it takes for different hosts.
        os.environ.setdefault("NCCL_HOSTID", f"{socket.gethostname()}-{os.environ['RANK']}")
        if os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
    world = world_for(device_for(kind, None), None)
    # Containers on different hosts may have one name.
    hosts = world.control.collect(f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}")
    return Setting(world, len(set(hosts.values())), is_small or kind == "cpu" or is_stand_in(kind))


def shares_a_device(kind: str) -> bool:
    return kind == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > torch.cuda.device_count()


def is_stand_in(kind: str) -> bool:
    # Asking for the name starts CUDA, which a build that has it must not do before the rank's device is chosen.
    has_runtime = torch.version.cuda or torch.version.hip
    return kind == "cuda" and not has_runtime and torch.cuda.get_device_name() == STAND_IN
