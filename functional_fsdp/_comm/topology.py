"""The legs of a gather and of a reduction. Between hosts, each byte travels once per host, not once per rank."""

from collections.abc import Sequence

import torch
from torch import Tensor

from functional_fsdp._schedule.pending import Stages

from .host_copier import HostCopier
from .transport import GradBucket, Transport


class Topology:
    """Connects a rank with those that hold the other rows of its weights, and with its replicas."""

    def __init__(
        self,
        device: torch.device,
        near: Transport,
        far: Transport | None,
        replicas: Transport,
        host_copier: HostCopier | None,
    ) -> None:
        """With `far`, the ranks form a table: `near` is this host's row, and `far` this rank's column."""
        self.device = device
        self.near = near
        self.far = far
        self.replicas = replicas
        self.rank = near.rank + (far.rank * near.ranks if far else 0)
        self.ranks = near.ranks * (far.ranks if far else 1)
        self.direct_bytes = (far or near).direct_bytes
        self.host_copier = host_copier  # If the shards are on the host.
        self.stages = 1 + bool(far) + bool(host_copier)  # Of a gather.
        self.row = near.rank * far.ranks + far.rank if far else self.rank  # The one to fill, in a table to gather.

    def gather(self, tables: list[Tensor]) -> Stages[list[Tensor]]:
        """The same tables, with row r from rank r."""
        near = self.near
        far = self.far
        if far is None:
            wait = near.start_gather(tables)
            yield False
            wait()
            return tables
        cubes = [table.unflatten(0, (near.ranks, far.ranks)) for table in tables]
        wait = far.start_gather([cube[near.rank] for cube in cubes])
        yield True
        wait()
        wait = near.start_gather([cube.flatten(1) for cube in cubes])
        yield False
        wait()
        return [cube.transpose(0, 1).flatten(0, 1) for cube in cubes]

    def average(self, buckets: list[GradBucket], goes_on: bool) -> Stages[list[Tensor]]:
        """The mean over the shards' ranks of this rank's part of each parcel. It empties the list, to free them."""
        near = self.near
        far = self.far
        kinds = [(bucket.sizes[self.rank], bucket.is_exact) for bucket in buckets]
        means = near.start_average([self._by_column(bucket, far.ranks) for bucket in buckets] if far else buckets)
        buckets.clear()
        if far:
            yield True
            for mean, (_, is_exact) in zip(means(), kinds, strict=True):
                buckets.append(GradBucket(mean, [len(mean) // far.ranks] * far.ranks, mean.dtype, is_exact))
            means = far.start_average(buckets)
        yield goes_on
        return [mean[:size] for mean, (size, _) in zip(means(), kinds, strict=True)] if far else means()

    def average_replicas(self, means: Sequence[Tensor], goes_on: bool) -> Stages[None]:
        """In place."""
        wait = self.replicas.start_sum(means)
        yield goes_on
        wait()
        for mean in means:
            mean.div_(self.replicas.ranks)

    def _by_column(self, bucket: GradBucket, hosts: int) -> GradBucket:
        width = bucket.sizes[0]
        flat = bucket.flat
        if padding := width * self.ranks - len(flat):
            flat = torch.nn.functional.pad(flat, (0, padding))
        flat = flat.view(hosts, self.near.ranks, width).transpose(0, 1).contiguous().view(-1)
        return GradBucket(flat, [hosts * width] * self.near.ranks, bucket.dtype, bucket.is_exact)
