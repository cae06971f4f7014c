"""Whether a run fits, and the alternatives that `explain` offers when it does not."""

import math

import pytest
import torch
from torch import nn

from tests.explain.runs import decoder, explain, text
from tests.harness.ranks import device, on_ranks

GiB = 2**30
SINGLES = [
    {"keep": 0},
    {"compute_dtype": torch.bfloat16},
    {"remat": "selective"},
    {"remat": True},
    {"microbatches": 2},
    {"prefetch": 0},
    {"offload": True},
    {"ranks": 4},
]


def blocks():
    with torch.device("meta"):
        return nn.Sequential(*(nn.Sequential(nn.Linear(4096, 4096), nn.GELU(), nn.Tanh()) for _ in range(8)))


def run(rows, **options):
    return explain(blocks(), **{"batch": torch.empty(4, rows, 4096, device="meta")} | options)


def test_the_verdict_turns_at_the_margin():
    said = run(16)
    assert said.fits is None and "fit" not in str(said)
    exact = run(16, capacity=said.memory + 100, margin=100)
    assert exact.fits and not exact.alternatives and "0 B to spare" in str(exact)
    assert run(16, capacity=said.memory + 99, margin=100).fits is False
    usual = run(16, capacity=80 * GiB)
    assert usual.margin == pytest.approx(8.4 * GiB) and "leaves 8.4 GiB for CUDA's context" in str(usual)


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("rows", [16, 2048])
def test_each_single_change_that_fits_is_offered_in_order(rows):
    given = {"keep": math.inf}
    capacity = 0.97 * run(rows, **given).memory
    said = run(rows, capacity=capacity, margin=0, **given)
    counted = [(single, run(rows, **given | single).memory) for single in SINGLES]
    fitting = [(single, memory) for single, memory in counted if memory <= capacity]
    assert len(fitting) > 2 and said.alternatives == fitting


def test_changes_are_combined_and_none_is_needless():
    options = {"capacity": 2 * GiB, "margin": 0}
    said = run(8192, **options)
    combined = said.alternatives[0].options
    assert len(combined) > 1 and all(run(8192, **options | it.options).memory == it.memory for it in said.alternatives)
    for name in combined:
        assert run(8192, **{key: value for key, value in combined.items() if key != name}).memory > 2 * GiB


def test_it_says_when_nothing_fits():
    said = run(2**20, capacity=16 * GiB)
    assert said.fits is False and not said.alternatives and "No option makes it fit" in str(said)


def test_replicas_can_become_shards():
    said = run(16, ranks=(4, 2), capacity=0.6 * run(16, ranks=(4, 2)).memory, margin=0)
    assert {"ranks": 8} in [it.options for it in said.alternatives]


def test_remat_is_offered_without_the_cache_that_would_break_it():
    model, options = decoder(use_cache=True, num_hidden_layers=2), {"batch": text(1, 256, is_padded=True)}
    said = explain(model, capacity=0.8 * explain(model, **options).memory, margin=0, **options)
    (remat,) = [it for it in said.alternatives if it.options.get("remat") is True]
    assert "remat=True, use_cache=False" in str(said) and explain(model, **remat.options).memory == remat.memory
    with pytest.raises(ValueError, match="use_cache=False"):
        explain(model, remat=True, **options)


def test_an_option_that_cannot_be_tried_is_named():
    said = explain(nn.Linear(64, 64), batch=torch.ones(1, 4096, 64), capacity=2**20, margin=0)
    assert any(note.startswith("remat could not be tried") for note in said.notes)


def test_under_offload_the_state_is_on_the_host():
    for options in ({}, {"batch": None}):
        plain, offloaded = run(16, **options), run(16, offload=True, **options)
        assert offloaded.shards == plain.shards and offloaded.memory < plain.memory - plain.optimizer
        assert "Host memory per rank" in str(offloaded)


@on_ranks(1)
def test_a_gpu_is_asked_for_its_memory():
    if device() == "cuda":
        assert run(16, capacity="cuda:0").capacity == torch.cuda.get_device_properties(0).total_memory
    else:
        with pytest.raises(ValueError, match="capacity"):
            run(16, capacity=torch.device("cpu"))
