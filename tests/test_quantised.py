"""QLoRA with bitsandbytes' and torchao's weights, against the unsharded quantised model."""

import functools

import pytest
import torch
from ranks import on_ranks, rank, world_size
from reference import assert_same, average_gradients, seed
from torch import nn

import functional_fsdp as ff

WIDTH, RATE = 64, 0.05
KINDS = ["nf4 twice", "fp4", "nf4 in bfloat16", "llm.int8", "ao nf4", "ao int8"]


def quantised(kind, inputs=WIDTH, outputs=WIDTH):
    device = torch.get_default_device()
    layer = nn.Linear(inputs, outputs).requires_grad_(False)
    if kind.startswith("ao"):
        from torchao import quantization

        if kind == "ao int8":
            quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
        else:
            layer.weight = nn.Parameter(quantization.to_nf4(layer.weight, 32, 16), requires_grad=False)
        return layer
    import bitsandbytes as bnb

    with torch.device("cpu"):
        if kind == "llm.int8":
            packed = bnb.nn.Linear8bitLt(inputs, outputs, has_fp16_weights=False)
        else:
            storage = torch.bfloat16 if "bfloat16" in kind else torch.uint8
            options = {"compress_statistics": "twice" in kind, "quant_type": kind[:3], "quant_storage": storage}
            packed = bnb.nn.Linear4bit(inputs, outputs, **options)
    packed.load_state_dict(layer.state_dict())
    return packed.requires_grad_(False).to(device)


class Lora(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.base = quantised(kind, width, width)
        self.a, self.b = nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False)

    def forward(self, x):
        return (self.base(x) + self.b(self.a(x))).tanh()


def build(kind, start=0, width=WIDTH, depth=3):
    torch.manual_seed(start)
    return nn.Sequential(*(Lora(kind, width) for _ in range(depth)))


def squared(model, width=WIDTH):
    return model(torch.randn(5, width)).float().square().mean()


def trained(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def plain_step(model, step, loss=squared):
    seed(step)
    model.zero_grad()
    (value := loss(model)).backward()
    grads = average_gradients(model)
    torch.optim.SGD(trained(model).values(), RATE).step()
    return value, grads


def assert_trains_alike(plain, shard_fn, params, loss=squared):
    for step in range(2):
        want, want_grads = plain_step(plain, step, loss)
        seed(step)
        value, grads = ff.value_and_grad(lambda params: loss(functools.partial(shard_fn, params)))(params)
        assert_same({"loss": value}, {"loss": want})
        assert_same(ff.full_state_dict(grads), want_grads)
        params = params | {name: params[name] - RATE * grad for name, grad in grads.items()}
    assert_same(ff.full_state_dict(params.trainable()), trained(plain))
    return params


def bytes_of(state):
    """Of every plain tensor in a state dict."""
    found = {}
    for name, value in state.items():
        if hasattr(value, "__tensor_flatten__"):
            found |= bytes_of({f"{name}.{key}": getattr(value, key) for key in value.__tensor_flatten__()[0]})
        else:
            found[name] = value.dtype, value.shape, bytes(value.detach().cpu().flatten().view(torch.uint8).numpy())
    return found


def training_matches(kind):
    """Each rank quantises other weights, of which only rank 0's data and scales may count."""
    plain, model = build(kind), build(kind, start=rank())
    shard_fn = ff.shard(model, remat=world_size() == 2)
    params = shard_fn.init(donate=True)
    state = ff.full_state_dict(params)
    assert list(state) == list(plain.state_dict()) and bytes_of(state) == bytes_of(plain.state_dict())
    params = assert_trains_alike(plain, shard_fn, params)
    x = torch.randn(5, WIDTH)
    for layer in plain:  # It would repack, and round its scales.
        layer.base.support_avx512bf16_for_cpu = False
    for layer in model:
        layer.base.support_avx512bf16_for_cpu = True
    plain.eval(), model.eval()
    with torch.inference_mode():
        torch.testing.assert_close(shard_fn(params, x), plain(x), atol=2e-3 if kind == "llm.int8" else 1e-5, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(1, 2, 3)
def test_training_matches_the_unsharded_model(kind):
    training_matches(kind)


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(1, 2, cuda=True)
def test_training_matches_the_unsharded_model_on_cuda(kind):
    training_matches(kind)


@pytest.mark.parametrize("kind", ["nf4 twice", "llm.int8", "ao nf4", "ao int8"])
@on_ranks(3)
def test_adopt(kind):
    plain, model = build(kind), build(kind, start=rank())
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    adopted = ff.adopt(model)
    assert list(model.state_dict()) == list(plain.state_dict())
    with pytest.raises(ValueError, match="adopted already"):
        ff.shard(model)
    for step in range(2):
        want, _ = plain_step(plain, step)
        seed(step)
        optimizer.zero_grad()
        (value := squared(model)).backward()
        optimizer.step()
        assert_same({"loss": value}, {"loss": want})
    adopted.release()
    assert_same(trained(model), trained(plain))
    assert bytes_of(model[1].base.state_dict()) == bytes_of(plain[1].base.state_dict())
    x = torch.randn(5, WIDTH)
    torch.testing.assert_close(model(x), plain(x))
