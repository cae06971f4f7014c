"""Under `adopt`, PyTorch's element-wise optimizers step each rank's rows directly, and nobody can tell."""

import functools
import math
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._python_dispatch import TorchDispatchMode

import functional_fsdp as ff
from tests.harness.ranks import device, on_ranks
from tests.harness.reference import WIDTH, assert_same, build, whole

OPTIMIZERS = {
    "AdamW fused": functools.partial(optim.AdamW, fused=True, amsgrad=True),
    "SGD fused": functools.partial(optim.SGD, fused=True, momentum=0.9),
    "SGD nesterov": functools.partial(optim.SGD, foreach=True, momentum=0.9, nesterov=True),
    **{
        name + " foreach" * foreach: functools.partial(getattr(optim, name), foreach=foreach)
        for name in "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split()
        for foreach in (False, True)
    },
}


def uneven():
    """On three ranks, the last layer leaves two without rows."""
    model = nn.Sequential(nn.Linear(WIDTH, 7), nn.Linear(7, 1))
    model.scale = nn.Parameter(torch.tensor(0.5))
    return model


def plain_and_adopted(**options):
    plain, model = build(uneven).to(device()), build(uneven)
    ff.adopt(model, **options)
    return plain, model


def fill_gradients(weights, step):
    torch.manual_seed(step)
    for weight in weights:
        weight.grad = torch.randn(weight.shape).to(device())


def everything(optimizer):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    entries = [{"value": weight, **optimizer.state.get(weight, {})} for weight in weights]
    return {f"{at}.{key}": whole(value) for at, entry in enumerate(entries) for key, value in entry.items()}


class ShardedOperators(TorchDispatchMode):
    seen = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen += any(issubclass(kind, DTensor) for kind in types)
        return func(*args, **(kwargs or {}))


@pytest.mark.sample(cpu=4, cuda=2)
@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(3)
def test_each_class_gives_the_unsharded_weights_and_state_without_a_sharded_operator(name):
    make = OPTIMIZERS[name]
    is_late = "fused" not in make.keywords  # One weight gets its state late, which fused SGD cannot take.
    results = []
    for model in plain_and_adopted():
        first, *rest = model.parameters()
        unsharded = nn.Parameter(torch.ones(3, device=device()))
        optimizer = make([{"params": [first, unsharded], "lr": 0.1}, {"params": rest}], lr=0.01)
        for step in range(3):
            fill_gradients([first, unsharded, *rest[is_late and step == 0 :]], step)
            with ShardedOperators() as operators:
                optimizer.step()
            optimizer.zero_grad()
        assert operators.seen == 0
        results.append(everything(optimizer))
    assert_same(results[1], results[0])
    assert all(isinstance(value, DTensor) for value in optimizer.state[rest[0]].values() if value.ndim)


@on_ranks(2)
def test_hooks_and_closures_see_the_real_optimizer_and_act_in_order():
    def train(model):
        optimizer, seen = optim.SGD(model.parameters(), 0.1, momentum=0.9), []
        weight = model[0].weight

        def closure():
            fill_gradients(model.parameters(), len(seen))
            return len(seen)

        def halve(given, args, kwargs):
            assert given is optimizer
            weight.grad = weight.grad / 2

        optimizer.register_step_post_hook(lambda it, *_: seen.append(whole(it.state[weight]["momentum_buffer"])))
        assert optimizer.step(closure) == 0
        optimizer.register_step_pre_hook(halve)
        optimizer.step()
        assert optimizer.step(closure=closure) == 2
        return everything(optimizer) | {str(at): value for at, value in enumerate(seen)}

    plain, model = plain_and_adopted()
    assert_same(train(model), train(plain))


@on_ranks(2)
def test_a_step_that_raises_or_is_unusual_leaves_what_the_unsharded_one_does():
    def train(model):
        first, *rest = model.parameters()
        optimizer = optim.Adam([{"params": [first]}, {"params": rest, "lr": torch.tensor(0.1), "foreach": True}])
        fill_gradients(model.parameters(), 0)
        with pytest.raises(RuntimeError, match="lr as a Tensor"):
            optimizer.step()
        optimizer.param_groups[1]["lr"] = 0.1
        optimizer.step()
        if isinstance(grad := model[0].weight.grad, DTensor):
            model[0].weight.grad = grad.redistribute(placements=[Replicate()])
        optimizer.step()
        return everything(optimizer)

    plain, model = plain_and_adopted()
    assert_same(train(model), train(plain))


@pytest.mark.slow
@on_ranks(2, device=["cpu"])
def test_a_compiled_step_is_taken_once():
    results = []
    for model, is_compiled in zip(plain_and_adopted(), (False, True), strict=True):
        optimizer = optim.AdamW(model.parameters(), 0.1)
        step = torch.compile(optimizer.step, backend="eager") if is_compiled else optimizer.step
        for number in range(4):
            fill_gradients(model.parameters(), number)
            step()
        results.append(everything(optimizer))
    assert_same(results[1], results[0])


@on_ranks(2)
def test_a_patched_step_sees_whole_weights():
    plain, model = plain_and_adopted()
    optimizer, norms = optim.Adamax(model.parameters()), []
    original = optim.Adamax.step

    @functools.wraps(original)
    def step(self):
        norms.append(self.param_groups[0]["params"][1].detach().norm().item())
        return original(self)

    fill_gradients(model.parameters(), 0)
    with mock.patch.object(optim.Adamax, "step", step):
        optimizer.step()
    assert norms == pytest.approx([plain[0].weight.norm().item()])


@on_ranks(2)
def test_kept_weights_views_and_autograd_all_notice_a_fused_step():
    results = []
    for model in plain_and_adopted(keep=math.inf):
        optimizer, x = optim.AdamW(model.parameters(), 0.1, fused=True), torch.ones(WIDTH, device=device())
        row, seen = model[0].weight.detach()[5], {}
        for step in range(2):
            fill_gradients(model.parameters(), step)
            optimizer.step()
            with torch.no_grad():
                seen |= {f"output {step}": model(x), f"row {step}": whole(row)}
        results.append(seen)
    assert_same(results[1], results[0])
    penalty = model[0].weight.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


@on_ranks(2)
def test_the_functional_step_leaves_its_gradients_alone():
    params = ff.shard(build(uneven)).init()
    grads = params.copy()
    for options in ({}, {"nesterov": True}, {"maximize": True}, {"weight_decay": 0.1}):
        for foreach in (False, True):
            optimizer = ff.optimizer(optim.SGD, momentum=0.9, foreach=foreach, **options)
            new, state = optimizer.step(params, grads, optimizer.init(params))
            optimizer.step(new, grads, state, donate=True)
    assert_same(ff.full_state_dict(grads), ff.full_state_dict(params), tolerance=0)
