"""Checkpoints of every kind inside one another, inside a call and around it, on ranks that take different paths."""

import functools
import itertools

import pytest
import torch
from torch import nn

import functional_fsdp as ff
from functional_fsdp import _torch
from tests.harness.programs import non_reentrant, reentrant
from tests.harness.ranks import EXHAUSTIVE, on_ranks, rank
from tests.harness.reference import WIDTH, assert_same, average_gradients, batch, build, mlp, seed, whole

KINDS = {
    "-": lambda fn, x: fn(x),
    "R": reentrant,
    "N": non_reentrant,
    "F": lambda fn, x: ff.remat(fn)(x),
}
NESTINGS = ["".join(kinds) for kinds in itertools.product(KINDS, repeat=3)]
AROUND = [("".join(kinds), inner) for kinds in itertools.product(KINDS, repeat=2) for inner in ("RRR", "-NR", "F-F")]
if not EXHAUSTIVE:
    NESTINGS, AROUND = ["RRR", "NRF", "FRN", "F-F"], [("RR", "RRR"), ("NR", "-NR"), ("FF", "F-F")]


class Block(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.up, self.run = nn.Linear(WIDTH, 7), run
        self.down = nn.Sequential(nn.Tanh(), nn.BatchNorm1d(7), nn.Dropout(0.2), nn.Linear(7, WIDTH))

    def forward(self, x):
        return x + self.run(self.down, self.up(x))


class Nested(nn.Module):
    """One kind of checkpoint goes around all blocks, one around each, and one around a part of each."""

    def __init__(self, nesting):
        super().__init__()
        self.outer, self.middle, inner = (KINDS[kind] for kind in nesting)
        self.blocks = nn.ModuleList(Block(inner) for _ in range(3))
        self.head = nn.Linear(WIDTH, WIDTH)

    def features(self, x):
        """Under `adopt` its call opens inside the checkpoints, at the first weight."""

        def blocks(x):
            for index in [(0, 1, 2), (2, 1, 1), (1,)][rank()]:
                x = self.middle(self.blocks[index], x)
            return x

        return self.outer(blocks, x)

    def forward(self, x):
        return self.head(self.features(x))


def loss_of(call, around):
    seed(0)
    x = batch().requires_grad_()

    def twice(x):
        return call(KINDS[around[1]](call, x).tanh())

    return KINDS[around[0]](twice, x).square().mean()


def check(nesting, remat, method="forward", around="--"):
    plain, model = build(lambda: Nested("---")), build(lambda: Nested(nesting))
    loss_of(getattr(plain, method), "--").backward()
    want = average_gradients(plain)
    shard_fn = ff.shard(model, remat=remat)
    params = shard_fn.init()
    leaves = {name: leaf.requires_grad_() for name, leaf in params.trainable().items()}
    call = functools.partial(ff.with_state(shard_fn.method(method)), params)
    loss_of(lambda x: call(x)[0], around).backward()
    assert_same({name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}, want)
    ff.adopt(model, remat=remat)
    loss_of(getattr(model, method), around).backward()
    assert_same({name: whole(it.grad) for name, it in model.named_parameters() if it.grad is not None}, want)
    if set(nesting + around) <= set("F-"):  # PyTorch's own checkpoints update buffers again.
        assert_same(dict(model.named_buffers()), dict(plain.named_buffers()))


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("nesting", NESTINGS)
@on_ranks(3)
def test_inside_a_call(nesting):
    check(nesting, remat=True)
    check(nesting, remat=False, method="features")


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize(("around", "nesting"), AROUND)
@on_ranks(3)
def test_around_calls(around, nesting):
    check(nesting, remat=True, around=around)


@pytest.mark.every_case
@on_ranks(2, device="cuda")
def test_a_number_from_the_devices_thread_is_not_taken_for_one_of_the_callers():
    """Each recomputation is a call that the device's thread makes, and its nodes get the next checkpoint's number."""
    plain, model = build(mlp), build(mlp)
    adopted = ff.adopt(model)
    x, count = batch().requires_grad_(), []
    probe = x * 1
    probe.register_hook(lambda _: count.append(_torch.next_node_number()))
    probe.sum().backward()

    def catch_up(number, _):
        with torch.enable_grad():
            while _torch.next_node_number() < number - 2:
                x * 1

    while _torch.next_node_number() < count[0] + 8:
        x * 1
    first = reentrant(model, x)
    out = reentrant(model, first)
    out.register_hook(functools.partial(catch_up, _torch.node_number(first.grad_fn)))
    out = model(out).square().mean()  # This call keeps the pass open, and so each recomputation stays bound.
    calls = adopted.params._world.coordinator.newest
    out.backward()
    assert adopted.params._world.coordinator.newest == calls + 2
    plain(plain(plain(x))).square().mean().backward()
    assert_same({name: weight.grad for name, weight in model.named_parameters()}, average_gradients(plain))
