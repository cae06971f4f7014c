"""Shards and optimizer state on the host. On the CPU the same copies are made, from host memory to host memory."""

import pytest
import torch
from programs import PROGRAMS
from ranks import on_ranks
from reference import Tower, assert_same, assert_trains_alike, batch, build, seed, with_options

import functional_fsdp as ff


@pytest.mark.parametrize("name", PROGRAMS)
@on_ranks(3)
def test_programs_train_alike(name):
    assert_trains_alike(with_options(PROGRAMS[name], offload=True), by_grad=(True,))


def check_a_whole_run(folder, reduce_once):
    def train(offload):
        shard_fn = ff.shard(build(Tower), offload=offload, compute_dtype=torch.bfloat16)
        optimizer, params = ff.optimizer(torch.optim.AdamW, lr=0.01), shard_fn.init()
        loss = ff.grad(lambda params, x: shard_fn(params, x).float().square().mean())
        state, norms = optimizer.init(params), []
        for step in range(3):
            seed(step)
            grads = ff.accumulate(loss, reduce_once=reduce_once)(params, [batch(), batch()])
            grads, norm = ff.clip_by_global_norm(grads, 0.1)
            params, state = optimizer.step(params, grads, state, donate=True)
            ff.save(folder / str(offload), (params, state))
            params, state = ff.load(folder / str(offload), (params, state), donate=True)
            norms.append(norm.cpu())
        if offload:
            held = [params["head.weight"], grads["head.weight"], state.leaves["head.weight"]["exp_avg"]]
            assert all(tensor.to_local().is_cpu for tensor in held)
            assert held[0].to_local().is_pinned() == (shard_fn.device.type == "cuda")
        return ff.full_state_dict(params) | {"norms": torch.stack(norms)}

    assert_same(train(offload=True), train(offload=False), tolerance=1e-3 if torch.cuda.is_available() else 0)


@pytest.mark.parametrize("reduce_once", [False, True])
@on_ranks(1, 3)
def test_clipping_optimizers_and_checkpoints(tmp_path, reduce_once):
    check_a_whole_run(tmp_path, reduce_once)


@pytest.mark.parametrize("reduce_once", [False, True])
@on_ranks(1, 2, cuda=True)
def test_clipping_optimizers_and_checkpoints_beside_a_gpu(tmp_path, reduce_once):
    check_a_whole_run(tmp_path, reduce_once)


@on_ranks(2)
def test_a_unit_is_uploaded_two_ahead_and_gathered_one_ahead():
    shard_fn = ff.shard(build(Tower), offload=True)
    params, before = shard_fn.init(), shard_fn.counters()

    def after_two_units(model):
        model.features(batch(), [0])
        return shard_fn.counters() - before

    seen, sizes = shard_fn.method(after_two_units)(params), [42, 97, 97]
    assert seen.gathers == 4
    assert sum(sizes) * 2 <= seen.bytes_sent < (sum(sizes) + 97) * 2
