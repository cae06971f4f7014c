"""`explain` against measured runs."""

import contextlib
import io
import math
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import functional_fsdp as ff
from benchmarks.meters import peak_bytes
from examples.explain import table
from tests.harness.hosts import bytes_crossing, on_hosts
from tests.harness.ranks import device, on_ranks, rank

CASES = {
    "plain": {},
    "bfloat16": {"compute_dtype": torch.bfloat16},
    "tied": {"tied": True},
    "half frozen": {"frozen": 3},
    "all kept": {"keep": math.inf},
    "some kept, deep prefetch": {"keep": 2**23, "prefetch": 2**23},
}


def llama(tied=False, frozen=0):
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 6}
    model = LlamaForCausalLM(LlamaConfig(**shape, vocab_size=4001, tie_word_embeddings=tied, use_cache=False))
    for module in [model.model.embed_tokens, *model.model.layers[:frozen]] if frozen else ():
        module.requires_grad_(False)
    return model


def compare(ranks, per_host, tied=False, frozen=0, **options):
    with torch.device("meta"), contextlib.redirect_stdout(io.StringIO()):
        said = ff.explain(llama(tied, frozen), ranks=ranks, ranks_per_host=per_host, device=device(), **options)
    mesh = None if type(ranks) is int else init_device_mesh(device(), ranks, mesh_dim_names=("replicate", "shard"))
    shard_fn, tokens = ff.shard(llama(tied, frozen), mesh=mesh, **options), torch.ones(1, 2, dtype=torch.int64)
    optimizer, params = ff.optimizer(torch.optim.AdamW), shard_fn.init()
    step, state = ff.grad(shard_fn.method(lambda model: model(tokens, labels=tokens).loss)), optimizer.init(params)
    params, state = optimizer.step(params, step(params), state, donate=True)
    params._world.coordinator.cache.clear()  # Or freeing the last step's units would count against this one's.
    before = shard_fn.counters()
    peak = peak_bytes(lambda: step(params), shard_fn.device)
    spent = shard_fn.counters() - before
    if rank() == 0:
        moments = (value for leaf in state.leaves.values() for value in leaf.values() if value.ndim)
        assert said.shards == sum(leaf.to_local().nbytes for leaf in params.values())
        assert said.optimizer == sum(value.to_local().nbytes for value in moments)
        assert said.gradients + said.window == pytest.approx(peak, rel=0.1), (said, peak)
        assert (said.sent, said.between_hosts) == pytest.approx((spent.bytes_sent, spent.bytes_between_hosts), rel=0.1)
    return said, lambda: step(params)


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("case", CASES)
@on_ranks(2, 3)
def test_it_agrees_with_a_measured_run(case):
    compare(dist.get_world_size(), 8, **CASES[case])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [4, (2, 2)])
@on_hosts(2)
def test_it_agrees_with_the_link_between_two_hosts(shape):
    said, step = compare(shape, 2, compute_dtype=torch.bfloat16)
    assert bytes_crossing(step) == pytest.approx(4 * said.between_hosts, rel=0.1)


@pytest.mark.slow
def test_the_docs_show_todays_prediction():
    page = (Path(__file__).parents[2] / "docs/benchmarks.md").read_text()
    rows = list(table(["70B"], [64, (16, 256)]))
    assert len(rows) == 2 and all(row in page for row in rows), rows


def test_it_prints_the_units_and_leaves_everything_alone(capsys):
    with torch.device("meta"):
        model = llama()
    said = ff.explain(model, ranks=(2, 8))
    printed = capsys.readouterr().out
    assert re.search(r"model.layers.\* +6 x 655,872 values, 2.5 MiB", printed)
    assert "2 replicas of 8 shards" in printed and sum(unit.values for unit in said.units) == model.num_parameters()
    assert not dist.is_initialized() and all(weight.is_meta for weight in model.parameters())


@pytest.mark.parametrize(
    "options", [{"ranks": 0}, {"ranks": (2, 2, 2)}, {"ranks": 2**20}, {"ranks_per_host": 0}, {"device": "tpu"}]
)
def test_bad_input_names_its_cause(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ff.explain(torch.nn.Linear(2, 2), **{"ranks": 2} | options)
