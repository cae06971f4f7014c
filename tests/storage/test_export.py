"""An export opens in the library that the model came from."""

import copy
import importlib.util
import json
import sys
from unittest import mock

import pytest
import safetensors.torch
import torch

import functional_fsdp as ff
from functional_fsdp.__main__ import main
from tests.harness.ranks import on_ranks, rank
from tests.harness.reference import assert_same, shards
from tests.layout.test_quantised import FAMILIES, build
from tests.storage.test_checkpoint import Net
from tests.storage.test_load import TOKENS, assert_same_logits, on_meta, once, tiny


def trained(model):
    """Params that differ from the model's own weights."""
    shard_fn = ff.shard(model)
    params = shard_fn.init()
    torch.manual_seed(1)
    changes = {name: leaf.full_tensor() + 0.1 * torch.randn(leaf.shape) for name, leaf in params.trainable().items()}
    return shard_fn, params | changes


def index_of(folder):
    return json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]


@on_ranks(1, 3)
def test_a_plain_model_in_several_files_then_in_one(tmp_path):
    shard_fn, params = trained(Net())
    folder, want = tmp_path / "modèle final", ff.full_state_dict(params)
    ff.export(params, folder, max_file_bytes=64, dtype=torch.bfloat16, rename={"^gate": "door"})
    assert len(set(index_of(folder).values())) > 2
    got = {name: safetensors.torch.load_file(folder / file)[name] for name, file in index_of(folder).items()}
    cast = {k.replace("gate", "door"): v.bfloat16() if k in params.trainable() else v for k, v in want.items()}
    assert_same(got, {name: value for name, value in cast.items() if name != "head.weight"}, tolerance=0)
    ff.export(params, folder)
    assert sorted(file.name for file in folder.iterdir()) == ["model.safetensors", "model.safetensors.index.json"]
    assert_same(shards(shard_fn.init(folder)), shards(params), tolerance=0)
    ff.export(params, folder / "one.safetensors")
    safetensors.torch.load_model(model := Net(), folder / "one.safetensors")
    assert_same(model.state_dict(), want, tolerance=0)


def test_the_progress_bar_and_bad_arguments(tmp_path, capsys):
    model = Net()
    params = ff.shard(model, device="cpu").init()
    ff.export(params, tmp_path)
    assert "Exporting: 100%" in capsys.readouterr().err
    for options, error, message in [
        ({"dtype": "bf16"}, TypeError, "floating torch.dtype"),
        ({"max_file_bytes": "5GB"}, ValueError, "positive number"),
        ({"merge": True}, ValueError, "peft model"),
        ({"rename": {"gate": "idle"}}, ValueError, "would both be named"),
    ]:
        with pytest.raises(error, match=message):
            ff.export(params, tmp_path, **options)
    with pytest.raises(FileExistsError, match="is a file"):
        ff.export(params, tmp_path / "model.safetensors.index.json")


@pytest.mark.sample(cpu=2)
@on_ranks(3)
@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2", "bert"])
def test_transformers_opens_it(tmp_path, kind):
    shard_fn, params = trained(model := tiny(kind))
    ff.export(params, tmp_path / "ours", max_file_bytes=30_000, progress=False)
    opened, report = type(model).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    assert_same(opened.state_dict(), ff.full_state_dict(params), tolerance=0)
    assert (opened.get_output_embeddings().weight is opened.get_input_embeddings().weight) == (kind != "mixtral")
    model.save_pretrained(tmp_path / "theirs", max_shard_size="30kB")
    assert rank() or index_of(tmp_path / "ours").keys() == index_of(tmp_path / "theirs").keys()
    assert_same_logits(shard_fn, params, opened)
    ff.export(params, tmp_path / "half", dtype=torch.bfloat16, progress=False)
    assert type(model).from_pretrained(tmp_path / "half").dtype == torch.bfloat16


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("diffusers"), reason="needs diffusers")
@on_ranks(3)
def test_diffusers_opens_it(tmp_path):
    from diffusers import UNet2DModel

    def make():
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        return UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, layers_per_block=1, **blocks)

    _shard_fn, params = trained(make())
    for size in (10**4, 10**9):
        ff.export(params, tmp_path, max_file_bytes=size, progress=False)
        assert_same(UNet2DModel.from_pretrained(tmp_path).state_dict(), ff.full_state_dict(params), tolerance=0)
    assert_same(shards(ff.shard(on_meta(make)).init(tmp_path)), shards(params), tolerance=0)


@pytest.mark.sample(cpu=2)
@on_ranks(3)
@pytest.mark.parametrize("method", ["lora", "dora", "ia3", "tied embedding", "tokens"])
def test_peft_opens_the_adapter_and_transformers_the_merged_model(tmp_path, method):
    import peft

    config = {
        "lora": lambda: peft.LoraConfig(target_modules="all-linear", modules_to_save=["norm"], task_type="CAUSAL_LM"),
        "dora": lambda: peft.LoraConfig(target_modules=["v_proj"], use_dora=True, use_rslora=True),
        "ia3": lambda: peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
        "tied embedding": lambda: peft.LoraConfig(target_modules=["embed_tokens"]),
        "tokens": lambda: peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3, 4]),
    }[method]()
    base = tiny("llama")
    shard_fn, params = trained(peft.get_peft_model(copy.deepcopy(base), config).eval())
    before = shards(params)
    ff.export(params, tmp_path / "merged", merge=True, progress=False)
    assert_same_logits(shard_fn, params, type(base).from_pretrained(tmp_path / "merged"))
    ff.export(params, tmp_path / "adapter", progress=False)
    assert_same_logits(shard_fn, params, peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))
    assert_same(shards(params), before, tolerance=0)
    assert shard_fn(params, TOKENS.to(shard_fn.device)).logits.isfinite().all()


