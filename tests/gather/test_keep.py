"""Spare memory buys fewer gathers, and a kept unit is never stale."""

import gc
import math

import pytest
import torch

import functional_fsdp as ff
from benchmarks.meters import peak_bytes
from tests.gather.test_memory import BLOCK, DEPTH, LOSSES, Deep, row
from tests.harness.programs import PROGRAMS
from tests.harness.ranks import on_ranks, rank
from tests.harness.reference import Tower, assert_same, assert_trains_alike, batch, build, squared, used, with_options


def gathers(shard_fn, run):
    """Once the plans have settled."""
    for _ in range(2):
        run()
    before = shard_fn.counters()
    run()
    return (shard_fn.counters() - before).gathers


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize(("keep", "each"), [(0, 2 * DEPTH - 2), (10 * BLOCK, DEPTH - 10 + DEPTH - 10), (math.inf, 0)])
@on_ranks(2)
def test_a_budget_lasts_from_forward_to_backward_and_across_microbatches(keep, each):
    shard_fn = ff.shard(Deep(), keep=keep)
    params, step = shard_fn.init(), ff.accumulate(ff.grad(lambda params, x: shard_fn(params, x)))
    one, three = (gathers(shard_fn, lambda n=n: step(params.copy(), [row()] * n)) for n in (1, 3))
    assert (three - one) / 2 == each
    assert one == 2 * DEPTH - max(2, min(DEPTH, keep / BLOCK))
    peak = peak_bytes(lambda: step(params.copy(), [row()]), shard_fn.device) / BLOCK
    assert peak <= DEPTH + 8 + min(DEPTH, keep / BLOCK)  # The copy and the gradient are half of the model each.


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize(("keep", "most"), [(18 * BLOCK, DEPTH + 5 * (DEPTH - 16)), (math.inf, DEPTH)])
@on_ranks(2)
def test_a_decoding_loop_gathers_only_what_does_not_fit(keep, most):
    shard_fn = ff.shard(Deep(), keep=keep)
    params, decode = shard_fn.init(), shard_fn.method(lambda model: [model(row()) for _ in range(6)])

    def by_hand(params):
        return [shard_fn(params, row()) for _ in range(6)]

    with torch.no_grad():
        assert DEPTH <= gathers(shard_fn, lambda: decode(params.copy())) <= most
        assert DEPTH <= gathers(shard_fn, lambda: by_hand(params.copy())) <= most


def fused_step(rows):
    weight = torch.nn.Parameter(rows.data)
    weight.grad = torch.ones_like(rows)
    torch.optim.SGD([weight], lr=0.1, fused=True).step()


EDITS = {
    "in place": lambda leaf: leaf.mul_(2),
    "through .data": lambda leaf: leaf.to_local().data.mul_(2),
    "on one rank": lambda leaf: leaf.to_local().data.mul_(1 + (rank() == 1)),
    "through NumPy": lambda leaf: (leaf.to_local().numpy() if leaf.is_cpu else leaf).__imul__(2),
    "by a foreach kernel": lambda leaf: torch._foreach_mul_([leaf], 2),
    "by a foreach kernel, through .data": lambda leaf: torch._foreach_mul_([leaf.data], 2),
    "by a foreach kernel, on the rows": lambda leaf: torch._foreach_mul_([leaf.to_local().data], 1 + (rank() == 1)),
    "by a fused kernel, on the rows": lambda leaf: fused_step(leaf.to_local()),
}


@pytest.mark.every_case
@pytest.mark.parametrize("edit", EDITS)
@on_ranks(3)
def test_a_kept_unit_is_never_stale(edit):
    model = build(Tower)
    keeping, other, plain = ff.shard(model, keep=math.inf), ff.shard(model, keep=math.inf), ff.shard(model)
    params, x = keeping.init(), batch()
    for _ in range(3):
        before = keeping(params, x)
        EDITS[edit](params["blocks.1.0.weight"])
        other(params, x)  # It sees the change first.
        assert torch.equal(keeping(params, x), plain(params, x)) and not torch.equal(before, plain(params, x))


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.every_case
@on_ranks(2)
def test_rows_that_the_user_holds_are_kept_until_they_change(offload):
    model = build(Tower)
    keeping, plain = ff.shard(model, keep=math.inf, offload=offload), ff.shard(model, offload=offload)
    params, x = keeping.init(), batch()
    rows = params["head.weight"].to_local().data
    assert gathers(keeping, lambda: keeping(params, x)) == 0
    torch._foreach_mul_([rows], 2)
    assert torch.equal(keeping(params, x), plain(params, x))


