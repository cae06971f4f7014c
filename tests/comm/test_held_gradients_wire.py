"""Held gradients have the stored dtype, and a rank that has none must send that too."""

import torch

import functional_fsdp as ff
from tests.harness.ranks import on_ranks, rank
from tests.harness.reference import Tower, assert_same, batch, build, seed, whole


@on_ranks(2)
def test_ranks_that_hold_the_gradients_of_different_blocks():
    def gradients(hold_gradients):
        model = build(lambda: Tower(depth=8))
        ff.adopt(model, compute_dtype=torch.bfloat16, hold_gradients=hold_gradients)
        path = range(4 * rank(), 4 * rank() + 4)
        seed(0)
        with model.no_sync():
            model(batch(), path).float().sum().backward()
        model(batch(), path).float().sum().backward()
        return {name: whole(weight.grad) for name, weight in model.named_parameters()}

    assert_same(gradients(True), gradients(False))
