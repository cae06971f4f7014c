"""A steady step never waits for the device, so the host can queue work ahead of it."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from torch import nn

import functional_fsdp as ff
from tests.gather.test_streams import Reading
from tests.harness.ranks import on_ranks, rank
from tests.harness.reference import WIDTH, Tower, batch, mlp

pytestmark = pytest.mark.every_case


@contextlib.contextmanager
def no_waits():
    """PyTorch's debug mode sees waits for a stream. The device seems always behind, so none is saved by luck."""

    def refuse(*args):
        raise AssertionError("the host waited for the device")

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.cuda.Event, "query", lambda event: False))
        stack.enter_context(mock.patch.object(torch.cuda.Event, "synchronize", refuse))
        stack.enter_context(mock.patch.object(torch.cuda, "synchronize", refuse))
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        yield


def steadily(step, warm_ups=2):
    for _ in range(warm_ups):
        step()
    with no_waits():
        return step()


MODELS = {
    "plain": Tower,
    "a pointer": lambda: Tower(lambda: Reading("data_ptr"), depth=12),
    "a storage": lambda: Tower(lambda: Reading("untyped_storage")),
    "frozen batch norm": lambda: Tower(lambda: nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH))).eval(),
}
OPTIONS = [{}, {"compute_dtype": torch.bfloat16, "remat": True}, {"keep": math.inf, "same_paths": True}]


@pytest.mark.sample(cuda=5)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("model", MODELS)
@on_ranks(2, device="cuda")
def test_a_step_with_accumulation_clipping_and_metrics(model, options):
    shard_fn, optimizer = ff.shard(MODELS[model](), **options), ff.optimizer(torch.optim.AdamW, lr=lambda step: 0.01)
    params = shard_fn.init()
    carried = [params, optimizer.init(params)]
    gradient = ff.accumulate(ff.value_and_grad(lambda params, x: shard_fn(params, x).float().square().mean()))

    def step():
        loss, grads = gradient(carried[0], [batch(), batch()])
        grads, norm = ff.clip_by_global_norm(grads, 1.0)
        carried[:] = optimizer.step(carried[0], grads, carried[1], donate=True)
        return ff.all_mean({"loss": loss, "norm": norm})

    assert all(value.is_cuda and value.isfinite() for value in steadily(step).values())


@on_ranks(2, device="cuda")
def test_a_step_with_state_and_a_loss_scale():
    shard_fn = ff.shard(MODELS["frozen batch norm"]().train(), compute_dtype=torch.float16)
    optimizer, params = ff.optimizer(torch.optim.AdamW), shard_fn.init()
    carried = [params, optimizer.init(params), ff.loss_scale(4.0)]

    def loss(params):
        out, params = ff.with_state(shard_fn)(params, batch())
        return carried[2].scale(out.square().mean()), params

    def step():
        grads, params = ff.grad(loss, has_aux=True)(carried[0])
        grads, skip, carried[2] = carried[2].unscale(grads)
        carried[:2] = optimizer.step(params, grads, carried[1], skip=skip)

    steadily(step)
    assert carried[0]["blocks.0.1.num_batches_tracked"] == 3


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2, device="cuda")
def test_an_ordinary_loop_on_an_adopted_model(fused):
    ff.adopt(model := MODELS["frozen batch norm"]().train())
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def step():
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return norm

    assert steadily(step) > 0


@on_ranks(3, device="cuda")
def test_numbers_are_summed_on_the_host_unless_a_rank_has_a_tensor():
    ff.shard(Tower())
    count, mixed = steadily(lambda: ff.all_sum([rank(), torch.ones(()) if rank() else 0]))
    assert (count.device.type, count.item(), mixed.device.type, mixed.item()) == ("cpu", 3, "cuda", 2)


@pytest.mark.parametrize("cls", ["AdamW", "RMSprop", "Muon"])
@pytest.mark.parametrize("skip", [False, True])
@on_ranks(2, device="cuda")
def test_a_step_that_one_rank_skips_with_a_bool(cls, skip):
    params = ff.shard(nn.Linear(4, 4, bias=False)).init()
    optimizer = ff.optimizer(getattr(torch.optim, cls))
    stepped, _ = steadily(lambda: optimizer.step(params, params, optimizer.init(params), skip=skip and rank() == 1))
    assert torch.equal(stepped["weight"], params["weight"]) == skip


@pytest.mark.sample(cuda=1)
@pytest.mark.parametrize("model", MODELS)
@on_ranks(2, device="cuda")
def test_jit_captures_and_replays(model):
    shard_fn, x = ff.shard(MODELS[model]()), batch()
    params, calls = shard_fn.init(), []
    eager = ff.grad(lambda params: calls.append(None) or shard_fn(params, x).sum())
    step = ff.jit(eager)
    got = steadily(lambda: step(params), warm_ups=5)
    assert len(calls) < 5
    torch.testing.assert_close(ff.full_state_dict(got), ff.full_state_dict(eager(params)))
