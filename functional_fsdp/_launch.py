"""Starts the process group from `torchrun`'s variables, in a way that survives a restart."""

import atexit
import os
import secrets
import time

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

POLL_S = 0.005


def start_process_group(device: torch.device) -> None:
    """Does nothing if there is a group already, or no launcher."""
    if dist.is_initialized() or not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return
    store, rank, ranks = next(rendezvous("env://"))
    # torchrun gives every attempt the same store. A rank that read a dead peer's address there would hang.
    attempt = agree_on_a_new_name(PrefixStore("functional_fsdp/launch", store), rank, ranks)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=PrefixStore(attempt, store), rank=rank, world_size=ranks)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def agree_on_a_new_name(store: Store, rank: int, ranks: int) -> str:
    """The same on all ranks, whatever earlier attempts left in the store, wherever they stopped.

    The count of restarts would not do, since it differs between nodes. Each rank draws a ticket that nobody has had
    before, so only the living rank 0 can have answered it.
    """
    if rank > 0:
        name = store.get(f"ticket/{store.add('tickets', 1)}").decode()
        store.add(f"{name}/heard", 1)
        return name
    timeout = store.timeout  # type: ignore[attr-defined]
    name, answered, deadline = secrets.token_hex(8), 0, time.monotonic() + timeout.total_seconds()
    while (heard := store.add(f"{name}/heard", 0)) < ranks - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {heard + 1} of {ranks} ranks started within {timeout}")
        drawn = store.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"ticket/{ticket}", name)
        answered = drawn
        time.sleep(POLL_S)
    return name
