"""Inside a call, a handle is a Parameter to any code."""

import ctypes
import inspect
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves

import functional_fsdp as ff
from tests.harness.programs import Net
from tests.harness.ranks import on_ranks, rank
from tests.harness.reference import (
    WIDTH,
    Tower,
    assert_same,
    assert_trains_alike,
    average_gradients,
    batch,
    build,
    squared,
    used,
)
from tests.harness.weight_habits import HABITS, Symmetric


@pytest.mark.parametrize("name", HABITS)
@on_ranks(3)
def test_habit(name):
    assert_trains_alike(HABITS[name], by_grad=(True,))


def overridable():
    """Everything that `torch.overrides` lists, with how many arguments it needs."""
    for func, stub in torch.overrides.get_testing_overrides().items():
        name = torch.overrides.resolve_name(func) or getattr(func, "__name__", "")
        needed = [p for p in inspect.signature(stub).parameters.values() if p.default is p.empty and p.kind < 2]
        yield name, func, len(needed)


# These differ on purpose, or have no value to compare.
NOT_COMPARED = (
    "empty data_ptr __repr__ __format__ _cdata _version output_nr __hash__ __reduce_ex__ storage __dlpack__ _base "
    "share_memory_ is_shared is_set_to .new name backward register _reshape_alias to_mkldnn"
).split()


def outcome(func, weight, others):
    torch.manual_seed(0)
    results = tree_leaves(func(weight, *others))
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    attached = [t for t in tensors if t.requires_grad and t.layout == torch.strided]
    values = [t.detach().clone() for t in tensors] + [r for r in results if isinstance(r, int | float | torch.dtype)]
    grad = torch.autograd.grad(sum(t.abs().sum() for t in attached), weight, allow_unused=True)[0] if attached else None
    return list(map(repr, values[len(tensors) :])), values[: len(tensors)], grad, weight.detach().clone()


@pytest.mark.slow
@pytest.mark.parametrize("differentiating", [True, False])
@on_ranks(1)
def test_every_overridable_function(differentiating):
    """Each function is tried with a few kinds of arguments. Whatever works on a Parameter must agree on a handle."""
    warnings.simplefilter("ignore")
    start = torch.rand(4, 4) * 0.4 + torch.eye(4) * 0.5
    fillers = (torch.rand(4, 4) + 0.1, 1, (0,), torch.eye(4) > 0, (2, 8))
    shard_fn = ff.shard(nn.ParameterList([start.clone()]))
    params = shard_fn.init()
    params["0"].requires_grad_()
    compared, failures = set(), []
    for name, func, count in overridable():
        if not count or any(word in name for word in NOT_COMPARED) or "quantiz" in name or "fbgemm" in name:
            continue
        for filler in fillers[: 5 if count in (2, 3) else 1]:

            def attempt(weight, func=func, filler=filler, count=count):
                others = [filler.clone() if isinstance(filler, torch.Tensor) else filler for _ in range(count - 1)]
                with torch.set_grad_enabled(differentiating):
                    return outcome(func, weight, others)

            try:
                want = attempt(nn.Parameter(start.clone()))
            except Exception:
                continue
            try:
                got, _ = ff.with_state(shard_fn.method(lambda model, attempt=attempt: attempt(model[0])))(params)
                assert got[0] == want[0]
                torch.testing.assert_close(got[1:], want[1:], equal_nan=True)
                compared.add(name)
            except Exception as error:
                is_reshaped = want[-1].shape != start.shape or name.endswith(
                    ("t_", "transpose_", "swapaxes_", "swapdims_")
                )
                if not (is_reshaped and "shape" in str(error)):
                    failures.append(f"{name}: {error!r}"[:200])
    assert not failures, "\n".join(failures)
    assert len(compared) > 600


def refused(model, fn, match, with_state=True):
    shard_fn = ff.shard(model)
    params, method = shard_fn.init(), shard_fn.method(fn)
    with pytest.raises(RuntimeError, match=match):
        ff.grad(lambda p: (ff.with_state(method)(p)[0] if with_state else method(p)).sum())(params)
    assert all(type(weight) is nn.Parameter for weight in model.parameters())


