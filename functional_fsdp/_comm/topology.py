"""The stages of a gather and of a reduction. Between hosts, each byte travels once per host, not once per rank."""

from collections.abc import Sequence

import torch
from torch import Tensor

from functional_fsdp._schedule.pending import Stages
from functional_fsdp._streams.host_copier import HostCopier

from .transport import GradBucket, Transport


class Topology:
    """Connects a rank with those that hold the other rows of its weights, and with its replicas."""

    def __init__(
        self,
        device: torch.device,
        within_host: Transport,
        between_hosts: Transport | None,
        replicas: Transport,
        host_copier: HostCopier | None,
    ) -> None:
        """With `between_hosts` the ranks form a table, with a row for each host. Otherwise `within_host` has all."""
        self.device = device
        self.within_host = within_host
        self.between_hosts = between_hosts
        self.replicas = replicas
        self.rank = within_host.rank + (between_hosts.rank * within_host.ranks if between_hosts else 0)
        self.ranks = within_host.ranks * (between_hosts.ranks if between_hosts else 1)
        self.direct_bytes = (between_hosts or within_host).direct_bytes
        self.host_copier = host_copier  # If the shards are on the host.
        self.stages = 1 + bool(between_hosts) + bool(host_copier)  # Of a gather.
        self.row = (
            within_host.rank * between_hosts.ranks + between_hosts.rank if between_hosts else self.rank
        )  # The one to fill, in a table to gather.

    def gather(self, tables: list[Tensor]) -> Stages[list[Tensor]]:
        """The same tables, with row r from rank r."""
        within_host = self.within_host
        between_hosts = self.between_hosts
        if between_hosts is None:
            wait = within_host.start_gather(tables)
            yield False
            wait()
            return tables
        cubes = [table.unflatten(0, (within_host.ranks, between_hosts.ranks)) for table in tables]
        wait = between_hosts.start_gather([cube[within_host.rank] for cube in cubes])
        yield True
        wait()
        wait = within_host.start_gather([cube.flatten(1) for cube in cubes])
        yield False
        wait()
        return [cube.transpose(0, 1).flatten(0, 1) for cube in cubes]

    def average(self, buckets: list[GradBucket], goes_on: bool) -> Stages[list[Tensor]]:
        """The mean over the shards' ranks of this rank's part of each bucket.

        It empties the list, to free the buckets. `goes_on` if the caller has a stage to follow this one.
        """
        within_host = self.within_host
        between_hosts = self.between_hosts
        kinds = [(bucket.sizes[self.rank], bucket.is_exact) for bucket in buckets]
        means = within_host.start_average(
            [self._by_column(bucket, between_hosts.ranks) for bucket in buckets] if between_hosts else buckets
        )
        buckets.clear()
        if between_hosts:
            yield True
            for mean, (_, is_exact) in zip(means(), kinds, strict=True):
                buckets.append(
                    GradBucket(mean, [len(mean) // between_hosts.ranks] * between_hosts.ranks, mean.dtype, is_exact)
                )
            means = between_hosts.start_average(buckets)
        yield goes_on
        return [mean[:size] for mean, (size, _) in zip(means(), kinds, strict=True)] if between_hosts else means()

    def average_replicas(self, means: Sequence[Tensor], goes_on: bool) -> Stages[None]:
        """In place."""
        wait = self.replicas.start_sum(means)
        yield goes_on
        wait()
        for mean in means:
            mean.div_(self.replicas.ranks)

    def _by_column(self, bucket: GradBucket, hosts: int) -> GradBucket:
        """Reorders a bucket so that each rank of this host gets the parts of its whole column."""
        width = bucket.sizes[0]
        flat = bucket.flat
        if padding := width * self.ranks - len(flat):
            flat = torch.nn.functional.pad(flat, (0, padding))
        flat = flat.view(hosts, self.within_host.ranks, width).transpose(0, 1).contiguous().view(-1)
        return GradBucket(flat, [hosts * width] * self.within_host.ranks, bucket.dtype, bucket.is_exact)
