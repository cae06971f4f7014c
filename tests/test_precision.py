"""Mixed precision: narrow compute, and shards, averages and exports in the stored dtype."""

import copy

import pytest
import torch
import torch.nn.functional as F
from programs import Net, normed
from ranks import on_ranks, world_size
from reference import WIDTH, Tower, assert_same, average_gradients, batch, build, seed, squared, total, used
from torch import nn

import functional_fsdp as ff

NARROW = {"bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.mark.parametrize("name", NARROW)
@on_ranks(1, 2, 3)
def test_gradients_travel_narrow_and_are_averaged_in_float32(name):
    model = build(Tower)
    narrow = copy.deepcopy(model).to(NARROW[name])
    shard_fn = ff.shard(model, compute_dtype=NARROW[name])
    params = shard_fn.init()
    seed(0)
    x = batch()
    want = narrow(x.to(NARROW[name])).square().mean()
    want.backward()
    loss, grads = ff.value_and_grad(lambda params: shard_fn(params, x).square().mean())(params)
    assert loss == want and loss.dtype == NARROW[name]
    assert_same(used(grads), {n: total(w.grad.float()) / world_size() for n, w in narrow.named_parameters()}, 1e-7)
    assert_same(ff.full_state_dict(params), model.state_dict(), 0)


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("compute_dtype", [None, torch.float32])
@on_ranks(3)
def test_autocast(name, compute_dtype):
    def loss(model):
        seed(0)
        with torch.autocast(torch.get_default_device().type, NARROW[name]):
            return model(batch()).float().square().mean()

    model = build(Tower)
    shard_fn = ff.shard(model, compute_dtype=compute_dtype)
    grads = ff.grad(shard_fn.method(loss))(shard_fn.init())
    loss(model).backward()
    assert_same(used(grads), average_gradients(model))


@on_ranks(3)
def test_a_dtype_per_weight():
    model = build(lambda: Tower(lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))))
    seen = {}
    for name, module in model.named_modules():
        module.register_forward_hook(lambda module, args, out, name=name: seen.update({name: out.dtype}))
    shard_fn = ff.shard(
        model, compute_dtype=lambda name: None if name.split(".")[-2] in ("head", "0") else torch.bfloat16
    )
    x = batch()
    grads = ff.grad(lambda params: shard_fn(params, x).square().mean())(shard_fn.init())
    assert [seen[name] for name in ("stem", "blocks.1.0", "head")] == [torch.bfloat16, torch.bfloat16, torch.float32]
    model(x).square().mean().backward()
    assert_same(used(grads), average_gradients(model), 0.02)


@on_ranks(1, 3)
def test_batch_norm_keeps_float32_statistics():
    model, x = build(lambda: Tower(normed)), torch.randn(64, WIDTH)
    shard_fn = ff.shard(model, compute_dtype=torch.bfloat16)
    params = shard_fn.init()
    params = params | {"blocks.0.1.running_var": torch.full((WIDTH,), 1000.1)}
    out, params = ff.with_state(shard_fn)(params, x)
    model.blocks[0][1].running_var.fill_(1000.1)
    model(x)
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(params["blocks.0.1.running_var"], model.blocks[0][1].running_var, rtol=1e-5, atol=0)
    model.eval()
    torch.testing.assert_close(shard_fn(params, x).float(), model(x), rtol=0.05, atol=0.05)


@on_ranks(1, 2)
def test_buffers_keep_their_precision_until_they_meet_an_activation():
    def forward(net, x):
        angles = torch.outer(torch.tensor([5000.0]), net.frequencies[:3].float())
        hidden = net.layer(x + net.table[:1]) @ net.rotation
        hidden = F.scaled_dot_product_attention(hidden * net.table.cos()[0], hidden, hidden)
        net.average.copy_(0.999 * net.average + 0.001 * hidden.detach().mean(0))
        return net.layer(hidden + torch.ones(WIDTH)), hidden, angles, net.table

    buffers = dict(table=torch.randn(2, WIDTH), rotation=torch.randn(WIDTH, WIDTH), average=torch.ones(WIDTH))
    members = {name: nn.Buffer(value) for name, value in buffers.items()}
    frequencies = nn.Buffer(torch.rand(WIDTH), persistent=False)
    model, x = Net(forward, layer=nn.Linear(WIDTH, WIDTH), frequencies=frequencies, **members), batch()
    shard_fn = ff.shard(model, compute_dtype=torch.bfloat16)
    got, params = ff.with_state(shard_fn)(shard_fn.init(), x)
    want = model(x)
    assert [(type(out), out.dtype) for out in got[:2]] == [(torch.Tensor, torch.bfloat16)] * 2
    torch.testing.assert_close(got[0].float(), want[0], rtol=0.05, atol=0.05)
    torch.testing.assert_close(got[2:], want[2:], rtol=0, atol=0)
    torch.testing.assert_close(params["average"], model.average, rtol=0, atol=5e-5)


@on_ranks(1)
def test_a_position_table_does_not_widen_the_model_in_evaluation():
    def forward(net, ids):
        return net.words(ids) + net.positions[ids] * 2

    model = Net(forward, words=nn.Embedding(8, 4), positions=nn.Buffer(torch.randn(8, 4)))
    shard_fn = ff.shard(model, compute_dtype=torch.bfloat16)
    assert shard_fn(shard_fn.init(), torch.arange(8)).dtype == torch.bfloat16


@on_ranks(3)
def test_a_write_keeps_the_precision_of_what_it_left_alone():
    model = build(Tower)
    shard_fn = ff.shard(model, compute_dtype=torch.bfloat16)
    mask = ff.with_state(shard_fn.method(lambda model: model.head.weight.data.tril_().sum()))
    assert torch.equal(mask(shard_fn.init())[1]["head.weight"].full_tensor(), model.head.weight.tril())


@on_ranks(2)
def test_inputs_are_cast_and_containers_stay_the_callers():
    def method(model, inputs, log):
        log.append((inputs["q"].dtype, inputs["ids"].dtype, inputs["q"] is inputs["k"]))

    shard_fn, x, log = ff.shard(Tower(), compute_dtype=torch.float16), batch(), []
    shard_fn.method(method)(shard_fn.init(), {"q": x, "k": x, "ids": torch.arange(3)}, log)
    assert log == [(torch.float16, torch.int64, True)]


@on_ranks(3)
def test_params_stored_narrow_compute_narrow():
    shard_fn = ff.shard(build(Tower))
    params = shard_fn.init().copy(torch.bfloat16)
    grads = ff.grad(shard_fn.method(lambda model: squared(lambda x: model(x.bfloat16()))))(params)
    assert {value.dtype for value in (*grads.values(), *ff.full_state_dict(params).values())} == {torch.bfloat16}
    assert ff.full_state_dict(params, dtype=torch.float32)["head.bias"].dtype == torch.float32
