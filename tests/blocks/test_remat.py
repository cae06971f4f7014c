"""Activation checkpointing as an option of `shard`."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import functional_fsdp as ff
from benchmarks.meters import peak_bytes
from tests.gather.test_memory import WIDE, Deep
from tests.harness.programs import PROGRAMS, Net
from tests.harness.ranks import on_ranks
from tests.harness.reference import (
    WIDTH,
    Program,
    Tower,
    assert_same,
    assert_trains_alike,
    average_gradients,
    batch,
    build,
    seed,
    squared,
    used,
    with_options,
)

CHOICES = {"all": True, "selective": "selective", "by name": lambda name, module: name.endswith(".1")}


@pytest.mark.sample(cpu=3)
@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("name", ["batch_norm", "spectral_norm", "transformer_encoder", "expert_per_rank"])
@on_ranks(3)
def test_the_numbers_are_those_without_it(name, choice):
    assert_trains_alike(lambda: dataclasses.replace(PROGRAMS[name](), options={"remat": CHOICES[choice]}), (True,))


class ByKeyword(nn.Sequential):
    def forward(self, *, x):
        return super().forward(x)


def dropping():
    return ByKeyword(nn.Linear(WIDTH, WIDTH), nn.Dropout(), nn.Linear(WIDTH, WIDTH))


@pytest.mark.parametrize(
    "options", [{"remat": True}, {"remat": "selective"}, {"remat": True, "offload": True}], ids=str
)
@pytest.mark.every_case
@on_ranks(2)
def test_dropout_is_replayed_in_a_block_that_gets_only_keywords(options):
    assert_trains_alike(lambda: Program(Tower(dropping, run=lambda block, x: block(x=x)), options=options), (True,))


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.every_case
@on_ranks(2)
def test_the_transform_replays_dropout_in_a_function_without_tensors_on_the_device(offload):
    shard_fn = ff.shard(Tower(dropping, run=lambda block, x: block(x=x)), offload=offload)
    params, loss, grads = shard_fn.init(), shard_fn.method(squared), []
    for fn in (loss, ff.remat(loss), shard_fn.method(lambda model: ff.remat(lambda: squared(model))())):
        seed(0)
        grads.append(used(ff.grad(fn)(params)))
    assert_same(grads[1], grads[0])
    assert_same(grads[2], grads[0])


class Drifting(nn.Sequential):
    """Reads a large buffer, and then writes to it without a trace."""

    def __init__(self):
        super().__init__(
            nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH, bias=False)), nn.BatchNorm1d(WIDTH)
        )
        self.register_buffer("codes", torch.randn(4096, WIDTH))

    def forward(self, x):
        out = (super().forward(x) + self.codes[:4]).tanh()
        self.codes.data.add_(1)
        return out.square()


WRAPPED = {
    "module": lambda block, x: ff.remat(block)(x),
    "method": lambda block, x: ff.remat(block.forward)(x),
    "closure": lambda block, x: ff.remat(lambda x: block(x))(x),
}


@pytest.mark.parametrize("how", WRAPPED)
@on_ranks(2)
def test_the_transform_updates_buffers_once(how):
    def loss(model):
        seed(0)
        return model(batch(), [0, 1, 0]).square().mean()

    plain, model = build(lambda: Tower(Drifting, 2)), build(lambda: Tower(Drifting, 2, WRAPPED[how]))
    loss(plain).backward()
    want, buffers = average_gradients(plain), dict(plain.named_buffers())
    shard_fn = ff.shard(model)
    grads, params = ff.grad(ff.with_state(shard_fn.method(loss)), has_aux=True)(shard_fn.init())
    assert_same(used(grads), want)
    assert_same({name: params[name] for name in buffers}, buffers)
    ff.adopt(model)
    loss(model).backward()
    assert_same({name: weight.grad for name, weight in model.named_parameters()}, want)
    assert_same(dict(model.named_buffers()), buffers)


def scaled_product(x, weight):
    narrow, one = torch.float8_e4m3fn, torch.ones(())
    left, right = x.detach().to(narrow), weight.detach()[0].to(narrow).t()
    return x @ weight[1] * torch._scaled_mm(left, right, one, one, out_dtype=torch.float32)


PRODUCTS = {
    "_grouped_mm": lambda x, weight: torch._grouped_mm(x, weight, torch.tensor([4, 16], dtype=torch.int32)),
    "_scaled_mm": scaled_product,
    "baddbmm": lambda x, weight: torch.baddbmm(x, x.expand(2, -1, -1), weight).sum(0),
    "addmm_": lambda x, weight: x.clone().addmm_(x, weight[0]),
}


@pytest.mark.parametrize("name", PRODUCTS)
@on_ranks(2, device="cpu")
def test_selective_keeps_every_kind_of_product_that_does_not_write(name):
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += op.overloadpacket.__name__ == name
            return op(*args, **kwargs or {})

    def run(remat):
        model = build(
            lambda: Net(lambda net, x: PRODUCTS[name](x, net.weight).sin(), weight=nn.Parameter(torch.randn(2, 16, 16)))
        )
        shard_fn, x = ff.shard(model, remat=remat and (lambda *_: remat)), torch.randn(16, 16)
        params = shard_fn.init()
        with Counting() as counting:
            grads = ff.grad(lambda params: shard_fn(params, x).square().sum())(params)
        return used(grads), counting.count

    (want, plain), (got, selective) = run(False), run("selective")
    assert_same(got, want)
    assert plain and (selective > plain) == name.endswith("_")


@pytest.mark.slow
@on_ranks(2)
def test_it_saves_activations_and_costs_no_gather():
    def cost(remat):
        model = Deep()
        for block in model.blocks:
            block.extend([nn.Tanh(), nn.Tanh(), nn.Tanh()])
        shard_fn, x = ff.shard(model, remat=remat), torch.randn(1024, WIDE)
        params, step = shard_fn.init(), ff.grad(shard_fn)
        peak = peak_bytes(lambda: step(params, x), shard_fn.device)
        before = params._world.watchdog.counters.bytes_sent
        step(params, x)
        return peak, params._world.watchdog.counters.bytes_sent - before

    (plain, sent), (selective, sent_selective), (whole, sent_whole) = map(cost, (False, "selective", True))
    assert whole < 0.6 * selective < 0.6 * plain and max(sent_selective, sent_whole) <= sent


@on_ranks(1)
def test_the_model_is_left_as_it_was():
    shard_fn = ff.shard(model := Tower(), remat=True)
    ff.grad(shard_fn.method(squared))(shard_fn.init())
    assert all(block._compiled_call_impl is None for block in model.blocks)


@on_ranks(2)
def test_a_selective_recomputation_may_gather_more_often_than_its_first_run():
    assert_trains_alike(with_options(PROGRAMS["loss_from_inner_tensor"], remat="selective"))