@on_ranks(1, 3)
def test_a_write_needs_with_state():
    refused(Tower(), lambda m: m.head.bias.data.add_(1), r"wrote to head\.bias.*\n.*with_state", with_state=False)
    refused(nn.BatchNorm1d(WIDTH), lambda m: m(batch()), r"running_mean.*\n.*with_state", with_state=False)
    refused(Net(None, seen=nn.Buffer(torch.ones(2))), lambda m: m.seen.data.mul_(2), "wrote to seen", with_state=False)
    refused(Tower(), lambda m: squared(m) + m.head.bias.requires_grad_(False), "head.bias.requires_grad", False)


@on_ranks(3)
def test_what_cannot_work_is_refused():
    def scribble(model):
        ctypes.c_float.from_address(model.head.weight.data_ptr()).value = 7
        return squared(model)

    def step_inside(model):
        squared(model).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return squared(model)

    torch.manual_seed(rank())
    refused(Tower(), lambda m: m.head.bias.data.add_(rank()), r"different values to head\.bias")
    refused(Tower(), lambda m: m.head.bias.data.add_(1) if rank() else squared(m), "only some ranks wrote")
    refused(Tower(), step_inside, "ff.adopt")
    refused(Tower(), scribble, r"head\.weight was written to through its data_ptr")
    refused(Tower(), lambda m: setattr(m.head.bias, "data", torch.ones(9)), r"head\.bias is \(5,\)")
    refused(Tower(), lambda m: m.half(), "compute_dtype")
    refused(Tower(), lambda m: setattr(m.head, "bias", nn.Parameter(torch.ones(5))), "replaced the Parameter head.bias")
    refused(Tower(), lambda m: m.register_parameter("late", nn.Parameter(torch.ones(5))) or squared(m), "late joined")
    refused(Tower(), lambda m: m.double().head.bias.data.zero_(), "changed the dtype of head.bias, and then wrote")
    model = Tower()
    model.head.requires_grad_(False)
    refused(model, lambda m: squared(m.requires_grad_()), "unfreeze")


@on_ranks(3)
def test_a_flag_that_stays_off_freezes_the_new_params():
    shard_fn = ff.shard(Tower())
    method = ff.with_state(shard_fn.method(lambda model: squared(model.head.requires_grad_(False) and model)))
    grads, params = ff.grad(method, has_aux=True)(shard_fn.init())
    assert "head.weight" not in used(grads) and "head.weight" not in params.trainable()
    assert "stem.weight" in used(grads) and shard_fn.model.head.weight.requires_grad


@on_ranks(3)
def test_a_parametrization_added_in_a_call_stays():
    def loss(model):
        if not parametrize.is_parametrized(model.stem):
            parametrize.register_parametrization(model.stem, "weight", Symmetric())
        return model(torch.ones(2, WIDTH) * rank()).square().mean()

    plain, model = build(Tower), build(Tower)
    loss(plain).backward()
    want = {
        name.replace("parametrizations.", "").removesuffix(".original"): g
        for name, g in average_gradients(plain).items()
    }
    shard_fn = ff.shard(model)
    params = shard_fn.init()
    for _ in range(2):
        assert_same(used(ff.grad(ff.with_state(shard_fn.method(loss)), has_aux=True)(params)[0]), want)
        assert all(type(weight) is nn.Parameter for weight in model.parameters())


@on_ranks(1, 3)
def test_a_handle_outlives_its_call():
    model, kept = Tower(), []
    shard_fn = ff.shard(model)
    params = shard_fn.init()
    shard_fn.method(lambda model: kept.append(model.head.weight.t()))(params)
    assert "head.weight" in repr(kept[0])
    torch.testing.assert_close(kept[0] * 1, model.head.weight.T)
    with pytest.raises(RuntimeError, match="after its call ended"):
        kept[0].zero_()


@pytest.mark.parametrize("how", ["mul_", "foreach", "local"])
@on_ranks(3)
def test_shards_changed_before_backward_raise(how):
    shard_fn = ff.shard(Tower())
    params = shard_fn.init()
    leaves = [leaf.requires_grad_() for leaf in params.values()]
    loss = shard_fn(params, batch()).sum()
    with torch.no_grad():
        if how == "foreach":
            torch._foreach_mul_(leaves, 2)
        else:
            (params["head.weight"] if how == "mul_" else params["head.weight"].to_local()).mul_(2)
    with pytest.raises(RuntimeError, match=r"head\.weight .* modified by an inplace operation"):
        loss.backward()
    shard_fn(params, batch()).sum().backward()
    assert all(leaf.grad is not None for leaf in leaves)
