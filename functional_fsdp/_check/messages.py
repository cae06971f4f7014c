"""Checks and times the messages that a step is made of."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from functional_fsdp._comm.transport import GradBucket
from functional_fsdp._errors import in_bytes
from functional_fsdp._schedule.pending import PendingCollective

from .clock import in_ms, median_seconds
from .errors import Mismatch, Skip
from .setting import Setting

SIZES = {True: (2**16, 2**22), False: (2**16, 2**22, 2**27)}  # Bytes of a whole unit, by whether sizes are small.
BUDGET_S = 0.05
PERIOD = 61  # The values stay small enough for bfloat16 to hold them exactly.
Message = tuple[Callable[[], Tensor], Tensor]  # What sends it, and what must arrive.


def handshake(setting: Setting) -> str:
    _need_peers(setting)
    return in_ms(median_seconds(lambda: setting.world.coordinator.meet("a handshake"), setting, BUDGET_S))


def gather(setting: Setting) -> str:
    def prepare(rows: Tensor) -> Message:
        topology = setting.world.topology
        table = torch.zeros_like(rows)
        table[topology.row] = rows[topology.rank]
        return lambda: PendingCollective(topology.gather([table])).wait()[0], rows

    return _timed(prepare, setting, torch.bfloat16)


def average(setting: Setting, dtype: torch.dtype) -> str:
    def prepare(rows: Tensor) -> Message:
        topology = setting.world.topology
        ranks, width = rows.shape
        bucket = GradBucket((rows + topology.rank % PERIOD).view(-1), [width] * ranks, torch.float32)
        mean = rows[topology.rank].float() + sum(rank % PERIOD for rank in range(ranks)) / ranks
        return lambda: PendingCollective(topology.average([bucket], False)).wait()[0], mean

    return _timed(prepare, setting, dtype)


def _timed(prepare: Callable[[Tensor], Message], setting: Setting, dtype: torch.dtype) -> str:
    """Checks and times a message at several sizes. `prepare` makes one from a table with a row for each rank."""
    _need_peers(setting)
    ranks = setting.ranks
    figures = []
    count = functools.partial(torch.arange, dtype=torch.int32, device=setting.device)
    for size in SIZES[setting.is_small]:
        width = max(1, size // dtype.itemsize // ranks)
        rows = ((count(ranks)[:, None] + count(width)) % PERIOD).to(dtype)
        send, expected = prepare(rows)
        if not torch.allclose(send(), expected, rtol=1e-5):
            raise Mismatch(f"a message of {in_bytes(size)} arrived with wrong values")
        seconds = median_seconds(send, setting, BUDGET_S)
        figures.append(f"{in_bytes(size)} in {in_ms(seconds)}")
    # Of the largest, counted as NCCL's own tests count their "bus bandwidth".
    return f"{', '.join(figures)} ({size * (ranks - 1) / ranks / seconds / 1e9:.2f} GB/s)"


def _need_peers(setting: Setting) -> None:
    if setting.ranks == 1:
        raise Skip("one rank sends nothing")
