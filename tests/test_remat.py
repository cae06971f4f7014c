"""Activation checkpointing as an option of `shard`."""

import dataclasses

import pytest
import torch
from programs import PROGRAMS
from ranks import on_ranks
from reference import Tower, assert_trains_alike, squared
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
