"""Activation checkpointing as an option of `shard`."""

import dataclasses

import pytest
import torch
from programs import PROGRAMS
from ranks import on_ranks
from reference import WIDTH, Program, Tower, assert_same, assert_trains_alike, seed, squared, used
from test_memory import WIDE, Deep
from torch import nn

import functional_fsdp as ff
from benchmarks.meters import peak_bytes

CHOICES = {"all": True, "selective": "selective", "by name": lambda name, module: name.endswith(".1")}


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("name", ["batch_norm", "spectral_norm", "transformer_encoder", "expert_per_rank"])
@on_ranks(3)
def test_the_numbers_are_those_without_it(name, choice):
    assert_trains_alike(lambda: dataclasses.replace(PROGRAMS[name](), options={"remat": CHOICES[choice]}), (True,))


class ByKeyword(nn.Sequential):
    def forward(self, *, x):
        return super().forward(x)


def dropping():
    return ByKeyword(nn.Linear(WIDTH, WIDTH), nn.Dropout(), nn.Linear(WIDTH, WIDTH))


@pytest.mark.parametrize(
    "options", [{"remat": True}, {"remat": "selective"}, {"remat": True, "offload": True}], ids=str
)
@pytest.mark.every_case
@on_ranks(2)
def test_dropout_is_replayed_in_a_block_that_gets_only_keywords(options):
    assert_trains_alike(lambda: Program(Tower(dropping, run=lambda block, x: block(x=x)), options=options), (True,))


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.every_case
@on_ranks(2)
def test_the_transform_replays_dropout_in_a_function_without_tensors_on_the_device(offload):
    shard_fn = ff.shard(Tower(dropping, run=lambda block, x: block(x=x)), offload=offload)
    params, loss, grads = shard_fn.init(), shard_fn.method(squared), []
    for fn in (loss, ff.remat(loss), shard_fn.method(lambda model: ff.remat(lambda: squared(model))())):
        seed(0)
        grads.append(used(ff.grad(fn)(params)))
    assert_same(grads[1], grads[0])
    assert_same(grads[2], grads[0])


@on_ranks(2)
def test_it_saves_activations_and_costs_no_gather():
    def cost(remat):
        model = Deep()
        for block in model.blocks:
            block.extend([nn.Tanh(), nn.Tanh(), nn.Tanh()])
        shard_fn, x = ff.shard(model, remat=remat), torch.randn(1024, WIDE)
        params, step = shard_fn.init(), ff.grad(shard_fn)
        peak = peak_bytes(lambda: step(params, x), shard_fn.device)
        before = params._world.watch.counters.bytes_sent
        step(params, x)
        return peak, params._world.watch.counters.bytes_sent - before

    (plain, sent), (selective, sent_selective), (whole, sent_whole) = map(cost, (False, "selective", True))
    assert whole < 0.6 * selective < 0.6 * plain and max(sent_selective, sent_whole) <= sent


@on_ranks(1)
def test_the_model_is_left_as_it_was():
    shard_fn = ff.shard(model := Tower(), remat=True)
    ff.grad(shard_fn.method(squared))(shard_fn.init())
    assert all(block._compiled_call_impl is None for block in model.blocks)
