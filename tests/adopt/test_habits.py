"""What programs do around a model: `no_sync`, deep copies, and wrapping it in DDP."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn

import functional_fsdp as ff
from functional_fsdp._adopt.adopter import adopter_of
from tests.handle import test_tensor_parallel
from tests.harness.programs import PROGRAMS
from tests.harness.ranks import EXHAUSTIVE, device, on_ranks, rank
from tests.harness.reference import Tower, assert_same, average_gradients, batch, build, mlp, seed, squared
from tests.layout import test_quantised

STRIDE = 1 if EXHAUSTIVE else 6  # Through the table of programs.

# ---- no_sync


def accumulate(model, no_sync, loss, finish, set_to_none=True):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        for part in range(3):
            seed(3 * step + part)
            with no_sync() if part < 2 else contextlib.nullcontext():
                loss(model, part).backward()
        finish(model)
        optimizer.step()
        optimizer.zero_grad(set_to_none)


def by_some_blocks(model, part):
    """The last pass leaves out blocks that the earlier ones used, and the ranks differ."""
    return sum(block(batch()).square().mean() for block in model.blocks[: 1 + (2 - part) * (rank() > 0)])


def checkpointed(model, part):
    return torch.utils.checkpoint.checkpoint(model, batch().requires_grad_(), use_reentrant=True).square().mean()


class Parts(Tower):
    by_some_blocks = by_some_blocks


LOSSES = {
    "plain": squared,
    "twice": lambda model, part: squared(model) + squared(model),
    "some blocks": lambda model, part: model.by_some_blocks(part),
    "checkpointed": checkpointed,
}


@pytest.mark.parametrize(("holds", "set_to_none"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize("loss", LOSSES)
@on_ranks(3)
def test_accumulating_under_no_sync_gives_the_unsharded_weights(loss, holds, set_to_none):
    plain, model = build(Parts), build(Parts)
    ff.adopt(model, hold_gradients=holds)
    accumulate(plain, contextlib.nullcontext, LOSSES[loss], average_gradients, set_to_none)
    accumulate(model, model.no_sync, LOSSES[loss], lambda model: None, set_to_none)
    assert_same(model.state_dict(), plain.state_dict())


@pytest.mark.sample(cpu=3)
@pytest.mark.parametrize("name", list(PROGRAMS)[::STRIDE])
@on_ranks(2)
def test_holding_gradients_changes_no_programs_result(name):
    states = []
    for holds in False, True:
        program = build(PROGRAMS[name])
        ff.adopt(program.model, hold_gradients=holds, **program.options)
        program.late_change(program.model)
        accumulate(program.model, program.model.no_sync, program.loss, lambda model: None)
        states.append(dict(program.model.named_parameters()))
    assert_same(*states, program.tolerance)


@on_ranks(2)
def test_only_the_option_saves_traffic_and_holds_whole_gradients():
    reductions = {}
    for holds in False, True:
        model = build(Tower)
        shard_fn = ff.adopt(model, hold_gradients=holds)._adopter.shard_fn
        before = shard_fn.counters().reductions
        accumulate(model, model.no_sync, squared, lambda model: None)
        reductions[holds] = shard_fn.counters().reductions - before
        with model.no_sync():
            squared(model).backward()
        assert (type(model.head.weight.grad) is torch.Tensor) == holds
    assert reductions[False] == 3 * reductions[True] > 0


@on_ranks(2)
def test_a_steps_closure_may_make_the_last_pass():
    plain, model = build(Tower), build(Tower)
    ff.adopt(model, hold_gradients=True)
    seed(0)
    (squared(plain) + squared(plain)).backward()
    average_gradients(plain)
    torch.optim.SGD(plain.parameters(), 0.1).step()
    seed(0)
    with model.no_sync():
        squared(model).backward()
    torch.optim.SGD(model.parameters(), 0.1).step(lambda: squared(model).backward())
    assert_same(model.state_dict(), plain.state_dict())


@on_ranks(2)
def test_held_gradients_can_be_cleared_and_cannot_be_stepped_with():
    plain, model = build(Tower), build(Tower)
    ff.adopt(model, hold_gradients=True)
    with model.no_sync():
        squared(model).backward()
    with pytest.raises(RuntimeError, match="not averaged yet"):
        torch.optim.SGD(model.parameters(), 0.1).step()
    model.zero_grad()
    for each in plain, model:
        seed(0)
        squared(each).backward()
    average_gradients(plain)
    assert_same(*({name: weight.grad for name, weight in each.named_parameters()} for each in (model, plain)))


# ---- Copies


@pytest.mark.parametrize("part", ["", "blocks.1"])
@on_ranks(1, 3)
def test_a_copy_is_adopted_and_trains_apart_from_its_original(part, tmp_path):
    plain, model = build(Tower), build(Tower)
    model.adopted = ff.adopt(model)
    copies = [copy.deepcopy(each.get_submodule(part)) for each in (model, plain)]
    for each in copies:
        seed(0)
        squared(each).backward()
    average_gradients(copies[1])
    for each in copies:
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert_same(model.state_dict(), plain.state_dict(), 0)
    adopted = adopter_of(copies[0]).adopted
    assert part or copies[0].adopted is adopted
    ff.save(tmp_path / "copy", adopted.params)
    assert_same(dict(ff.load(tmp_path / "copy", adopted.params)), copies[1].state_dict())
    assert_same(adopted.release().state_dict(), copies[1].state_dict())


@pytest.mark.sample(cpu=3)
@pytest.mark.parametrize("name", list(PROGRAMS)[::STRIDE])
@on_ranks(2)
def test_a_programs_copy_computes_what_the_plain_ones_does(name):
    plain, program = build(PROGRAMS[name]), build(PROGRAMS[name])
    try:
        copy.deepcopy(plain.model)
    except (RuntimeError, TypeError):
        return  # PyTorch cannot copy it either.
    losses = []
    for each in plain, program:
        if each is plain:
            each.model = copy.deepcopy(each.model)
        ff.adopt(each.model, **each.options)
        seed(0)
        losses.append({"": each.loss(each.model if each is plain else copy.deepcopy(each.model), 0)})
    assert_same(*losses, program.tolerance)


@pytest.mark.sample(cpu=2)
@pytest.mark.parametrize("kind", test_quantised.FAMILIES)
@on_ranks(3)
def test_a_copy_of_a_quantised_model(kind):
    plain, model = test_quantised.build(kind), test_quantised.build(kind)
    ff.adopt(model)
    twin = copy.deepcopy(model)
    x = torch.randn(5, test_quantised.WIDTH)
    assert_same({"twin": twin(x), "model": model(x)}, {"twin": plain(x), "model": plain(x)})
    released = adopter_of(twin).adopted.release()
    assert test_quantised.bytes_of(released.state_dict()) == test_quantised.bytes_of(plain.state_dict())


@pytest.mark.slow
@on_ranks(4)
def test_a_copy_of_a_tensor_parallel_model():
    plain, split = test_tensor_parallel.pair()
    ff.adopt(split)
    assert_same(*({"": test_tensor_parallel.loss_of(each, 0, 0)} for each in (copy.deepcopy(split), plain)))


@on_ranks(2)
def test_a_copy_keeps_the_options_and_lets_ranks_differ():
    model = build(Tower)
    ff.adopt(model, compute_dtype=lambda name: torch.bfloat16 if name.startswith("blocks.1.") else None)
    block = copy.deepcopy(model.blocks[1])
    with adopter_of(block).adopted.call():
        assert rank() or {weight.dtype for weight in block.parameters()} == {torch.bfloat16}


@on_ranks(2)
def test_a_pickled_model_is_plain():
    plain, model = build(mlp), build(mlp)
    ff.adopt(model)
    torch.save(model, file := io.BytesIO())
    assert b"functional_fsdp" not in file.getvalue()
    file.seek(0)
    assert_same(torch.load(file, device(), weights_only=False).state_dict(), plain.state_dict(), 0)


# ---- Conversions


@pytest.mark.parametrize("is_on_rank_0", [False, True])
@on_ranks(3)
def test_a_model_changes_its_dtype(is_on_rank_0):
    plain, model = build(Tower), build(Tower)
    ff.adopt(model, keep=float("inf"))
    for each in plain, model:
        squared(each).backward()
        each.zero_grad()
        with ff.whole_weights() if is_on_rank_0 else contextlib.nullcontext():
            if each is plain or rank() == 0 or not is_on_rank_0:
                each.half().double()
        seed(0)
        each(batch().double()).square().mean().backward()
        if each is plain:
            average_gradients(plain)
        torch.optim.SGD(each.float().parameters(), 0.1).step()
    assert model.head.weight.dtype == model.head.weight.grad.dtype == torch.float32
    assert_same(model.state_dict(), plain.state_dict())
    with pytest.raises(RuntimeError, match=r"cannot become .* on meta"):
        model.to("meta")


# ---- DDP


@on_ranks(2)
def test_ddp_around_an_adopted_model_is_named_as_the_mistake():
    model = build(Tower)
    adopted = ff.adopt(model)
    for wrapped in model, nn.Sequential(model), model.head:
        with pytest.raises(ValueError, match="DistributedDataParallel cannot wrap an adopted model"):
            nn.parallel.DistributedDataParallel(wrapped)
    assert not hasattr(adopted.release(), "no_sync")
    nn.parallel.DistributedDataParallel(model)
