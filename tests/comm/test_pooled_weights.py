"""A unit's whole weights share one storage, which the model must not notice, and go when their gradients do."""

from unittest import mock

import pytest
import torch
from torch import nn

import functional_fsdp as ff
from benchmarks.meters import peak_bytes
from functional_fsdp._comm.messages import PooledMessage
from tests.gather.test_memory import BLOCK, DEPTH, Deep, row
from tests.harness.programs import Net, calls
from tests.harness.ranks import on_ranks
from tests.harness.reference import Tower, assert_trains_alike


def block():
    def forward(block, x):
        h = block.up(x)
        for weight in (block.up.weight, block.down.weight):
            h = h + weight.as_strided((24,), (2,), 3) + torch.as_strided_copy(weight, (24,), (1,), 5)
            h = h + torch.as_strided_scatter(weight.detach(), h[0].detach(), (24,), (1,), 7).flatten()[:24]
            h = h + weight.detach().flatten()[2:50].view(torch.complex64).imag
        return block.down(h.tanh())[:, :6]

    return Net(forward, up=nn.Linear(6, 24), down=nn.Linear(24, 7, bias=False))


@pytest.mark.parametrize("compile", [False, pytest.param({"backend": "aot_eager"}, marks=pytest.mark.slow)])
@on_ranks(2, 3)
def test_offsets_count_from_the_start_of_each_weight(compile):
    with mock.patch.object(PooledMessage, "_separate", autospec=True, side_effect=PooledMessage._separate) as pooled:
        assert_trains_alike(lambda: calls(Tower(block), options={"compile": compile}), by_grad=(True,))
    assert pooled.called


@on_ranks(2)
def test_a_backward_pass_holds_no_unit_that_it_has_passed():
    shard_fn = ff.shard(Deep())
    params = shard_fn.init(donate=True)
    step = ff.grad(lambda params: shard_fn(params, row()))
    step(params)
    assert peak_bytes(lambda: step(params), shard_fn.device) / BLOCK <= DEPTH / 2 + 3.5
