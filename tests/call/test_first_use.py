"""A unit's handles are made when the model first looks at it, in whatever way and mode that is."""

import copy
import gc
import io
import threading

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import functional_fsdp as ff
from functional_fsdp._handle.handle import WeightHandle
from tests.harness.ranks import device, on_ranks
from tests.harness.reference import Program, Tower, assert_trains_alike, batch, build


def under(mode):
    def look(layer, x):
        with mode():
            weight = layer.weight
        return nn.functional.linear(x, weight, layer.bias)

    return look


def on_another_thread(layer, x):
    thread = threading.Thread(target=lambda: sum(weight.numel() for weight in layer.parameters()))
    thread.start()
    thread.join()
    return layer(x)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(x, weight):
        return x @ weight.T

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


def pickled(layer, x):
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)(x).detach() + layer(x)


@torch.compile(backend="eager")
def compiled_function(layer, x):
    bias = getattr(layer, "bias", None)
    return x @ layer.weight.T + (0 if bias is None else bias)


FIRST_LOOKS = {
    "no_grad": under(torch.no_grad),
    "inference_mode": under(torch.inference_mode),
    "meta_device": under(lambda: torch.device("meta")),
    "dispatch_mode": under(lambda: FlopCounterMode(display=False)),
    "vmap": lambda layer, x: torch.vmap(layer)(x),
    "thread": on_another_thread,
    "custom_function": lambda layer, x: Product.apply(x, layer.weight),
    "table_as_keywords": lambda layer, x: nn.functional.linear(x, **layer._parameters),
    "table_copied": lambda layer, x: nn.functional.linear(x, *({} | layer._parameters.copy()).values()),
    "shallow_copy": lambda layer, x: copy.copy(layer)(x),
    "deep_copy": lambda layer, x: copy.deepcopy(layer)(x).detach() + layer(x),
    "pickled": pickled,
    "compiled_function": compiled_function,
}


@pytest.mark.parametrize("name", FIRST_LOOKS)
@pytest.mark.sample(cpu=len(FIRST_LOOKS) - 1, cuda=1)
@on_ranks(3)
def test_a_first_look_finds_the_weights(name):
    look = FIRST_LOOKS[name]
    assert_trains_alike(lambda: Program(Tower(lambda: nn.Linear(6, 6), run=look)), by_grad=(True,))


@on_ranks(2)
def test_a_call_makes_handles_only_for_the_units_that_it_uses():
    def alive():
        return sum(issubclass(type(value), WeightHandle) for value in gc.get_objects())

    model = nn.Sequential(*(nn.Linear(300, 300) for _ in range(12)))
    shard_fn = ff.shard(model)
    params = shard_fn.init()
    tables = [module._parameters for module in model.modules()]
    counts = [alive()]

    def third(model):
        loss = model[2](torch.ones(300)).sum()
        counts.append(alive())
        return loss

    grads = ff.grad(shard_fn.method(third))(params)
    assert counts[1] - counts[0] == 2
    assert grads["2.bias"].full_tensor().tolist() == [1.0] * 300
    assert all(module._parameters is table for module, table in zip(model.modules(), tables, strict=True))
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


@on_ranks(2)
def test_a_hook_in_backward_finds_weights_that_the_call_never_looked_at():
    model = Tower()
    want = model.blocks[3][0].weight.sum().item()
    shard_fn = ff.shard(model)
    params = shard_fn.init(donate=True)
    seen = []

    def loss(model):
        hidden = model.stem(batch())
        hidden.register_hook(lambda _: seen.append(model.blocks[3][0].weight.sum().item()))
        return hidden.sin().sum()

    ff.grad(shard_fn.method(loss))(params)
    assert seen == [pytest.approx(want, abs=1e-5)]


CHANGES = {
    "child_replaced": lambda model: model.blocks.__setitem__(1, nn.Linear(6, 6)),
    "child_of_a_leaf": lambda model: setattr(model.blocks[1][1], "extra", nn.Linear(1, 1)),
    "weight_in_an_empty_table": lambda model: setattr(model.blocks[1][1], "extra", nn.Parameter(torch.ones(1))),
    "weight_added": lambda model: setattr(model.head, "extra", nn.Parameter(torch.ones(1))),
    "table_replaced": lambda model: setattr(model.blocks[1][1], "_parameters", {"w": nn.Parameter(torch.ones(1))}),
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", CHANGES)
@on_ranks(2)
def test_a_new_weight_is_noticed_after_steady_calls(name, inside):
    model = Tower()
    shard_fn = ff.shard(model)
    params = shard_fn.init()
    for _ in range(2):
        shard_fn(params, batch(), [0])
    with pytest.raises(RuntimeError, match="joined the model"):
        if inside:
            shard_fn.method(CHANGES[name])(params)
        else:
            CHANGES[name](model)
            shard_fn(params, batch(), [0])
    assert all(type(module._parameters) is dict for module in model.modules())


def under_inference_mode(grads):
    with torch.inference_mode():
        dict(grads)
    return grads


def clipped(grads):
    return ff.clip_by_global_norm(grads, 1)[0]


@pytest.mark.parametrize("read", [under_inference_mode, copy.deepcopy, ff.Params.copy, clipped])
@on_ranks(3)
def test_an_unused_weight_gets_its_zeros_when_they_are_read(read):
    shard_fn = ff.shard(build(Tower))
    params, optimizer = shard_fn.init(), ff.optimizer(torch.optim.AdamW)
    grads = ff.grad(lambda params: shard_fn(params, batch(), [0]).sum())(params)
    optimizer.step(params, grads, optimizer.init(params))
    with pytest.raises(AttributeError):
        object.__getattribute__(grads._local_shards["blocks.2.0.weight"], "local")
    grad = read(grads)["blocks.2.0.weight"]
    assert torch.equal(grad.add_(1).full_tensor(), torch.ones(params["blocks.2.0.weight"].shape, device=device()))
