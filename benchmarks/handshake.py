"""Times the handshake on 2 to 16 real processes, and counts its rounds and the connections that it opens.

    python benchmarks/handshake.py [--ranks 2 4 8 16]

Rounds are the messages that a rank sends in a handshake. Connections are the TCP sockets that the library opened, split
into those that carry weights and the rest. Each count is the largest of any rank. It needs Linux.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import meters
import setting
import torch
import torch.distributed as dist

from functional_fsdp._comm.handshake import HandshakeRecord
from functional_fsdp._comm.world import world_for

MARK = 2**14  # Bytes, more than any handshake sends. They show which connections are for weights.


def measure(rank: int, ranks: int, folder: str, repeats: int, results: multiprocessing.SimpleQueue) -> None:
    is_tuned = setting.tune()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    dist.all_to_all_single(torch.empty(ranks), torch.empty(ranks))  # Its connections are all open now, even if lazy.
    before, world, times = meters.connections(), world_for(torch.device("cpu"), None), []
    for _ in range(repeats):
        start = time.perf_counter()
        agreed = world.handshaker.exchange(HandshakeRecord([rank + 1]))
        times.append(1e3 * (time.perf_counter() - start))
    if agreed.request != [1]:
        raise RuntimeError(f"rank {rank} did not hear of rank 0's wish")
    with mock.patch.object(dist.ProcessGroupGloo, "send", counted(dist.ProcessGroupGloo.send, sends := [])):
        world.handshaker.exchange(HandshakeRecord([rank + 1]))
    opened = {fd: sent for fd, sent in meters.connections().items() if fd not in before}
    world.transport.exchange(torch.zeros(ranks * MARK, dtype=torch.uint8), [MARK] * ranks, [MARK] * ranks)
    dist.barrier()
    for_weights = sum(sent >= opened[fd] + MARK for fd, sent in meters.connections().items() if fd in opened)
    counts = torch.tensor([len(sends), len(opened) - for_weights, for_weights])
    dist.all_reduce(counts, dist.ReduceOp.MAX)
    if rank == 0:
        row = {"ranks": ranks, "time_ms": statistics.median(times)}
        row["rounds"], row["connections"], row["weight_connections"] = counts.tolist()
        results.put((row, setting.cores(is_tuned)))
    dist.destroy_process_group()


def counted(method, calls: list):
    return lambda *arguments: calls.append(None) or method(*arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", nargs="+", type=setting.positive, default=[2, 3, 4, 8, 12, 16])
    parser.add_argument("--repeats", type=setting.positive, default=200)
    parser.add_argument("--json", type=Path, help="a file for the results")
    options, rows = parser.parse_args(), []
    for ranks in options.ranks:  # Forked, so that PyTorch is imported once.
        with tempfile.TemporaryDirectory() as folder:
            results = multiprocessing.get_context("fork").SimpleQueue()
            arguments = ranks, folder, options.repeats, results
            torch.multiprocessing.start_processes(measure, arguments, ranks, start_method="fork")
            row, hardware = results.get()
            rows.append(row)
    label = f"real gloo ranks, {hardware}, torch {torch.__version__}"
    note = (
        f"Median of {options.repeats}. Ranks that outnumber the cores wait for each other's turn, so time grows with N."
    )
    result = {"title": "The handshake", "setting": label, "note": note, "failure": None, "rows": rows}
    setting.publish(result, options.json)


if __name__ == "__main__":
    main()
