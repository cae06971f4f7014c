"""Times the primitives that can gather a block's weights and average its gradients, by the size of a weight.

    torchrun --nproc-per-node 2 benchmarks/wire.py

It uses `torch.distributed` alone. A block has 7 equal weights. *Packed* is one message, with the copies into and out of
it, and *direct* is a message for each weight, from and to where it lies. Every result is checked.
"""

import functools
import statistics

import meters
import setting
import torch
import torch.distributed as dist
from torch import Tensor

WEIGHTS = 7
SIZES = {"cpu": [2**14, 2**17, 2**20, 2**23], "cuda": [2**14, 2**17, 2**20, 2**22, 2**24, 2**26]}


class Primitives:
    """Each method takes tables, which have a row for each rank, and uses the back end as directly as it can."""

    def __init__(self, device: torch.device) -> None:
        self.backend, self.rank, self.ranks = (
            dist.group.WORLD._get_backend(device),
            dist.get_rank(),
            dist.get_world_size(),
        )
        self.peers = [(self.rank + step) % self.ranks for step in range(1, self.ranks)]

    def gather_by_collective(self, tables: list[Tensor]) -> None:
        self._run([(self.backend._allgather_base, table.view(-1), table[self.rank]) for table in tables])

    def gather_by_sends(self, tables: list[Tensor]) -> None:
        self._swap([(table[self.rank], table[peer], peer) for table in tables for peer in self.peers])

    def average_by_all_to_all(self, tables: list[Tensor]) -> list[Tensor]:
        pairs = [(torch.empty_like(table), table) for table in tables]
        self._run([(self.backend.alltoall_base, got.view(-1), sent.view(-1), [], []) for got, sent in pairs])
        return [self._mean(got.unbind()) for got, _ in pairs]

    def average_by_reduce_scatter(self, tables: list[Tensor]) -> list[Tensor]:
        pairs = [(table.new_empty(table.shape[1], dtype=torch.float32), table.float().view(-1)) for table in tables]
        self._run([(self.backend._reduce_scatter_base, *pair) for pair in pairs])
        return [total.div_(self.ranks) for total, _ in pairs]

    def average_by_sends(self, tables: list[Tensor]) -> list[Tensor]:
        pairs = [(torch.empty_like(table), table) for table in tables]
        self._swap([(sent[peer], got[peer], peer) for got, sent in pairs for peer in self.peers])
        return [self._mean([got[peer] for peer in self.peers] + [sent[self.rank]]) for got, sent in pairs]

    def _mean(self, rows: list[Tensor]) -> Tensor:
        return functools.reduce(Tensor.add_, rows[1:], rows[0].float()).div_(self.ranks)

    def _swap(self, swaps: list[tuple[Tensor, Tensor, int]]) -> None:
        receives = [(self.backend.recv, [got], peer, 0) for _, got, peer in swaps]
        self._run(receives + [(self.backend.send, [sent], peer, 0) for sent, _, peer in swaps])

    def _run(self, calls: list[tuple]) -> None:
        if is_one_launch := self.backend.supports_coalescing:
            self.backend._start_coalescing()
        works = [method(*arguments) for method, *arguments in calls]
        for work in [self.backend._end_coalescing()] if is_one_launch else works:
            work.wait()


def gather(move, is_packed: bool, shards: list[Tensor]) -> list[Tensor]:
    rank, ranks, width = dist.get_rank(), dist.get_world_size(), len(shards[0])
    wholes = [shard.new_empty(ranks, width) for shard in shards]
    if is_packed:
        table = shards[0].new_empty(ranks, width * len(shards))
        torch.cat(shards, out=table[rank])
        move([table])
        torch.split_with_sizes_copy(table, [width] * len(shards), dim=1, out=wholes)
    else:
        for whole, shard in zip(wholes, shards, strict=True):
            whole[rank] = shard
        move(wholes)
    return wholes


def average(move, is_packed: bool, grads: list[Tensor]) -> list[Tensor]:
    return move([torch.cat(grads, dim=1)])[0].chunk(len(grads)) if is_packed else move(grads)


def compare(operation, moves: dict, inputs: list[Tensor], expected: list[Tensor], repeats: int) -> dict[str, float]:
    calls = {
        f"{name}, {'packed' if is_packed else 'direct'}": functools.partial(operation, move, is_packed, inputs)
        for name, move in moves.items()
        for is_packed in (True, False)
    }
    for call in calls.values():
        torch.testing.assert_close(list(call()), expected)
    runs = {name: functools.partial(meters.milliseconds, [call], inputs[0].device) for name, call in calls.items()}
    times = setting.interleave(runs, repeats, warm_up=1)
    return {name: statistics.median(stages[0][0] for stages in times[name]) for name in calls}


def main() -> None:
    parser = setting.parser(__doc__, repeats=9)
    parser.add_argument("--sizes", nargs="+", type=setting.positive, metavar="BYTES", help="of a whole weight")
    parser.add_argument("--no-sends", action="store_true", help="only collectives, which is all that we use of NCCL")
    options = parser.parse_args()
    where = setting.join(options)
    wire, rows = Primitives(where.device), []
    gathers = {"All-gather": wire.gather_by_collective}
    averages = {"All-to-all": wire.average_by_all_to_all, "Reduce-scatter": wire.average_by_reduce_scatter}
    if not options.no_sends:
        gathers["Sends"] = wire.gather_by_sends
        averages["Sends"] = wire.average_by_sends
    for size in options.sizes or SIZES[where.device.type]:
        torch.manual_seed(0)
        shape = wire.ranks, max(1, size // where.dtype.itemsize // wire.ranks)
        wholes = [torch.randint(8, shape, device=where.device).to(where.dtype) for _ in range(WEIGHTS)]
        shards, grads = [whole[wire.rank] for whole in wholes], [whole + wire.rank for whole in wholes]
        means = [shard.float() + (wire.ranks - 1) / 2 for shard in shards]
        for name, times in (
            ("gather", compare(gather, gathers, shards, wholes, options.repeats)),
            ("average", compare(average, averages, grads, means, options.repeats)),
        ):
            rows.append({"part": name, "size": size} | times)
    note = (
        f"A block of {WEIGHTS} weights, by the size of one: its gather, then its average. Median of {options.repeats}."
    )
    where.report("The wire's primitives", rows, note)


if __name__ == "__main__":
    main()
