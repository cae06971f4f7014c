"""`grad` and `value_and_grad`: their arguments, their errors, and what they leave behind."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import functional_fsdp as ff
from tests.harness.ranks import on_ranks, rank
from tests.harness.reference import Tower, assert_same, average_gradients, batch, seed, used


@on_ranks(1, 3)
def test_argnums_and_aux():
    model = Tower(depth=2)
    shard_fn = ff.shard(copy.deepcopy(model))
    params = shard_fn.init().freeze("stem")
    model.stem.requires_grad_(False)
    seed(0)
    inputs = {"x": batch(), "idle": batch()}

    def loss(scale, inputs, params, *, power):
        out = shard_fn(params, inputs["x"])
        return scale * out.pow(power).mean(), {"out": out, "note": "text"}

    (value, aux), (grads, of_inputs, of_scale) = ff.value_and_grad(loss, (-1, 1, 0), True)(2.0, inputs, params, power=2)
    x = inputs["x"].clone().requires_grad_()
    want = 2 * model(x).square().mean()
    want.backward()
    assert_same(used(grads), average_gradients(model))
    assert list(grads) == list(params.trainable())
    torch.testing.assert_close((value, of_scale, aux["out"]), (want, want / 2, model(x)))
    torch.testing.assert_close(of_inputs, {"x": x.grad, "idle": torch.zeros_like(x)})
    assert not (value.requires_grad or aux["out"].requires_grad or inputs["x"].requires_grad)
    only, aux = ff.grad(loss, argnums=1, has_aux=True)(2.0, inputs, params, power=2)
    torch.testing.assert_close(only, of_inputs)
    assert aux["note"] == "text"


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@on_ranks(2)
def test_grad_works_where_gradients_are_off(mode):
    shard_fn = ff.shard(Tower(depth=1))
    params, x = shard_fn.init(), batch()
    gradient = ff.grad(lambda params: shard_fn(params, x).square().mean())
    with getattr(torch, mode)():
        grads = gradient(params)
        assert not torch.is_grad_enabled()
    assert_same(used(grads), used(gradient(params)), 0)


@pytest.mark.parametrize("kind", ["plain", "checkpoint", "reentrant"])
@on_ranks(1, 2)
def test_grad_leaves_no_grad_on_anything_else(kind):
    outside, gain = nn.Linear(5, 1), torch.ones(6, requires_grad=True)
    earlier = outside.bias.grad = torch.full((1,), 7.0)

    def run(block, x):
        if kind == "plain":
            return block(x * gain)
        return checkpoint(lambda x: block(x * gain), x, use_reentrant=kind == "reentrant")

    model = Tower(depth=2, run=run)
    shard_fn = ff.shard(model)
    params = shard_fn.init()
    seed(0)
    x = batch().requires_grad_()
    grads = ff.grad(lambda params: outside(shard_fn(params, x)).square().mean())(params)
    assert all(tensor.grad is None for tensor in (x, gain, outside.weight, *model.parameters(), *params.values()))
    assert outside.bias.grad is earlier and earlier == 7
    assert not any(leaf.requires_grad for leaf in (*params.values(), *grads.values()))
    outside(model(x)).square().mean().backward()
    assert_same(used(grads), average_gradients(model))


@on_ranks(1, 3)
def test_a_bad_loss_on_one_rank_is_raised_on_all_and_the_next_call_works():
    shard_fn = ff.shard(Tower(depth=1))
    params, x = shard_fn.init(), batch()

    def loss(change, params):
        out = shard_fn(params, x)
        return change(out) if rank() == 0 else out.sum()

    cases = [
        (ValueError, r"must be a scalar, but has shape \(4, 5\)", lambda out: out),
        (TypeError, "not tuple. To return more than the loss, pass has_aux=True", lambda out: (out.sum(), out)),
        (TypeError, "not float", lambda out: out.sum().item()),
        (TypeError, "not torch.int64", lambda out: out.argmax()),
    ]
    want = used(ff.grad(functools.partial(loss, torch.sum))(params))
    for kind, message, change in cases:
        with pytest.raises(kind, match=message):
            ff.grad(functools.partial(loss, change))(params)
    assert_same(used(ff.grad(functools.partial(loss, torch.sum))(params)), want, 0)


def test_bad_arguments_are_named():
    x = torch.ones(())
    cases = {
        "takes a function": lambda: ff.grad(x),
        "integer or a tuple": lambda: ff.grad(torch.sin, argnums="x"),
        "got 1 positional": lambda: ff.grad(torch.sin, argnums=1)(x),
        "twice": lambda: ff.grad(torch.sin, argnums=(0, -1))(x),
        "a tensor of torch.int64": lambda: ff.grad(torch.sin)(x.long()),
        "not Linear": lambda: ff.grad(torch.sin)(nn.Linear(1, 1)),
        "must return a pair": lambda: ff.grad(torch.sin, has_aux=True)(x),
    }
    for message, case in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            case()


@on_ranks(1, 3)
def test_a_loss_of_the_bare_model_is_refused():
    shard_fn, x = ff.shard(model := Tower(depth=1)), batch().requires_grad_()
    params = shard_fn.init()
    for loss in (
        lambda params: model(x).sum(),
        lambda params: checkpoint(model, x, use_reentrant=True).sum(),
        lambda params: (model(x) - shard_fn(params, x).detach()).sum(),
        lambda params: (x if rank() else model(x)).sum(),
    ):
        with pytest.raises(RuntimeError, match=r"own weights and on none of its Params.*shard_fn\(params, x\)"):
            ff.grad(loss)(params)
    with pytest.raises(RuntimeError, match="none of its Params"):
        ff.vjp(lambda params: model(x), params)[1](torch.ones(4, 5))
    assert not used(ff.grad(lambda params: x.sum())(params))

    def taught(params):  # The model is a teacher here, and only one rank has a student.
        student = shard_fn(params, x)
        return (model(x) if rank() else model(x) * student).sum()

    assert len(used(ff.grad(taught)(params))) == len(params)
    adopted = ff.adopt(model)
    with pytest.raises(RuntimeError, match=r"loss\.backward\(\)"):
        ff.grad(lambda params: model(x).sum())(adopted.params)
