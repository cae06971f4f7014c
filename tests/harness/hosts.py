"""Runs a test's body on real processes, spread over two hosts that are made of network namespaces.

    @on_hosts(2)  # ranks per host: 0 and 1 are on one, 2 and 3 on the other
    def test_something():
        crossed = bytes_crossing(lambda: ...)

For a rate-limited link or for each rank's result, use `with HostPool(2, megabits=100) as pool: pool.run(body)`. For a
script, use `with Hosts() as hosts: hosts.torchrun(2, "script.py")`, in a test marked `needs_hosts`.
"""

import functools
import inspect
import os
import tempfile

import pytest
import torch.distributed as dist

from benchmarks import namespaces
from benchmarks.namespaces import Hosts
from tests.harness import ranks

needs_hosts = pytest.mark.skipif(namespaces.why_not() is not None, reason=str(namespaces.why_not()))


def on_hosts(*ranks_per_host):
    def decorate(body):
        @functools.wraps(body)
        def test(per_host, **arguments):
            ranks.shared(("hosts", per_host), lambda: HostPool(per_host)).run(body, **arguments)

        first = inspect.Parameter("per_host", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([first, *inspect.signature(body).parameters.values()])
        return needs_hosts(pytest.mark.parametrize("per_host", ranks_per_host, ids="2x{}ranks".format)(test))

    return decorate


def bytes_crossing(run):
    """On every rank: the bytes that cross the link during `run()`, in both directions, headers included."""

    def count():
        dist.barrier()
        crossed = namespaces.bytes_between()
        dist.barrier()
        return crossed

    before = count()
    run()
    return count() - before


class HostPool(ranks.Pool):
    """`per_host` is the number of ranks on each host, or a pair of numbers."""

    def __init__(self, per_host, megabits=None):
        if reason := namespaces.why_not():
            pytest.skip(reason)
        self.hosts, self._folder = Hosts(megabits), tempfile.TemporaryDirectory()
        self.workers, self._pipes = [], []
        counts = (per_host, per_host) if isinstance(per_host, int) else per_host
        for number, host in enumerate([0] * counts[0] + [1] * counts[1]):
            ours, theirs = ranks.CONTEXT.Pipe()
            variables = namespaces.variables(host) | {"GROUP_RANK": str(host), "LOCAL_WORLD_SIZE": str(counts[host])}
            serving = number, sum(counts), "cpu", f"file://{self._folder.name}/store", theirs
            arguments = self.hosts.pids[host], variables, serving
            self.workers.append(ranks.CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self.workers[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def close(self):
        super().close()
        self.hosts.close()


def _serve(pid, variables, serving):
    namespaces.enter(pid)
    os.environ |= variables
    ranks._serve(*serving)
