"""QLoRA with bitsandbytes' and torchao's weights, against the unsharded quantised model."""

import functools
import importlib
import weakref

import pytest
import torch
from torch import nn

import functional_fsdp as ff
from benchmarks.meters import peak_bytes
from tests.harness.ranks import IS_PRETEND, on_ranks, rank, world_size
from tests.harness.reference import assert_same, average_gradients, seed

if IS_PRETEND:  # bitsandbytes would try to compile these at every call, and Triton is missing.
    from bitsandbytes.backends.default import ops

    for name in ("_dequantize_4bit_compute", "_dequantize_blockwise_compute"):
        setattr(ops, name, getattr(ops, name).__wrapped__)

WIDTH, RATE = 64, 0.05
KINDS = ["nf4 twice", "fp4", "nf4 in bfloat16", "llm.int8", "ao nf4", "ao int8"]
FAMILIES = ["nf4 twice", "llm.int8", "ao nf4", "ao int8"]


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


@pytest.mark.parametrize("kind", FAMILIES)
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


def llama(library):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    if library == "bitsandbytes":
        model = importlib.import_module("examples.qlora").base_model()
    else:
        from torchao.quantization import to_nf4

        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
        for layer in (module for module in model.model.modules() if isinstance(module, nn.Linear)):
            layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 32, 16), requires_grad=False)
    return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)).train()


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
@on_ranks(3)
def test_peft_on_llama(library):
    def loss(model):
        tokens = torch.randint(32, (2, 6))
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    plain, shard_fn = llama(library), ff.shard(llama(library))
    assert_trains_alike(plain, shard_fn, shard_fn.init(donate=True), loss)


