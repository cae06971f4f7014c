"""`sharded_loading` against the same `from_pretrained` without it."""

import contextlib
import copy
import gc

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh

import functional_fsdp as ff
from benchmarks.meters import peak_bytes
from tests.harness.ranks import EXHAUSTIVE, device, on_ranks, rank, world_size
from tests.harness.reference import assert_same, seed

from .test_quantised import RATE, assert_trains_alike, bytes_of, plain_step, trained

WORDS = 37


def quantisation(kind):
    from torchao.quantization import Int8WeightOnlyConfig
    from transformers import BitsAndBytesConfig, TorchAoConfig

    return {
        "nf4 twice": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
        "fp4 in bfloat16": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16),
        "llm.int8": BitsAndBytesConfig(load_in_8bit=True),
        "ao int8": TorchAoConfig(Int8WeightOnlyConfig()),
        "float": None,
    }[kind]


def write(folder, make):
    if rank() == 0:
        torch.manual_seed(0)
        make().save_pretrained(folder)
    if world_size() > 1:
        dist.barrier()
    return folder


def files(folder, architecture="llama", **sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2} | sizes
    config = AutoConfig.for_model(architecture, vocab_size=WORDS, num_key_value_heads=2, **sizes)
    return write(folder / "float", lambda: AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))


def load(folder, kind, is_sharded, **options):
    from transformers import AutoModelForCausalLM

    options |= {"quantization_config": quantisation(kind)} if kind not in (None, "float") else {}
    with torch.device("cpu"), ff.sharded_loading() if is_sharded else contextlib.nullcontext():
        return AutoModelForCausalLM.from_pretrained(folder, device_map={"": device()}, **options)


def with_adapters(model, **options):
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training

    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    return get_peft_model(prepare_model_for_kbit_training(model, use_gradient_checkpointing=False), config).train()


def loss(model):
    tokens = torch.randint(WORDS, (2, 6))
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def assert_same_bits(params, plain):
    assert bytes_of(ff.full_state_dict(params)) == bytes_of(plain.state_dict())


@pytest.mark.sample(cpu=1, cuda=1)
@pytest.mark.parametrize("is_stored_quantised", [False, True])
@pytest.mark.parametrize("kind", ["nf4 twice", "llm.int8", "ao int8", *["fp4 in bfloat16"] * EXHAUSTIVE])
@on_ranks(3)
def test_the_same_bits_and_the_same_training(kind, is_stored_quantised, tmp_path):
    folder = files(tmp_path, tie_word_embeddings=True)
    if is_stored_quantised:
        folder = write(tmp_path / "quantised", lambda: load(tmp_path / "float", kind, is_sharded=False))
    options = {"dtype": torch.float32} if kind == "ao int8" else {}  # peft casts the others.
    plain, model = (
        with_adapters(load(folder, None if is_stored_quantised else kind, is_sharded, **options))
        for is_sharded in (False, True)
    )
    shard_fn = ff.shard(model)
    params = shard_fn.init()
    assert_same_bits(params, plain)
    assert_trains_alike(plain, shard_fn, params, loss)
    with pytest.raises(ValueError, match="have no values"):
        shard_fn.init()


@on_ranks(*[1] * EXHAUSTIVE, 3)
def test_what_needs_values_before_adoption_gets_them(tmp_path):
    folder, models = files(tmp_path), []
    for is_sharded in (False, True):
        model = load(folder, "nf4 twice", is_sharded)
        ff.explain(model, ranks=2)
        torch.manual_seed(0)
        model.resize_token_embeddings(WORDS + 3, mean_resizing=False)
        model = copy.deepcopy(model.to(device()))
        models.append(with_adapters(model, use_dora=True, modules_to_save=["lm_head"]))
    plain, model = models
    optimizer = torch.optim.SGD(trained(model).values(), RATE)
    adopted = ff.adopt(model)
    assert_same_bits(adopted.params, plain)
    plain_step(plain, 0, loss)
    seed(0)
    loss(model).backward()
    optimizer.step()
    assert_same(trained(adopted.release()), trained(plain))


@on_ranks(3, device="cpu")
def test_writes_through_views_are_kept(tmp_path):
    folder = files(tmp_path)
    plain, model = (load(folder, "float", is_sharded) for is_sharded in (False, True))
    for one in (plain, model):
        one.lm_head.weight.data[5:30, ::2] = one.model.embed_tokens.weight.data[:25].T.T[:, :32]
        one.model.layers[0].mlp.up_proj.weight.detach().t().view(torch.int16).add_(1)
        one.model.layers[0].mlp.gate_proj.weight = torch.nn.Parameter(one.model.layers[1].mlp.down_proj.weight.data.T)
        one.model.layers[1].mlp.down_proj.weight.data = torch.ones(64, 80, dtype=torch.bfloat16)
        one.register_buffer("kept", one.lm_head.weight.detach().clone())
    assert_same_bits(ff.shard(model.float()).init(), plain.float())


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])  # Transposed weights, and experts that stay floats.
@on_ranks(2, device="cpu")
def test_other_architectures_on_another_mesh(architecture, tmp_path):
    folder = files(tmp_path, architecture)
    plain, model = (load(folder, "nf4 twice", is_sharded) for is_sharded in (False, True))
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    assert_same_bits(ff.adopt(model, mesh=mesh, offload=True).params, plain)


@pytest.mark.slow
@pytest.mark.parametrize("is_stored_quantised", [False, True])
@on_ranks(3, device="cpu")
def test_no_rank_holds_the_quantised_model(is_stored_quantised, tmp_path):
    folder, kind = files(tmp_path, hidden_size=128, intermediate_size=128, num_hidden_layers=24), "llm.int8"
    plain = load(folder, kind, is_sharded=False)
    whole = sum(tensor.nbytes for tensor in plain.state_dict().values())
    if is_stored_quantised:
        folder, kind = write(tmp_path / "quantised", lambda: plain), None
    gc.collect()
    peak = peak_bytes(lambda: ff.adopt(load(folder, kind, is_sharded=True)), torch.device("cpu"))
    assert whole / 4 < peak < whole / 2, (peak, whole)


@on_ranks(2, device="cpu")
def test_what_cannot_work_is_refused(tmp_path):
    folder = files(tmp_path)
    models = [load(folder, "float", is_sharded) for is_sharded in (True, False)]
    with pytest.raises(TypeError, match="Adopt the model first"):
        torch.save(models[0].state_dict(), tmp_path / f"{rank()}.pt")
    with pytest.raises(TypeError, match="Adopt the model first"):
        save_file(models[0].state_dict(), tmp_path / f"{rank()}.safetensors")
    models[0].twin = torch.nn.Parameter(models[0].lm_head.weight.data)
    with pytest.raises(ValueError, match="same memory"):
        ff.adopt(models[0])
    del models[0].twin
    with pytest.raises(ValueError, match="sharded_loading on all ranks"):
        ff.adopt(models[rank()])
