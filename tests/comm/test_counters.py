"""What a user can see of the communication."""

import torch

import functional_fsdp as ff
from tests.harness.programs import llama
from tests.harness.ranks import on_ranks


def step_of(shard_fn):
    return ff.grad(shard_fn.method(lambda model, tokens: model(tokens, labels=tokens).loss))


@on_ranks(2)
def test_the_profiler_names_each_units_gather_wait_and_reduction():
    shard_fn = ff.shard(llama())
    params = shard_fn.init()
    with torch.profiler.profile() as profile:
        step_of(shard_fn)(params, torch.ones(1, 4, dtype=torch.int64))
    names = {event.name for event in profile.events() if event.name.startswith("ff::")}
    units = "model.embed_tokens", "model.layers.0", "model.layers.1"
    assert names >= {f"ff::{doing} {unit}" for doing in ("gather", "wait", "reduce") for unit in units}, names


@on_ranks(3)
def test_counters_add_up_and_print():
    shard_fn = ff.shard(llama())
    params, tokens = shard_fn.init(), torch.ones(1, 4, dtype=torch.int64)
    readings = [(step_of(shard_fn)(params, tokens), shard_fn.counters())[1] for _ in range(4)]
    spent = readings[3] - readings[2]
    assert (spent.reductions, spent.handshakes, spent.negotiations, spent.bytes_between_hosts) == (4, 3, 0, 0)
    assert spent.bytes_sent > 0 and spent.seconds_waiting > 0
    assert f"in {spent.gathers} gathers and 4 reductions; 3 handshakes (0 to negotiate)" in str(spent)
