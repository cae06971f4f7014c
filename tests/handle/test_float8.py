"""torchao's float8 training, emulated, against the unsharded converted model."""

import copy
import dataclasses
import functools

import pytest
import torch
from torch import nn

import functional_fsdp as ff
from tests.harness.ranks import on_ranks
from tests.harness.reference import assert_same, average_gradients, seed, used


def converted(recipe, **changes):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16, bias=False)) for _ in range(2))
    model = nn.Sequential(*blocks)
    with torch.no_grad():  # So that the largest value of a shard, or of its part of a column, is not the whole's.
        model[0][0].weight.mul_(torch.linspace(0.1, 3, 32)[:, None])
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True, **changes)
    return convert_to_float8_training(model, config=config)


def squared(model, dtype=None):
    seed(0)
    return model(torch.randn(16, 16).to(dtype)).float().square().mean()


def reference(model, dtype=None):
    plain = copy.deepcopy(model).to(dtype)
    (loss := squared(plain, dtype)).backward()
    return {"loss": loss} | average_gradients(plain.float())


def loss_and_gradients(shard_fn):
    return ff.value_and_grad(lambda params: squared(functools.partial(shard_fn, params)))(shard_fn.init())


OPTIONS = [{}, {"compute_dtype": torch.bfloat16}, {"remat": True}]


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
@on_ranks(3)
def test_loss_and_gradients(recipe):
    for options in OPTIONS:
        model = converted(recipe)
        want = reference(model, options.get("compute_dtype"))
        shard_fn = ff.shard(model, **options)
        loss, grads = loss_and_gradients(shard_fn)
        assert_same({"loss": loss} | used(grads), want)
        ff.adopt(model, **options)
        (loss := squared(model)).backward()
        assert_same({"loss": loss} | {name: weight.grad for name, weight in model.named_parameters()}, want)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@on_ranks(2, device="cpu")
def test_compiled_blocks(recipe):
    want = reference(model := converted(recipe))
    shard_fn = ff.shard(model, compile={"backend": "aot_eager"})
    loss, grads = loss_and_gradients(shard_fn)
    assert_same({"loss": loss} | used(grads), want)


@on_ranks(1, device="cpu")
def test_float8_all_gather_is_refused():
    with pytest.raises(ValueError, match="enable_fsdp_float8_all_gather=False"):
        ff.shard(converted("tensorwise", enable_fsdp_float8_all_gather=True))