@on_ranks(2)
def test_two_sets_of_params_share_a_function():
    def gradients(keep):
        shard_fn = ff.shard(build(Tower), keep=keep)
        params, x = shard_fn.init(), batch()
        reference = ff.tree_map(lambda leaf: leaf / 2, params)
        step = ff.grad(lambda params: (shard_fn(params, x) - shard_fn(reference, x)).square().mean())
        return [used(step(params)) for _ in range(2)][1]

    assert_same(gradients(math.inf), gradients(0), tolerance=0)


@on_ranks(1, 2)
def test_kept_units_go_when_their_params_go():
    shard_fn = ff.shard(Tower(), keep=math.inf)
    optimizer, params = ff.optimizer(torch.optim.SGD, lr=0.1), shard_fn.init()
    state, units = optimizer.init(params), shard_fn._kept_units.cache._units
    gc.disable()
    try:
        for _ in range(3):
            params, state = optimizer.step(params, ff.grad(shard_fn.method(squared))(params), state, donate=True)
            assert len(units) == len(shard_fn._units)
        del params
        assert not units
    finally:
        gc.enable()


@on_ranks(2)
def test_an_adopted_model_keeps_units_until_its_optimizer_steps():
    def train(keep):
        model = build(Tower)
        adopted = ff.adopt(model, keep=keep)
        optimizer, before = torch.optim.AdamW(model.parameters(), fused=True), adopted._adopter.shard_fn.counters()
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(3):
                squared(model).backward()
            optimizer.step()
        return (adopted._adopter.shard_fn.counters() - before).gathers, adopted.release().state_dict()

    (count, got), (_, want) = train(math.inf), train(0)
    assert count == 3 * 6
    assert_same(got, want, tolerance=0)


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("blocks", [0, 1, 5])
@on_ranks(2)
def test_prefetch_is_in_bytes(blocks):
    shard_fn = ff.shard(Deep(), prefetch=blocks * BLOCK)
    params, before = shard_fn.init(), shard_fn.counters()

    def started_by_the_first_block(model):
        model(row(), path=[0])
        return (shard_fn.counters() - before).gathers

    assert shard_fn.method(started_by_the_first_block)(params) == 1 + blocks
    peak = peak_bytes(lambda: ff.grad(shard_fn.method(LOSSES["one pass"]))(params), shard_fn.device) / BLOCK
    assert peak <= DEPTH / 2 + 7 + blocks


@on_ranks(3)
def test_the_unit_after_a_fence_is_gathered_before_it():
    shard_fn = ff.shard(Deep())

    def fenced(model):
        x, counts = row(), []
        for block in model.blocks[:4]:
            counts.append(shard_fn.counters().gathers)
            x = block(x)
            ff.fence()
            ff.fence()
        return [count - counts[0] for count in counts]

    params = shard_fn.init()
    assert [shard_fn.method(fenced)(params) for _ in range(4)][-1] == [0, 2, 3, 4]


@pytest.mark.sample(cpu=3)
@pytest.mark.parametrize("name", PROGRAMS)
@on_ranks(3)
def test_programs_train_alike_with_units_kept_and_prefetched(name):
    assert_trains_alike(with_options(PROGRAMS[name], keep=math.inf, prefetch=math.inf), by_grad=(True,))


@pytest.mark.parametrize("option", ["keep", "prefetch"])
@pytest.mark.parametrize("value", [-1, "1GB", True, math.nan])
def test_a_budget_must_be_bytes(option, value):
    with pytest.raises(ValueError, match=f"{option} is a number of bytes"):
        ff.shard(Tower(), **{option: value})
