"""The same contract on NCCL: on several GPUs, or as several ranks on one. Skipped without a GPU."""

import pytest
import torch
from programs import PROGRAMS
from ranks import on_ranks
from reference import Program, Tower, assert_trains_alike, squared
from test_wire import KINDS, check_round_trip

import functional_fsdp as ff


@pytest.mark.parametrize("name", PROGRAMS)
@on_ranks(1, 2, 3, cuda=True)
def test_trains_as_the_unsharded_model_does(name):
    assert_trains_alike(PROGRAMS[name])


@pytest.mark.parametrize("direct_bytes", [0, 64, 2**20])
@pytest.mark.parametrize("kind", KINDS[1:])
@on_ranks(2, 3, cuda=True)
def test_round_trip(kind, direct_bytes):
    check_round_trip(kind, direct_bytes)


@on_ranks(2, cuda=True)
def test_blocks_on_a_side_stream():
    side = torch.cuda.Stream()

    def on_the_side(block, x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            out = block(x)
        torch.cuda.current_stream().wait_stream(side)
        return out

    assert_trains_alike(lambda: Program(Tower(run=on_the_side)))


@on_ranks(2, cuda=True)
def test_a_steady_step_does_not_wait_for_the_device():
    shard_fn = ff.shard(Tower(), compute_dtype=torch.bfloat16)
    optimizer, params = ff.optimizer(torch.optim.AdamW), shard_fn.init()
    state = optimizer.init(params)
    try:
        for mode in ("default", "default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            grads, norm = ff.clip_by_global_norm(ff.grad(shard_fn.method(squared))(params), 1.0)
            params, state = optimizer.step(params, grads, state, donate=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert norm.is_cuda and norm.isfinite()