@on_ranks(3)
def test_what_an_adapter_would_lose_is_not_lost_silently(tmp_path):
    import peft

    _shard_fn, params = trained(peft.get_peft_model(tiny("llama"), peft.LoraConfig(target_modules=["q_proj"])))
    with mock.patch("warnings.warn") as warn:
        ff.export(params.unfreeze("*.model.norm"), tmp_path, progress=False)
    assert rank() or "norm.weight can be trained and is not in the adapter" in warn.call_args.args[0]
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    _shard_fn, params = trained(peft.get_peft_model(tiny("llama"), prompt))
    with pytest.raises(ValueError, match="PROMPT_TUNING adapter"):
        ff.export(params, tmp_path)


def lora(**options):
    import peft

    return peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["q_proj", "v_proj"], **options})


@on_ranks(3)
def test_after_add_adapter_it_writes_the_adapter_or_the_merged_model(tmp_path):
    base = tiny("llama")
    once(lambda: base.save_pretrained(tmp_path / "base"))
    model = type(base).from_pretrained(tmp_path / "base")
    model.add_adapter(lora(modules_to_save=["norm"]))
    once(lambda: model.save_pretrained(tmp_path / "theirs"))
    shard_fn, params = trained(model.eval())
    for merge in (True, False, True):  # Each replaces the other.
        ff.export(params, tmp_path / "ours", merge=merge, progress=False)
        assert_same_logits(shard_fn, params, type(base).from_pretrained(tmp_path / "ours"))
        ours, theirs = ({file.name for file in (tmp_path / name).iterdir()} for name in ("ours", "theirs"))
        assert (ours == theirs) != merge


@on_ranks(3)
def test_adapters_that_from_pretrained_would_miss_are_refused_or_merged(tmp_path):
    import peft

    model = peft.inject_adapter_in_model(lora(), tiny("llama"))
    shard_fn, params = trained(model)
    with pytest.raises(ValueError, match=r"adapters inside it.*merge=True"):
        ff.export(params, tmp_path, progress=False)
    ff.export(params, tmp_path, merge=True, progress=False)
    assert_same_logits(shard_fn, params, type(model).from_pretrained(tmp_path))
    ff.export(params, tmp_path / "own.safetensors", progress=False)
    assert_same(shards(shard_fn.init(tmp_path / "own.safetensors")), shards(params), tolerance=0)


@on_ranks(1, 3)
def test_merging_an_adopted_model_leaves_it_as_it_was(tmp_path):
    import peft

    model = peft.get_peft_model(tiny("llama"), lora(modules_to_save=["norm"])).eval()
    want, before = copy.deepcopy(model).merge_and_unload(), copy.deepcopy(model.state_dict())
    ff.export(ff.adopt(model).params, tmp_path, merge=True, progress=False)
    assert_same(type(want).from_pretrained(tmp_path).state_dict(), want.state_dict())
    assert_same(model.state_dict(), before, tolerance=0)
    tokens = TOKENS.to(want.device)
    assert_same({"logits": model(tokens).logits}, {"logits": want(tokens).logits})


@pytest.mark.parametrize("is_old", [False, True])
def test_a_model_that_init_filled_exports_its_sources_generation_config(tmp_path, is_old):
    from transformers import GenerationConfig

    settings = {"eos_token_id": [2, 7], "do_sample": True, "temperature": 0.6}
    (model := tiny("llama")).generation_config = GenerationConfig(**settings)
    model.save_pretrained(base := tmp_path / "base")
    if is_old:
        (base / "generation_config.json").unlink()
        (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | settings))
    model = on_meta(lambda: tiny("llama"))
    model.generation_config.max_new_tokens = 5
    ff.export(ff.shard(model, device="cpu").init(base), tmp_path / "out", progress=False)
    got = GenerationConfig.from_pretrained(tmp_path / "out")
    assert {name: getattr(got, name) for name in settings} == settings and got.max_new_tokens == 5


def test_keys_that_a_model_never_saves_are_left_out(tmp_path):
    (model := tiny("llama"))._keys_to_ignore_on_save = ["model.norm.weight"]
    ff.export(ff.shard(model, device="cpu").init(), tmp_path, progress=False)
    assert set(model.state_dict()) - set(index_of(tmp_path)) == {"model.norm.weight", "lm_head.weight"}


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("kind", [*FAMILIES, "nf4 in bfloat16"])
def test_the_command_line_casts_no_quantised_weight(tmp_path, kind):
    params = ff.shard(model := build(kind, depth=1), device="cpu").init()
    ff.save(tmp_path / "saved", params)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path), "--dtype", "float16"]) == 0
    want = {name: leaf.full_tensor() for name, leaf in params.items()}
    want |= {name: want[name].half() for name, _ in model.named_parameters() if name != "0.base.weight"}
    got = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)  # Codes may be stored as floats.


def test_the_work_of_a_full_state_dict_grows_no_faster_than_the_number_of_weights():
    def calls(count):
        params = ff.shard(torch.nn.ParameterList(torch.ones(4) for _ in range(count)), device="cpu").init()
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            ff.full_state_dict(params)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(600) < 11 * calls(60)
