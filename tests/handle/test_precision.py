"""Mixed precision: narrow compute, and shards, averages and exports in the stored dtype."""

import copy
import dataclasses
import functools
import itertools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import functional_fsdp as ff
from tests.harness.programs import Net, normed
from tests.harness.ranks import on_ranks, rank, world_size
from tests.harness.reference import (
    WIDTH,
    Tower,
    assert_same,
    average_gradients,
    batch,
    build,
    seed,
    squared,
    total,
    used,
)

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


# ---- The dtype of a result


@on_ranks(1)
def test_a_dtype_depends_on_no_size_and_no_mode():
    def forward(net, x):
        hidden = net.layer(x)
        mixed = [hidden * net.scale, hidden + net.table, hidden + net.table[:1], hidden.mean(0) - net.scale]
        return [str(tensor.dtype) for tensor in (*mixed, hidden.float() * net.scale, net.scale * hidden.sum())]

    buffers = {"scale": nn.Buffer(torch.rand(WIDTH)), "table": nn.Buffer(torch.rand(2, WIDTH))}
    shard_fn = ff.shard(Net(forward, layer=nn.Linear(WIDTH, WIDTH), **buffers), compute_dtype=torch.bfloat16)
    params = shard_fn.init()
    params["layer.weight"].requires_grad_()
    for shape, is_enabled in itertools.product([(1, WIDTH), (2, WIDTH), (3, 2, WIDTH)], (True, False)):
        with torch.set_grad_enabled(is_enabled):
            assert shard_fn(params, torch.ones(shape)) == ["torch.bfloat16"] * 4 + ["torch.float32"] * 2


# ---- Writes


def sharded(how, model, fn):
    """Returns a function that runs `fn(model, ...)` as one call, and one that returns the whole state."""
    if how == "adopt":
        model.forward = functools.partial(fn, model)
        adopted = ff.adopt(model, compute_dtype=torch.bfloat16)
        return model, lambda: ff.full_state_dict(adopted.params)
    shard_fn = ff.shard(model, compute_dtype=torch.bfloat16)
    state = [shard_fn.init()]

    def run(*args, **kwargs):
        out, state[0] = ff.with_state(shard_fn.method(fn))(state[0], *args, **kwargs)
        return out

    return run, lambda: ff.full_state_dict(state[0])


def stores():
    """Weights `w` and `v`, with uneven shards, and a buffer `b`."""
    weights = {name: nn.Parameter(torch.randn(7, 5)) for name in "wv"}
    return Net(None, b=nn.Buffer(torch.randn(7, 5)), unsaved=nn.Buffer(torch.randn(7, 5), persistent=False), **weights)


# `x` is an activation, with values that bfloat16 holds. Each line is run twice, on a model of its own.
WRITES = """
m.w.lerp_(m.v, 0.001)
m.w.data.mul_(0.999).add_(m.v.data, alpha=0.001)
m.w.copy_(0.999 * m.w + 0.001 * m.v)
m.w.data = m.w.data * 0.999 + m.v.data * 0.001
m.w.sub_(0.001 * (m.w - m.v))
m.w.data, m.v.data = m.v.data, m.w.data.mul_(1.001)
torch._foreach_lerp_([m.w, m.v[0]], [m.v, m.b[1]], 0.001)
torch._foreach_add_([m.w], torch._foreach_mul([m.v], 0.001))
torch.add(m.w, m.v, alpha=0.001, out=m.w)
F.normalize(m.w, out=m.w)
m.w.data = F.normalize(m.w - x / 1024).clamp(-0.5, 0.5)
m.w.data = m.w + x
m.w.data += (m.v[:, :2].float() @ m.v[:2].float()).to(m.w.dtype) / 100
m.w[1:3] = m.v.t()[:2, :5] * 1.001
m.w[torch.tensor([0, 5])] += 0.001
m.w.t()[2].add_(0.001); m.v.copy_(m.w * 1.001)
m.w.copy_(torch.cat(m.w.chunk(2)[::-1]) * 1.001)
m.w.addmm_(m.v[:, :2], m.v[:2], alpha=0.001)
m.w.copy_(torch.ones_like(m.w)); m.v.fill_(1.001)
m.w.copy_(torch.full((7, 5), 1.001))
torch.manual_seed(0); nn.init.normal_(m.w)
F.embedding(torch.tensor([1, 6]), m.w, max_norm=1.0)
new = m.w.data.clone(); new += x / 1024; new[0].mul_(1.001); m.w.data = new
new = m.w.clone(); m.w.data = new; new.mul_(1.001); m.w.mul_(1.001); m.v.copy_(new)
new = m.w.to(torch.float32, copy=True); new += 0.001; m.w.copy_(new)
new = torch.zeros_like(m.w); new += m.w / 3; new += m.v / 3; m.w.copy_(new)
old = m.w.clone(); m.w.copy_(m.v); m.v.copy_(old * 1.001)
new = m.w - x / 1024; x.data.zero_(); m.w.copy_(new)
new = m.w * 1.001; new.zero_(); new.data.add_(1); m.w.copy_(new)
new = m.w * 1.001; F.threshold(new, 100, 2, inplace=True); m.w.copy_(new)
m.w.data = m.w.data * m.b
m.w.copy_(m.b); m.b.mul_(1.001)
m.load_state_dict({name: value * 1.001 for name, value in m.state_dict().items()})
m.b.lerp_(m.w, 0.001)
m.b.sub_(0.001 * (m.b - m.w))
m.b.copy_(0.999 * m.b + x / 1024)
m.b = 0.999 * m.b + x / 1024; m.b = (0.999 * m.b + x / 1024 - x / 512).detach()
m.b.data = torch.where(x > 0, 0.999 * m.b.data + x / 1024, m.b)
m.b[torch.tensor([2, 3])] = m.b[torch.tensor([3, 2])].lerp(x[:2], 0.001)
m.unsaved = 0.999 * m.unsaved + x / 1024; m.b.copy_(m.unsaved)
""".strip().splitlines()


