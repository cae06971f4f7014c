"""Nothing hangs: an exception, a mismatch, or a lost rank ends in an error on every rank."""

import functools
import os
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
from programs import Net, llama, llama_lora, non_reentrant, reentrant
from ranks import Pool, on_ranks, rank, world_size
from reference import (
    WIDTH,
    Program,
    Tower,
    assert_same,
    assert_trains_alike,
    average_gradients,
    batch,
    build,
    mlp,
    seed,
    squared,
    used,
)
from torch import nn

import functional_fsdp as ff


class Trap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, spring):
        ctx.spring = spring
        spring("call")
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.spring("backward")
        return grad, None


def trapped(spring, run=lambda block, x: block(x)):
    """A tower that calls `spring(where)` half way up, and half way down."""
    model = build(Tower)
    model.run = lambda block, x: run(lambda x: block(Trap.apply(x, spring) if block is model.blocks[2] else x), x)
    return model


def expected_gradients():
    model = build(Tower)
    seed(0)
    squared(model).backward()
    return average_gradients(model)


RUNS = {"plain": lambda block, x: block(x), "reentrant": reentrant, "non-reentrant": non_reentrant}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    ("where", "by_grad"), [("call", True), ("loss", True), ("backward", True), ("call", False), ("backward", False)]
)
@on_ranks(1, 3)
def test_an_exception_is_raised_everywhere_and_the_retry_is_right(where, by_grad, run):
    armed = []

    def spring(here):
        if here in armed and rank() == world_size() - 1:
            raise torch.OutOfMemoryError("no room for this")

    def loss(params):
        seed(0)
        out = shard_fn(params, batch())
        spring("loss")
        return out.square().mean()

    def gradients():
        if by_grad:
            return used(ff.grad(loss)(params))
        leaves = {name: leaf.detach().requires_grad_() for name, leaf in params.items()}
        loss(params | leaves).backward()
        return {name: leaf.grad for name, leaf in leaves.items()}

    model = trapped(spring, RUNS[run])
    weights, want = list(model.parameters()), expected_gradients()
    shard_fn = ff.shard(model)
    params = shard_fn.init()
    for _ in range(2):  # Without a plan, and with one.
        armed.append(where)
        with pytest.raises(torch.OutOfMemoryError, match="no room for this") as caught:
            gradients()
        assert world_size() == 1 or f"rank {world_size() - 1}" in str(caught.value)
        assert all(
            now is old and type(now) is nn.Parameter for now, old in zip(model.parameters(), weights, strict=True)
        )
        armed.clear()
        assert_same(gradients(), want)


@on_ranks(3)
def test_a_model_that_swallows_another_ranks_error_still_gets_it():
    def loss(model):
        if rank() == 0:
            raise KeyError("pixel_values")
        for _ in range(3):
            try:
                squared(model)
            except KeyError:
                continue

    shard_fn = ff.shard(Tower())
    params = shard_fn.init()
    with pytest.raises(KeyError, match="pixel_values"):
        shard_fn.method(loss)(params)
    assert shard_fn(params, batch()).shape == (4, 5)


@on_ranks(3)
def test_running_out_of_memory_while_gathering():
    shard_fn = ff.shard(build(Tower))
    params, want = shard_fn.init(), expected_gradients()
    transport, calls = params._world.wire.near, []

    def start_gather(tables):
        calls.append(None)
        if len(calls) == 3 and rank() == 1:
            raise torch.OutOfMemoryError("no room for a unit")
        return type(transport).start_gather(transport, tables)

    transport.start_gather = start_gather
    with pytest.raises(torch.OutOfMemoryError, match="no room for a unit"):
        ff.grad(shard_fn.method(squared))(params)
    del transport.start_gather
    seed(0)
    assert_same(used(ff.grad(shard_fn.method(squared))(params)), want)


@pytest.mark.parametrize("what", ["export", "metrics", "method", "params", "skipped step", "no backward", "a leaf"])
@on_ranks(3)
def test_different_calls_are_an_error_that_says_who_did_what(what):
    shard_fn = ff.shard(build(Tower))
    params, other = shard_fn.init(), shard_fn.init()
    optimizer = ff.optimizer(torch.optim.SGD, lr=0.1)
    stepped, _ = optimizer.step(params, params, optimizer.init(params))
    train = ff.grad(shard_fn.method(squared))
    tracked = params | {name: leaf.detach().requires_grad_() for name, leaf in params.items()}
    usual, odd, words = {
        "export": (lambda: train(params), lambda: ff.full_state_dict(params), "full_state_dict"),
        "metrics": (lambda: train(params), lambda: ff.all_mean(1.0), "all_mean"),
        "method": (lambda: train(params), lambda: shard_fn.method("features")(params, batch()), r".*Tower\.features"),
        "params": (lambda: train(params), lambda: train(other), "grad > the call squared .* with Params #"),
        "skipped step": (lambda: train(stepped), lambda: train(params), "grad > the call squared .* with Params #"),
        "no backward": (
            lambda: shard_fn(tracked, batch()).sum().backward(),
            lambda: [shard_fn(tracked, batch()) for _ in range(2)],
            r"the call Tower\.forward",
        ),
        "a leaf": (lambda: train(params), lambda: params["head.bias"].norm().item(), "the collective allreduce"),
    }[what]
    with pytest.raises(ff.RankError, match=rf"rank 0, rank 2: .*test_faults.py:\d+\n  rank 1: {words}"):
        odd() if rank() == 1 else usual()
    want = expected_gradients()
    seed(0)
    assert_same(used(train(params)), want)


