"""The benchmarks run, and their meters count what they claim to."""

import socket

import torch
import torch.distributed as dist
from hosts import bytes_crossing, on_hosts
from ranks import rank


@on_hosts(2)
def test_only_bytes_between_hosts_cross_the_link():
    names = [None] * 4
    dist.all_gather_object(names, socket.gethostname())
    assert names[0] == names[1] != names[2] == names[3]

    def send(to):
        message = torch.zeros(2**20, dtype=torch.uint8)
        if rank() == 0:
            dist.send(message, to)
        elif rank() == to:
            dist.recv(message, 0)

    assert bytes_crossing(lambda: send(1)) < 2**16
    assert 2**20 < bytes_crossing(lambda: send(2)) < 2**21
