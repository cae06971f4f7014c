"""Where the check runs: its device, its ranks and their hosts."""

import dataclasses
import os
import socket

import torch

from functional_fsdp._comm.world import World, device_for, world_for

STAND_IN = "CUDA stand-in"  # The name of the device that the tests emulate on CPUs.


@dataclasses.dataclass(frozen=True)
class Setting:
    """The ranks that the check runs on."""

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


def join(device_type: str, is_small: bool) -> Setting:
    """Starts the process group as `shard` would."""
    if shares_a_device(device_type):
        is_one_host = os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]
        os.environ |= variables_for_sharing(os.environ["RANK"], is_one_host)
    world = world_for(device_for(device_type, None), None)
    # Containers on different hosts may have one name.
    hosts = world.handshaker.collect(f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}")
    return Setting(world, len(set(hosts.values())), is_small or device_type == "cpu" or is_stand_in(device_type))


def shares_a_device(device_type: str) -> bool:
    """Whether this host has more ranks than GPUs."""
    return device_type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > torch.cuda.device_count()


def variables_for_sharing(rank: int | str, is_one_host: bool) -> dict[str, str]:
    """The environment variables, not set yet, that let ranks share a GPU.

    NCCL allows that only between ranks that it takes for different hosts.
    """
    wanted = {"NCCL_HOSTID": f"{socket.gethostname()}-{rank}"}
    if is_one_host:
        wanted |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return {name: value for name, value in wanted.items() if name not in os.environ}


def is_stand_in(device_type: str) -> bool:
    """Whether the device is the tests' emulation of a GPU."""
    # Asking for the name starts CUDA, which a build that has it must not do before the rank's device is chosen.
    has_runtime = torch.version.cuda or torch.version.hip
    return device_type == "cuda" and not has_runtime and torch.cuda.get_device_name() == STAND_IN