@on_ranks(3)
def test_a_gradient_that_is_not_finite_names_the_weight_and_the_rank():
    shard_fn = ff.shard(Tower(), check_finite=True)
    params = shard_fn.init()

    def loss(model, is_bad):
        return squared(model) + (model.blocks[1][2].bias * (float("inf") if is_bad else 0)).sum()

    with pytest.raises(FloatingPointError, match=r"blocks\.1\.2\.bias is not finite") as caught:
        ff.grad(shard_fn.method(loss))(params, rank() == 2)
    assert "rank 2" in str(caught.value)
    assert all(grad.isfinite().all() for grad in used(ff.grad(shard_fn.method(loss))(params, False)).values())


@on_ranks(3)
def test_a_rank_serves_a_call_whose_output_it_dropped():
    shard_fn = ff.shard(model := build(Tower))
    params = shard_fn.init()
    leaves = [leaf.requires_grad_() for leaf in params.values()]

    def loss(first, second):
        seed(0)
        kept = [squared(first), squared(second)]
        return sum(kept[:1] if rank() == 1 else kept)

    with pytest.raises(ff.RankError, match="which rank 1 freed"):  # It dropped that call's Params too.
        loss(functools.partial(shard_fn, params), lambda x: shard_fn(params | {}, x)).backward()
    for leaf in leaves:
        leaf.grad = None
    loss(*[functools.partial(shard_fn, params)] * 2).backward()
    loss(model, model).backward()
    assert_same({name: leaf.grad for name, leaf in params.items()}, average_gradients(model))


# ---- Fences


class SyncNorm(nn.Module):
    """`nn.SyncBatchNorm` needs a GPU, and has the same collectives: one in forward, and one in backward."""

    def forward(self, x):
        moments = collectives.all_reduce(torch.stack([x.mean(0), x.square().mean(0)])) / world_size()
        return (x - moments[0]) / (moments[1] - moments[0] ** 2 + 0.1).sqrt()


def with_sync_norm(norm):
    def forward(net, x, step):
        for index, block in enumerate(net.blocks):
            x = net.norms[index](x + block(x) if (index + rank() + step) % 3 else x)
        return x

    members = {name: nn.ModuleList(make() for _ in range(4)) for name, make in (("blocks", mlp), ("norms", norm))}
    model = Net(lambda net, x, step: forward(net, net.stem(x), step), stem=mlp(), **members)
    return Program(model, lambda model, step: model(batch(), step).sin().mean(), only_calls=True, tolerance=1e-4)


def contrastive():
    def loss(model, step):
        mine = model(batch(), [index for index in range(4) if (index + rank() + step) % 2])
        everyone = torch.cat(collectives.all_gather(mine))
        return (mine @ everyone.T).logsumexp(1).mean() + model(batch(), [rank()]).mean()

    return Program(Tower(), loss, only_calls=True)


@on_ranks(2, 3)
def test_the_models_own_collectives_are_fences():
    assert_trains_alike(functools.partial(with_sync_norm, SyncNorm))
    assert_trains_alike(contrastive)


@on_ranks(2, cuda=True)
def test_sync_batch_norm():
    assert_trains_alike(functools.partial(with_sync_norm, lambda: nn.SyncBatchNorm(WIDTH)))


@on_ranks(3)
def test_fence_by_name():
    backend = dist.group.WORLD._get_backend(
        torch.device("cpu")
    )  # As another library would, it bypasses the dispatcher.

    def loss(model, step):
        features = model.features(batch(), range(rank(), 4))
        count = torch.tensor([float(rank())])
        with ff.fence():
            backend.allreduce([count]).wait()
        return model.head(features).square().mean() * count[0]

    assert_trains_alike(lambda: Program(Tower(), loss))


@on_ranks(3)
def test_a_fence_that_one_rank_misses_is_an_error():
    shard_fn = ff.shard(Tower())
    with pytest.raises(ff.RankError, match=r"rank 0: .*the collective allreduce(.|\n)*the end of the call"):
        shard_fn.method(lambda model: rank() or dist.all_reduce(torch.ones(1)))(shard_fn.init())


# ---- Ranks with different amounts of work


