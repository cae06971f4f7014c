"""The versions, hardware and variables that a bug report needs."""

import collections
import os
import platform
import subprocess

import torch

import functional_fsdp
from functional_fsdp._errors import in_bytes, ranks_named

from .setting import Setting, is_stand_in, shares_a_device

PREFIXES = "NCCL_", "TORCH_NCCL_", "GLOO_", "PYTORCH_CUDA_", "PYTORCH_ALLOC_", "CUDA_LAUNCH_", "OMP_NUM_THREADS"
PER_RANK = {"NCCL_HOSTID"}


def versions(device_type: str) -> dict[str, str]:
    """The versions of the software. They need no other rank, so they are known even if the ranks never meet."""
    facts = {
        "Package": f"functional_fsdp {functional_fsdp.__version__}",
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "PyTorch": str(torch.__version__),
    }
    if is_stand_in(device_type):
        facts["CUDA"] = "a stand-in that runs on CPUs. It is no GPU, and its times mean nothing"
    elif device_type == "cuda":
        runtime = torch.version.cuda or f"HIP {torch.version.hip}"
        facts["CUDA"] = f"{runtime}, NCCL {_nccl()}, driver {_driver()}"
    return facts


def hardware(setting: Setting) -> dict[str, str]:
    """The number of ranks and hosts, this rank's device, and the environment variables that affect them."""
    device = setting.device
    backend = "with no process group" if setting.world.parent is None else f"over {torch.distributed.get_backend()}"
    hosts = "1 host" if setting.hosts == 1 else f"{setting.hosts} hosts"
    ranks = f"{setting.ranks} on {hosts}, {backend}"
    if shares_a_device(device.type):
        ranks += ". Ranks share a device, so NCCL uses the network and the times are not a cluster's"
    if device.type == "cuda":
        memory = in_bytes(torch.cuda.get_device_properties(device).total_memory)
        name = f"{torch.cuda.get_device_name(device)} with {memory}, {torch.cuda.device_count()} visible"
    else:
        name = f"CPU, {os.cpu_count()} {platform.machine()} cores"
    chosen = sorted(key for key in os.environ if key.startswith(PREFIXES) and key not in PER_RANK)
    variables = " ".join(f"{key}={os.environ[key]}" for key in chosen)
    return {"Ranks": ranks, "Device": name, "Variables": variables or "none set"}


def differences(setting: Setting, own_facts: dict[str, str]) -> list[str]:
    """What other ranks have where they differ from rank 0. Collective."""
    facts = setting.world.handshaker.collect(own_facts)
    holders = collections.defaultdict(list)
    for rank, theirs in facts.items():
        for name, value in theirs.items():
            if value != facts[0].get(name):
                holders[name, value].append(rank)
    return [f"{name} on {ranks_named(ranks)}: {value}" for (name, value), ranks in holders.items()]


def _nccl() -> str:
    return ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "absent"


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"
