"""Shards and optimizer state on the host. On the CPU the same copies are made, from host memory to host memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import functional_fsdp as ff
from tests.harness.programs import PROGRAMS
from tests.harness.ranks import BOTH, on_ranks
from tests.harness.reference import Tower, assert_same, assert_trains_alike, batch, build, seed, squared, with_options


@pytest.mark.sample(cpu=3)
@pytest.mark.parametrize("name", PROGRAMS)
@on_ranks(3)
def test_programs_train_alike(name):
    assert_trains_alike(with_options(PROGRAMS[name], offload=True), by_grad=(True,))


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("reduce_once", [False, True])
@on_ranks(1, 3, device=BOTH)
def test_clipping_optimizers_and_checkpoints(tmp_path, reduce_once):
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
            ff.save(tmp_path / str(offload), (params, state))
            params, state = ff.load(tmp_path / str(offload), (params, state), donate=True)
            norms.append(norm.cpu())
        if offload:
            held = [params["head.weight"], grads["head.weight"], state.leaves["head.weight"]["exp_avg"]]
            assert all(tensor.to_local().is_cpu for tensor in held)
        return ff.full_state_dict(params) | {"norms": torch.stack(norms)}

    assert_same(train(offload=True), train(offload=False), tolerance=1e-3 if torch.cuda.is_available() else 0)


@pytest.mark.every_case
@on_ranks(2, device="cuda")
def test_what_a_checkpoint_writes_to_a_buffer_in_backward_reaches_the_host():
    assert_trains_alike(with_options(PROGRAMS["batch_norm_recomputed"], offload=True), by_grad=(True,))


@pytest.mark.every_case
@on_ranks(2, device="cuda")
def test_shards_stay_pinned(tmp_path):
    shard_fn, optimizer = ff.shard(Tower(), offload=True), ff.optimizer(torch.optim.AdamW)
    params = shard_fn.init()
    ff.save(tmp_path, params)
    grads = ff.grad(shard_fn.method(squared))(params)
    for donate in (False, True):
        loaded = ff.load(tmp_path, shard_fn.init(), donate=donate)
        stepped, _ = optimizer.step(shard_fn.init(), grads, optimizer.init(params), donate=donate)
        assert all(leaf.to_local().is_pinned() for it in (params, loaded, stepped) for leaf in it.values())


@pytest.mark.every_case
@on_ranks(2, device="cuda")
def test_uploads_and_downloads_have_a_stream_each_and_pinned_memory():
    shard_fn, copies = ff.shard(Tower(), offload=True), set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.copy_.default and args[0].device != args[1].device:
                is_pinned = args[0].is_pinned() or args[1].is_pinned()
                copies.add((args[0].device.type, torch.cuda.current_stream(), is_pinned))
            return NotImplemented if set(types) - {torch.Tensor} else op(*args, **kwargs or {})

    params = shard_fn.init().copy()
    with Spy():
        ff.grad(shard_fn.method(squared))(params)
    assert sorted((target, is_pinned) for target, _, is_pinned in copies) == [("cpu", True), ("cuda", True)]
    assert len({torch.cuda.current_stream(), *(stream for _, stream, _ in copies)}) == 3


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