@pytest.mark.parametrize("how", ["shard", "adopt"])
@on_ranks(3)
def test_a_write_is_computed_in_the_stored_precision(how):
    @torch.no_grad()
    def write(model, x):
        for line, inner in zip(WRITES, model, strict=True):
            exec(line, globals(), {"m": inner, "x": x.clone()})

    def make():
        return nn.ModuleList(stores() for _ in WRITES)

    plain, x = build(make), torch.randn(7, 5).bfloat16().float()
    run, state = sharded(how, build(make), write)
    for _ in range(2):
        run(x)
        write(plain, x)
    got, want = state(), plain.state_dict()
    wrong = [name for name in want if not torch.allclose(got[name].cpu(), want[name].cpu(), 1e-6, 1e-6)]
    assert not wrong, "\n".join(f"{name}: {WRITES[int(name.split('.')[0])]}" for name in wrong)


@pytest.mark.parametrize("how", ["shard", "adopt"])
@on_ranks(3)
def test_a_write_is_undone_by_a_later_call(how):
    def step(model, what):
        if what == "look":
            model.kept = model.w.detach().clone()
        elif what == "swap":
            model.kept, model.change = model.w.detach().clone(), model.w.detach() * model.v.detach()
            model.w.data.zero_()
            model.v.data += model.change
        else:
            model.w.data.copy_(model.kept)
            model.v.data -= model.change

    run, state = sharded(how, build(stores), step)
    run("swap")
    run("restore")
    assert_same(state(), build(stores).state_dict(), 1e-7)
    run("look")
    with pytest.raises(RuntimeError, match="w would be written from a tensor that an earlier call"):
        run("restore")


@on_ranks(3)
def test_an_adopted_weight_is_restored_after_a_backward_pass():
    def step(model):
        loss = (model.v * model.v).sum()
        old = model.w.data.clone()
        model.w.data.zero_()
        loss.backward()
        model.w.data = old

    run, state = sharded("adopt", build(stores), step)
    run()
    assert_same(state(), build(stores).state_dict(), 0)


@on_ranks(2)
def test_an_average_that_is_no_buffer_follows_the_stored_weight():
    @torch.no_grad()
    def follow(model):
        shadow.sub_(0.5 * (shadow - model.w))

    shadow, (run, _) = torch.zeros(7, 5), sharded("shard", build(stores), follow)
    run()
    assert type(shadow) is torch.Tensor and torch.equal(shadow, build(stores).w / 2)


@on_ranks(3)
def test_training_goes_on_after_a_write_and_ranks_may_differ():
    def loss(model):
        with torch.no_grad():
            model.head.weight.mul_(1.001)
            if rank() == 1:
                model.shadow.lerp_(model.stem.weight, 0.001)
        return model(torch.ones(2, WIDTH) * rank()).float().square().mean()

    def make():
        model = Tower()
        model.shadow = nn.Buffer(torch.ones(WIDTH, WIDTH))
        return model

    plain, shard_fn = build(make), ff.shard(build(make), compute_dtype=torch.bfloat16)
    params = shard_fn.init()
    for _ in range(3):
        grads, params = ff.grad(ff.with_state(shard_fn.method(loss)), has_aux=True)(params)
        plain.zero_grad()
        loss(plain).backward()
        assert_same(used(grads), average_gradients(plain), 0.02)
    assert_same(dict(params), plain.state_dict(), 1e-7)