@pytest.mark.slow
@on_ranks(2)
def test_the_example_learns_and_exports_its_adapter(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", str(rank()))
        losses = importlib.import_module("examples.qlora").main(tmp_path, steps=6)  # It compares the logits itself.
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("kind", FAMILIES)
@on_ranks(2)
def test_weights_are_stored_and_sent_quantised_and_none_is_held(kind):
    width, depth = 384, 12  # Narrower layers would be merged.
    model = build(kind, width=width, depth=depth)
    layer = sum(len(data) for _, _, data in bytes_of(model[0].state_dict()).values())
    dense = 4 * width**2
    assert layer < dense / (6 if "nf4" in kind else 3.5)
    shard_fn = ff.shard(model)
    weight = model[0].base.weight
    inner = getattr(weight, weight.__tensor_flatten__()[0][0]) if kind.startswith("ao") else weight
    memory = weakref.ref(inner.untyped_storage())
    del inner
    params = shard_fn.init(donate=True)
    assert memory() is None
    assert all(value.is_meta or value.numel() < 256 for value in model.state_dict().values())
    assert sum(leaf.to_local().nbytes for leaf in params.values()) == pytest.approx(depth * layer / 2, rel=0.02)

    before, x = shard_fn.counters().bytes_sent, torch.randn(1, width, requires_grad=True)
    with torch.no_grad():
        shard_fn(params, x)
    assert shard_fn.counters().bytes_sent - before == pytest.approx(depth * layer / 2, rel=0.02)

    def held(after):
        """The peak of a run that ends by taking more memory than all that it has freed."""
        kept = []
        return peak_bytes(lambda: kept.extend([after(), torch.empty(2**25, dtype=torch.uint8)]), x.device) - 2**25

    assert held(lambda: shard_fn(params, x)) < 4 * layer  # The window, and small activations.


@pytest.mark.parametrize("kind", ["nf4 in bfloat16", *FAMILIES])
@on_ranks(2)
def test_no_dtype_option_casts_data_or_scales(kind):
    plain, shard_fn = build(kind), ff.shard(build(kind), compute_dtype=torch.float16)
    params, x = shard_fn.init(), torch.randn(5, WIDTH)
    for layer in plain:
        layer.a.half(), layer.b.half()
        layer.base.bias.data = layer.base.bias.data.half()
    torch.testing.assert_close(shard_fn(params, x), plain(x.half()), atol=0, rtol=0)
    assert bytes_of(ff.full_state_dict(params, dtype=torch.float16)) == bytes_of(plain.state_dict())
    assert bytes_of(ff.full_state_dict(params.copy(torch.float16))) == bytes_of(plain.state_dict())


@pytest.mark.parametrize("kind", ["nf4 twice", "llm.int8"])
@on_ranks(2, device="cpu")
def test_a_layer_casts_its_bias_to_its_input(kind):
    plain, model = (build(kind, depth=1)[0].base for _ in range(2))
    x, bias = torch.randn(5, WIDTH, dtype=torch.bfloat16), model.bias.clone()
    ff.adopt(model)
    for _ in range(2):
        results = []
        for layer in (model, plain):
            (out := layer(given := x.clone().requires_grad_())).square().sum().backward()
            results.append((out, given.grad))
        torch.testing.assert_close(*results, atol=0, rtol=0)
    assert torch.equal(model.bias.full_tensor(), bias)


@pytest.mark.parametrize("kind", FAMILIES)
@on_ranks(3)
def test_state_dicts_and_checkpoints(kind, tmp_path):
    plain, x = build(kind), torch.randn(5, WIDTH)
    plain(x)  # An 8-bit layer moves its scales when it first runs.
    source = ff.shard(plain).init()
    state, other = ff.full_state_dict(source), build(kind, start=1)
    if kind != "nf4 twice":  # Linear4bit refuses its own state dict.
        other.load_state_dict(state, strict=True)
        assert torch.equal(other(x), plain(x))
    else:
        layer = other[0].base
        stats = {key: value for key, value in state.items() if key.startswith("0.base.weight.")}
        layer.weight = type(layer.weight).from_prequantized(
            state["0.base.weight"], stats, device=x.device, module=layer
        )
        layer.bias.copy_(state["0.base.bias"])
        assert torch.equal(layer(x), plain[0].base(x))
    shard_fn = ff.shard(build(kind, start=2))
    like = shard_fn.init(donate=True)
    ff.save(tmp_path / "saved", source)
    loaded = ff.load(tmp_path / "saved", like), shard_fn.init(tmp_path / "saved")
    for params in (*loaded, shard_fn.init(state if rank() == 0 else {})):
        assert torch.equal(shard_fn(params, x), plain(x))


@on_ranks(2)
def test_ranks_that_quantise_in_other_ways_are_refused():
    shard_fn = ff.shard(build(["nf4", "fp4"][rank()]))
    with pytest.raises(ff.RankError, match="quantisation"):
        shard_fn.init()


class Opaque(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return torch.Tensor._make_wrapper_subclass(cls, args[0].shape)


@on_ranks(1)
def test_what_cannot_work_is_refused(tmp_path):
    import bitsandbytes as bnb
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    unknown, parametrized = nn.Linear(8, 8), nn.Linear(8, 8)
    unknown.weight = nn.Parameter(torch.Tensor._make_wrapper_subclass(Opaque, (8, 8)), requires_grad=False)
    replace_parameter_4bit(parametrized, "weight")
    for model, words in [
        (quantised("ao nf4").requires_grad_(), "weight is a NF4Tensor and requires a gradient"),
        (unknown, "weight is a Opaque"),
        (bnb.nn.Linear4bit(8, 8), "not quantised yet"),
        (bnb.nn.Linear8bitLt(8, 8, has_fp16_weights=False), "not quantised yet"),
        (parametrized, "belongs to no Params4bit"),
    ]:
        with pytest.raises(ValueError, match=words):
            ff.shard(model)

    shard_fn, x = ff.shard(quantised("nf4")), torch.randn(WIDTH)
    params = shard_fn.init(donate=True)
    assert list(params.unfreeze("*").trainable()) == ["bias"]
    with pytest.raises(ValueError, match="quantised"):
        ff.export(params, tmp_path)
    with pytest.raises(ValueError, match="a seed cannot give it"):
        shard_fn.init(seed=0)
    with pytest.raises(ValueError, match=r"missing: weight\.nf4"):
        shard_fn.init(quantised("fp4").state_dict())
    with pytest.raises(ValueError, match="cannot be trained"):
        shard_fn(params | {"weight.absmax": params["weight.absmax"].detach().requires_grad_()}, x)
    with pytest.raises(ValueError, match="cannot go from"):
        shard_fn(params | {"weight.absmax": params["weight.absmax"].half()}, x)
    with pytest.raises(ValueError, match="has only a part of the quantised weight"):
        ff.shard(quantised("llm.int8")).init(nn.Linear(WIDTH, WIDTH).state_dict(), missing=["SCB"])
    with pytest.raises(ValueError, match=r"quantised as a plain torch\.float32 tensor"):
        ff.shard(quantised("ao int8")).init(nn.Linear(WIDTH, WIDTH).state_dict())


@pytest.mark.parametrize("kind", ["nf4 twice", "llm.int8"])
@on_ranks(1)
def test_with_compile_and_offload(kind):
    shard_fn = ff.shard(build(kind), compile={"backend": "aot_eager"}, offload=True)
    assert_trains_alike(build(kind), shard_fn, shard_fn.init(donate=True))
