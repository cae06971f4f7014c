"""Nothing hangs: an exception or a mismatch ends in an error on every rank."""

import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
from programs import Net, llama, llama_lora, non_reentrant, reentrant
from ranks import device, on_ranks, rank, world_size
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


@pytest.mark.every_case
@on_ranks(2)
def test_an_exception_in_backward_keeps_its_class_whichever_thread_sees_it_last():
    def spring(here):
        if here == "backward" and rank() == 0:
            raise torch.OutOfMemoryError("no room")

    ff.adopt(model := trapped(spring))
    for _ in range(60):
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            squared(model).backward()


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
    transport, calls = params._world.topology.within_host, []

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
        "a leaf": (lambda: train(params), lambda: params["head.bias"].norm().item(), "the collective allgather"),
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
    """`nn.SyncBatchNorm` needs CUDA, and has the same collectives: one in forward, and one in backward."""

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


@pytest.mark.every_case
@on_ranks(2, device="cuda")
def test_sync_batch_norm():
    assert_trains_alike(lambda: dataclasses.replace(with_sync_norm(lambda: nn.SyncBatchNorm(WIDTH)), only_calls=False))


@on_ranks(3)
def test_fence_by_name():
    backend = dist.group.WORLD._get_backend(torch.device(device()))  # It bypasses the dispatcher, as others would.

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
