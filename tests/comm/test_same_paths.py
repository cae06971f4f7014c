"""`same_paths=True` saves the handshakes, and a broken promise ends in an error, never in a wrong number."""

import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import functional_fsdp as ff
from tests.harness.programs import PROGRAMS
from tests.harness.ranks import Pool, on_ranks, rank
from tests.harness.reference import Tower, assert_same, assert_trains_alike, batch, build, seed, with_options


def train(loss, steps, **options):
    """Returns the weights, and each step's handshakes."""
    shard_fn = ff.shard(build(Tower), **options)
    optimizer, params = ff.optimizer(torch.optim.AdamW, lr=0.01), shard_fn.init()
    state, handshakes = optimizer.init(params), []
    for step in range(steps):
        seed(step)
        before = shard_fn.counters()
        value, grads = ff.value_and_grad(shard_fn.method(loss))(params, step)
        params, state = optimizer.step(params, ff.clip_by_global_norm(grads, 0.1)[0], state, donate=True)
        ff.all_mean(value)
        handshakes.append((shard_fn.counters() - before).handshakes)
    return ff.full_state_dict(params), handshakes


def with_a_fence(model, step):
    features = model.features(batch())
    dist.all_reduce(scale := features.detach().abs().mean())
    return model.head(features / scale).square().mean()


LOSSES = {
    "plain": lambda model, step: model(batch()).square().mean(),
    "a fence": with_a_fence,
    "all change path at once": lambda model, step: model(batch(), [0, 1, 2, 3] if step < 4 else [2, 0]).square().mean(),
}


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("keep", [0, float("inf")])
@pytest.mark.parametrize("name", LOSSES)
@on_ranks(2, 3)
def test_a_steady_step_has_no_handshake(name, keep):
    (got, few), (want, many) = (train(LOSSES[name], 11, same_paths=on, keep=keep) for on in (True, False))
    assert few[-1] == 0 < many[-1]
    assert_same(got, want, tolerance=0)


@on_ranks(3)
def test_ranks_that_never_agree_go_on_shaking_hands():
    def loss(model, step):
        return model(batch(), [rank()]).square().mean()

    assert_same(train(loss, 5, same_paths=True)[0], train(loss, 5)[0], tolerance=0)


@on_ranks(3)
def test_an_exception_on_all_ranks_leaves_them_in_step():
    def loss(model, step):
        out = model(batch())
        if step == 5:
            raise KeyError("on all")
        return out.square().mean()

    with pytest.raises(KeyError, match="on all"):
        train(loss, 6, same_paths=True)
    assert_same(train(loss, 5, same_paths=True)[0], train(loss, 5)[0], tolerance=0)


@pytest.mark.parametrize("by_grad", [True, False])
@on_ranks(2)
def test_a_promise_does_not_reach_another_model(by_grad):
    """The other model is called first, and its backward pass is the same on all ranks until it is not."""

    def run(**options):
        free, promised = ff.shard(build(Tower)), ff.shard(build(Tower), **options)
        both = free.init(), promised.init()

        def loss(both, step):
            outputs = free.method(lambda model, x: [block(x) for block in model.blocks])(both[0], batch())
            return outputs[rank() if step > 5 else 0].square().mean() + promised(both[1], batch()).square().mean()

        for step in range(8):
            seed(step)
            if by_grad:
                grads = ff.grad(loss)(both, step)
            else:
                leaves = [{name: leaf.detach().requires_grad_() for name, leaf in one.items()} for one in both]
                loss([one | new for one, new in zip(both, leaves, strict=True)], step).backward()
                grads = [{name: leaf.grad for name, leaf in new.items() if leaf.grad is not None} for new in leaves]
        return {f"{at} {name}": grad.full_tensor() for at, some in enumerate(grads) for name, grad in some.items()}

    assert_same(run(same_paths=True), run(), tolerance=0)


@on_ranks(2)
def test_a_teacher_without_a_promise_costs_only_its_own_handshakes():
    teacher, student = ff.shard(build(Tower)), ff.shard(build(Tower), same_paths=True)
    theirs, params = teacher.init(), student.init()
    for _ in range(6):
        with torch.no_grad():
            target = teacher(theirs, batch())
        before = student.counters()
        grads = ff.grad(lambda params, target: (student(params, batch()) - target).square().mean())(params, target)
        ff.global_norm(grads)
    assert (student.counters() - before).handshakes == 0


def break_the_promise(how):
    def loss(model, step):
        is_odd = step == 6 and rank() == 1
        if is_odd and how == "raises":
            raise KeyError("only here")
        return model(batch(), [0, 1, 3] if is_odd else None).square().mean()

    with pytest.raises(ff.RankLost if how == "skips" or rank() != 1 else KeyError) as caught:
        train(loss, 7, same_paths=True)
    return str(caught.value)


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize(("how", "words"), [("skips", "rank 1 took another"), ("raises", "only here")])
def test_a_broken_promise_is_an_error_on_every_rank(how, words):
    with Pool(3) as pool:
        messages = pool.run(break_the_promise, how=how)
    assert all(words in message for message in messages.values()), messages
    assert "same_paths" in messages[0]


@pytest.mark.sample(cpu=4)
@pytest.mark.parametrize("name", [name for name, make in PROGRAMS.items() if "rank()" not in inspect.getsource(make)])
@on_ranks(2)
def test_programs_on_one_path_train_alike(name):
    with mock.patch("tests.harness.reference.seed", torch.manual_seed):  # The same data, since a path may depend on it.
        assert_trains_alike(with_options(PROGRAMS[name], same_paths=True), by_grad=(True,))