@on_ranks(2)
def test_arithmetic_on_weights_sends_no_more_and_leaves_ordinary_tensors():
    def forward(net, x):
        net.kept = F.normalize(net.layer.weight) * 2
        return x @ net.kept + net.layer.bias.exp()

    def sent(forward):
        model = Tower(lambda: Net(forward, layer=nn.Linear(WIDTH, WIDTH)))
        shard_fn = ff.shard(model, compute_dtype=torch.bfloat16)
        out, _ = ff.with_state(shard_fn)(params := shard_fn.init(), batch())
        before = shard_fn.counters()
        ff.with_state(shard_fn)(params, batch())
        assert type(out) is type(getattr(model.blocks[0], "kept", out)) is torch.Tensor
        return shard_fn.counters().gathers - before.gathers

    assert sent(forward) == sent(lambda net, x: net.layer(x))


@on_ranks(2)
def test_statistics_that_are_frozen_weights_are_not_rounded():
    def loss(model, x):
        return F.batch_norm(model.layer(x), model.mean, model.var, training=True, momentum=0.001)[0].float().sum()

    def make():
        statistics = {name: nn.Parameter(torch.rand(WIDTH) + 1, requires_grad=False) for name in ("mean", "var")}
        return Net(None, layer=nn.Linear(WIDTH, WIDTH, bias=False), **statistics)

    plain, x, shard_fn = build(make), batch(), ff.shard(build(make), compute_dtype=torch.bfloat16)
    grads, params = ff.grad(ff.with_state(shard_fn.method(loss)), has_aux=True)(shard_fn.init(), x)
    loss(plain, x).backward()
    assert_same(used(grads), average_gradients(plain), 0.05)
    assert_same(ff.full_state_dict(params), plain.state_dict(), 1e-5)


# ---- Arguments


@dataclasses.dataclass
class Cache:
    keys: torch.Tensor
    length: int = 0


@dataclasses.dataclass
class Registered(Cache):
    pass


pytree.register_dataclass(Registered)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("how", ["shard", "adopt"])
@on_ranks(2)
def test_the_model_writes_to_the_callers_arguments(how, mode):
    def decode(model, x, table, rows, caches, total):
        key = model.stem(x)
        assert table is table["itself"] and table["keys"].dtype == key.dtype
        table["keys"][table["length"]] = key
        table["length"] += 1
        table["pair"][0].data[0].copy_(key)
        rows.append(rows.pop(0).index_copy_(0, torch.tensor([1]), key[None]))
        for cache in caches:
            cache.keys[cache.length] = key
            cache.length += 1
        total += 0.001
        return table["keys"].sum(0)

    def loop(run):
        seed(0)
        start = lambda: torch.full((4, WIDTH), 1.001)  # noqa: E731
        keys, rows, total = start(), [start(), start()], torch.ones(())
        table = {"keys": keys, "length": 0, "pair": (start(), None)}
        table["itself"] = table
        caches = Cache(start()), Registered(start()), types.SimpleNamespace(keys=start(), length=0)
        for x in torch.randn(3, WIDTH):
            out = run(x, table, rows, caches, total=total)
        assert table["keys"] is keys and [table["length"], *(cache.length for cache in caches)] == [3] * 4
        filled = torch.stack([keys, table["pair"][0], *rows, *(cache.keys for cache in caches)])
        return filled, out.float(), filled[:, 3], total

    run, _ = sharded(how, build(Tower), decode)
    with mode():
        got, want = loop(run), loop(functools.partial(decode, build(Tower)))
    torch.testing.assert_close(got[:2], want[:2], rtol=0.02, atol=0.03)
    torch.testing.assert_close(got[2:], want[2:], rtol=0, atol=0)


@pytest.mark.parametrize("how", ["shard", "adopt"])
@on_ranks(2)
def test_a_gradient_goes_through_a_filled_argument_and_a_checkpoint_finds_the_casts(how):
    def fill(model, inputs, cache):
        cache[0] = checkpoint(lambda: model.stem(inputs["x"].tanh()).tanh(), use_reentrant=False)

    def gradient(run):
        seed(0)
        inputs, cache = {"x": batch().requires_grad_()}, torch.zeros(2, 4, WIDTH)
        run(inputs, cache)
        cache.square().sum().backward()
        return inputs["x"].grad

    run, _ = sharded(how, build(Tower), fill)
    torch.testing.assert_close(gradient(run), gradient(functools.partial(fill, build(Tower))), rtol=0.03, atol=0.03)


@on_ranks(1)
def test_arguments_that_share_memory_and_a_call_that_fails():
    run, _ = sharded("shard", Tower(), lambda model, pair: pair[0].fill_(1) + pair[1].sum())
    both = torch.zeros(3, 2)
    run([both[:, 0], both[:, 1]])
    assert both.tolist() == [[1, 0]] * 3
    with pytest.raises(RuntimeError, match="shares its memory"):
        run([both[:, 0], both])
    with pytest.raises(IndexError):
        run(given := [both])
    assert given[0] is both
