"""Real models against their unsharded selves. `EXHAUSTIVE=1` runs them all, and otherwise a varied few run."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_map_only

import functional_fsdp as ff
from tests.harness.architectures import ARCHITECTURES
from tests.harness.architectures.inputs import text
from tests.harness.architectures.of_transformers import transformer
from tests.harness.ranks import EXHAUSTIVE, on_ranks
from tests.harness.reference import (
    NOISE_MARGIN,
    Program,
    assert_trains_alike,
    average_gradients,
    build,
    rounding_noise,
    seed,
    size,
    used,
)

QUICK = """
    OPTForCausalLM Gemma3nForCausalLM BartForConditionalGeneration Qwen2MoeForCausalLM MambaForCausalLM
    ResNetForImageClassification Wav2Vec2ForCTC LlavaForConditionalGeneration FluxTransformer2DModel DoRA VeRA
""".split()
# Evaluation makes these rescale their weights in place, or fill a cache from them.
CHANGED_BY_EVALUATION = ["RwkvForCausalLM", "LevitForImageClassification", "IBertForMaskedLM", "COFT"]
# PyTorch has no Fourier transform in bfloat16, so `model.bfloat16()` raises too.
WITHOUT_BFLOAT16 = ["FNetForMaskedLM"]
NAMES = list(ARCHITECTURES) if EXHAUSTIVE else QUICK


@pytest.mark.sample(cpu=2)
@pytest.mark.parametrize("name", NAMES)
@on_ranks(2)
def test_trains_alike(name):
    assert_trains_alike(ARCHITECTURES[name].program, by_grad=(True,))


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name in NAMES for kind in ARCHITECTURES[name].checkpoints])
@on_ranks(2)
def test_trains_alike_with_checkpointing(name, kind):
    assert_trains_alike(lambda: ARCHITECTURES[name].program(kind), by_grad=(True,))


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("name", CHANGED_BY_EVALUATION)
@on_ranks(2)
def test_trains_alike_between_evaluations(name):
    architecture = ARCHITECTURES[name]

    def loss(model, step):
        with torch.no_grad():
            score = architecture.loss(model.eval()(**architecture.draw()))
        return score + architecture.loss(model.train()(**architecture.draw()))

    assert_trains_alike(lambda: Program(architecture.model(), loss), by_grad=(True,))


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("name", [name for name in NAMES if name not in WITHOUT_BFLOAT16])
@on_ranks(2)
def test_bfloat16_gradients_are_near_the_float32_ones(name):
    architecture = ARCHITECTURES[name]
    want, got = unsharded_gradients(architecture, torch.float32), bfloat16_gradients(architecture)
    assert sorted(got) == sorted(want)
    assert all(grad.dtype == torch.float32 and grad.isfinite().all() for grad in got.values())
    # The whole gradient, and then each tensor at its own scale, unless it is noise or too small for a stable norm.
    noise, _ = rounding_noise(architecture.program)
    telling = [name for name, grad in want.items() if grad.numel() >= 8 and size(grad) > NOISE_MARGIN * noise[name]]
    limits = [(list(want), 0.1, 1.25), *(([name], 0.5, 4) for name in telling)]
    narrow = functools.cache(lambda: unsharded_gradients(architecture, torch.bfloat16))  # Not every model can.
    for names, of_its_length, of_the_narrow_error in limits:
        if (error := distance(got, want, names)) > of_its_length * length(want[name] for name in names):
            # Rounding alone can do this, by tipping a ReLU or a maximum the other way.
            assert error <= of_the_narrow_error * distance(narrow(), want, names), names


@pytest.mark.parametrize("name", WITHOUT_BFLOAT16)
@on_ranks(2)
def test_a_model_without_bfloat16_raises_as_it_does_unsharded(name):
    with pytest.raises(RuntimeError, match="Unsupported dtype BFloat16"):
        unsharded_gradients(ARCHITECTURES[name], torch.bfloat16)
    with pytest.raises(RuntimeError, match="Unsupported dtype BFloat16"):
        bfloat16_gradients(ARCHITECTURES[name])


@on_ranks(2)
def test_a_position_table_that_grows_is_named():
    shard_fn = ff.shard(transformer("FSMTForConditionalGeneration", max_position_embeddings=4))
    with pytest.raises(RuntimeError, match=r"model\.encoder\.embed_positions\.weight"):
        ff.with_state(shard_fn)(shard_fn.init(), **text())


if EXHAUSTIVE:  # Another pool of ranks has to import the libraries again.

    @pytest.mark.parametrize("name", QUICK)
    @on_ranks(3)
    def test_trains_alike_on_uneven_shards(name):
        assert_trains_alike(ARCHITECTURES[name].program, by_grad=(True,))


def unsharded_gradients(architecture, dtype):
    model = build(architecture.model).to(dtype)
    seed(0)
    inputs = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, architecture.draw())
    architecture.loss(model(**inputs)).backward()
    return average_gradients(model.float())


def bfloat16_gradients(architecture):
    shard_fn = ff.shard(build(architecture.model), compute_dtype=torch.bfloat16)
    params = shard_fn.init()

    def loss(params):
        out, _ = ff.with_state(shard_fn)(params, **architecture.draw())
        return architecture.loss(out)

    seed(0)
    return used(ff.grad(loss)(params))


def length(tensors):
    return torch.cat([tensor.flatten().cpu() for tensor in tensors]).norm().item()


def distance(got, want, names):
    return length(got[name].cpu() - want[name].cpu() for name in names)