@on_ranks(3)
def test_generate_on_one_rank():
    model, prompt = build(llama).eval(), torch.tensor([[3, 4, 5]])
    shard_fn = ff.shard(model)
    tokens = shard_fn.method("generate", ranks=[0])(shard_fn.init(), prompt, max_new_tokens=6)
    assert torch.equal(tokens, model.generate(prompt, max_new_tokens=6)) if rank() == 0 else tokens is None


@on_ranks(2)
def test_peft_generates_and_merges():
    model, prompt = build(llama_lora).model.eval(), torch.tensor([[3, 4, 5]])
    tokens, logits = model.generate(prompt, max_new_tokens=4), model(prompt).logits
    shard_fn = ff.shard(model)
    params = shard_fn.init(donate=True)
    assert torch.equal(shard_fn.method("generate")(params, prompt, max_new_tokens=4), tokens)
    _, merged = ff.with_state(shard_fn.method("merge_and_unload"))(params)
    assert not any("lora" in name for name, _ in model.named_parameters())
    torch.testing.assert_close(shard_fn(merged, prompt).logits, logits, rtol=1e-4, atol=1e-4)


@on_ranks(3)
def test_evaluation_with_uneven_batch_counts():
    def evaluate(model, batches):
        return sum(model(x).sum() for x in batches), len(batches)

    model, batches = build(Tower), [[batch() for _ in range(3 * other)] for other in range(3)]
    shard_fn = ff.shard(model)
    with torch.inference_mode():
        total, count = ff.all_sum(shard_fn.method(evaluate)(shard_fn.init(), batches[rank()]))
    torch.testing.assert_close(total, evaluate(model, batches[1] + batches[2])[0])
    assert count == 9


# ---- Ranks that are gone


def until_lost(culprit, how, where):
    def spring(here):
        if here == where and rank() == culprit and steps:
            {
                "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "stalled": lambda: time.sleep(60),
                "in a barrier": dist.barrier,
                "finished": lambda: (dist.destroy_process_group(), time.sleep(60)),
            }[how]()

    shard_fn, steps = ff.shard(trapped(spring), timeout=2 if how == "stalled" else 100), []
    params = shard_fn.init()
    with pytest.raises(ff.RankLost) as caught:
        for step in range(3):
            spring("between")
            ff.grad(shard_fn.method(squared))(params)
            steps.append(step)
    with pytest.raises(ff.RankLost):
        ff.all_sum(1)
    return str(caught.value)


@pytest.mark.parametrize(
    ("how", "where", "words"),
    [
        ("killed", "backward", "rank 2 died or exited"),
        ("finished", "between", "rank 2 died or exited"),
        ("stalled", "call", "timed out after 2 s: rank 2 is at test_faults.py"),
        ("in a barrier", "between", "rank 2 is in torch.distributed's barrier at test_faults.py"),
    ],
)
def test_an_absent_rank_is_named(how, where, words):
    with Pool(4) as pool:
        messages = pool.run(until_lost, may_die=[2], culprit=2, how=how, where=where)
    assert all(words in messages[survivor] for survivor in (0, 1, 3)), messages


def slow_but_present():
    """Rank 1 is slow in a call. Then rank 0 is left waiting for data while rank 1 is already at a barrier."""
    shard_fn = ff.shard(Tower())
    params = shard_fn.init()
    shard_fn.method(lambda model: time.sleep(4 * rank()))(params)
    if rank() == 0:
        with params._world.watch:
            time.sleep(4)
    dist.barrier()
    return ff.all_sum(1).item()


def test_a_slow_rank_is_not_taken_for_a_lost_one():
    with Pool(2) as pool:
        assert pool.run(slow_but_present) == {0: 2, 1: 2}


def in_a_second_group(folder):
    old = ff.shard(Tower()).init()
    place = {"rank": rank(), "world_size": world_size()}
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder}/store", **place)
    assert_trains_alike(lambda: Program(Tower()), by_grad=(True,))
    with pytest.raises(ValueError, match="started again"):
        ff.shard(Tower())(old, batch())
    return ff.all_sum(1).item()


def test_the_process_group_can_be_started_again(tmp_path):
    with Pool(2) as pool:
        assert pool.run(in_a_second_group, folder=tmp_path) == {0: 2, 1: 2}


def as_rank_0_of_8():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    shard_fn = ff.shard(nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))))
    grads = ff.grad(lambda params: shard_fn(params, torch.ones(16)).sum())(shard_fn.init())
    return tuple(grads["0.weight"].to_local().shape)


def test_one_process_can_play_a_rank_of_many():
    with Pool(1) as pool:
        assert pool.run(as_rank_0_of_8) == {0: (2, 16)}


def test_the_rank_that_holds_the_store_is_named():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Pool(3, init_method=f"tcp://127.0.0.1:{port}") as pool:
        messages = pool.run(until_lost, may_die=[0], culprit=0, how="killed", where="call")
    assert all("rank 0 has died" in messages[survivor] for survivor in (1, 2)), messages
