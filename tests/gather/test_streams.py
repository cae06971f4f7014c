"""A model that is right on side streams is right when sharded. The stand-in raises on a race or an early free."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import functional_fsdp as ff
from tests.gather.test_memory import Deep, row
from tests.harness.programs import PROGRAMS
from tests.harness.ranks import on_ranks, rank
from tests.harness.reference import WIDTH, Program, Tower, assert_same, assert_trains_alike, batch, build, squared, used


def on(stream, fn, *args):
    """With the waits and the records that PyTorch asks for."""
    outer = torch.cuda.current_stream()
    stream.wait_stream(outer)
    record(args, stream)
    with torch.cuda.stream(stream):
        result = fn(*args)
    outer.wait_stream(stream)
    record(result, outer)
    return result


def record(tree, stream):
    for leaf in tree_leaves(tree):
        if type(leaf) is torch.Tensor:
            leaf.record_stream(stream)


class Reading(nn.Linear):
    """It reaches its weight in a way that makes the library copy it, or watch it."""

    def __init__(self, how):
        super().__init__(WIDTH, WIDTH)
        self.how = how

    def forward(self, x):
        getattr(self.weight, self.how)()
        return super().forward(x)


LOSSES = {
    "one pass": squared,
    "two passes": lambda model, step: model(batch(), [0, 1, 2, 3] * 2).square().mean(),
    "a path for each rank": lambda model, step: model(batch(), [rank(), 3, rank()]).square().mean(),
}
OPTIONS = [{}, {"offload": True}, {"remat": True}, {"check_finite": True, "keep": math.inf}]


def alternating(block=None, **program):
    sides = [torch.cuda.Stream(), torch.cuda.Stream()]
    model = Tower(*filter(None, [block]))
    numbers = {block: number for number, block in enumerate(model.blocks)}
    model.run = lambda block, x: on(sides[numbers[block] // 2], block, x) if numbers[block] % 2 else block(x)
    return Program(model, **program)


@pytest.mark.sample(cuda=4)
@pytest.mark.every_case
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("loss", LOSSES)
@on_ranks(2, device="cuda")
def test_blocks_on_side_streams(loss, options):
    assert_trains_alike(lambda: alternating(loss=LOSSES[loss], options=options))


@pytest.mark.sample(cuda=1)
@pytest.mark.parametrize("how", ["data_ptr", "untyped_storage"])
@pytest.mark.every_case
@on_ranks(2, device="cuda")
def test_a_weights_memory_is_taken_on_a_side_stream(how):
    assert_trains_alike(lambda: alternating(lambda: Reading(how), loss=LOSSES["two passes"]))


@pytest.mark.every_case
@on_ranks(2, device="cuda")
def test_two_streams_that_do_not_wait_for_each_other_read_one_weight():
    sides = [torch.cuda.Stream(), torch.cuda.Stream()]

    def both(block, x):
        main, results = torch.cuda.current_stream(), []
        for side in sides:
            side.wait_stream(main)
            x.record_stream(side)
        for side in sides:
            with torch.cuda.stream(side):
                results.append(block(x))
        for side, result in zip(sides, results, strict=True):
            main.wait_stream(side)
            result.record_stream(main)
        return sum(results)

    assert_trains_alike(lambda: Program(Tower(lambda: Reading("untyped_storage"), run=both)))


@pytest.mark.parametrize("name", [name for name in PROGRAMS if not name.startswith(("llama", "compiled"))])
@on_ranks(2, device="cuda")
def test_a_whole_program_on_a_side_stream(name):
    """Inside a call the stream is not the call's own. Around one it is, and the backward pass starts on another."""
    side = torch.cuda.Stream()

    def aside():
        program = PROGRAMS[name]()
        return dataclasses.replace(program, loss=lambda model, step: on(side, program.loss, model, step))

    assert_trains_alike(aside, by_grad=(False,))


@pytest.mark.every_case
@on_ranks(2, device="cuda")
def test_a_weight_is_not_freed_while_a_side_stream_reads_it():
    """The call's stream goes on to gather later blocks, and waits for the side stream only at the end."""
    side = torch.cuda.Stream()
    shard_fn = ff.shard(Deep())
    params, x = shard_fn.init(), row()
    aside = shard_fn.method(lambda model: on(side, model, x))
    assert torch.equal(aside(params), shard_fn(params, x))


@pytest.mark.every_case
@on_ranks(2, device="cuda")
def test_kept_units_are_not_used_on_a_stream_that_did_not_wait_for_them():
    shard_fn, x = ff.shard(build(Tower), keep=math.inf), batch()
    params, side = shard_fn.init(), torch.cuda.Stream()
    step = ff.grad(lambda params: shard_fn(params, x).sum())
    side.wait_stream(torch.cuda.current_stream())
    first = step(params)
    with torch.cuda.stream(side):
        second = used(step(params))
    assert_same(second, used(first))
    torch.cuda.synchronize()
