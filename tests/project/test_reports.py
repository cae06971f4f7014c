"""The reports that began the project. Each test compares with the unsharded model, and runs that report's example."""

import copy
import functools
import os
from unittest import mock

import torch

import functional_fsdp as ff
from examples import float32_export, late_wrappers, manual_backward, other_methods, retry_after_oom, sliced_sequential
from tests.harness.programs import PROGRAMS
from tests.harness.ranks import device, on_ranks, rank
from tests.harness.reference import (
    Program,
    Tower,
    assert_same,
    assert_trains_alike,
    average_gradients,
    batch,
    build,
    seed,
)


@on_ranks(2)
def test_unet_with_sliced_sequentials_and_its_own_checkpoint():
    assert_trains_alike(
        lambda: Program(
            sliced_sequential.UNet(), lambda model, _: sliced_sequential.denoising_loss(model, device()), True
        )
    )
    losses = sliced_sequential.main(steps=10)
    assert losses[-1] < 0.7 * losses[0]


@on_ranks(2)
def test_backward_and_optimizer_in_the_middle_of_a_step():
    model = build(Tower)
    shard_fn = ff.shard(copy.deepcopy(model))
    params, optimizer = shard_fn.init(), ff.optimizer(torch.optim.SGD, lr=0.05, momentum=0.9)
    state, plain = optimizer.init(params), torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for leaf in params.values():
        leaf.requires_grad_()
    for step in range(3):
        seed(step)
        params, state, (_, after) = manual_backward.training_step(shard_fn, optimizer, params, state, x := batch(), 1.0)
        plain.zero_grad()
        (model(x) - 1).square().mean().backward()
        average_gradients(model)
        plain.step()
        torch.testing.assert_close(after, ff.all_mean((model(x) - 1).square().mean().detach()))
    assert_same(ff.full_state_dict(params), model.state_dict())
    assert all(after < before for before, after in manual_backward.main(steps=2))


@on_ranks(2)
def test_forward_features_and_generate():
    def make(is_trainable):
        model = other_methods.Counter()
        model.backbone.requires_grad_(is_trainable)
        return Program(model, lambda model, _: model.loss(torch.tensor(model.generate(torch.tensor(1), 2 + rank()))))

    for is_trainable in (True, False):
        assert_trains_alike(functools.partial(make, is_trainable))
    assert other_methods.main() == [4, 5, 6, 7, 8]


@on_ranks(2)
def test_full_state_dict_after_late_checkpoint_wrappers():
    """pytorch#87837."""
    assert_trains_alike(PROGRAMS["wrapped_after_sharding"], by_grad=(True,))
    torch.set_default_device(None)
    assert late_wrappers.main() == (list(late_wrappers.make_model().state_dict()) if rank() == 0 else [])


@on_ranks(2)
def test_export_when_the_compute_dtype_is_float32():
    """Lightning#18277."""

    def make(autocast):
        loss = functools.partial(float32_export.loss, autocast=autocast)
        return Program(Tower(), lambda model, _: loss(model, batch()), options={"compute_dtype": torch.float32})

    for autocast in (None, torch.float16, torch.bfloat16):
        assert_trains_alike(functools.partial(make, autocast), by_grad=(True,))
    assert float32_export.main() == [{torch.float32}] * 3


@on_ranks(2)
def test_retry_after_out_of_memory():
    with mock.patch.dict(os.environ, RANK=str(rank())):
        assert retry_after_oom.main() == 8
