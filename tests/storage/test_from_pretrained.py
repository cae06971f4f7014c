"""`init` against the `from_pretrained` of transformers, diffusers and peft, on the same folders."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import functional_fsdp as ff
from tests.harness.architectures import ARCHITECTURES
from tests.harness.ranks import EXHAUSTIVE, on_ranks, rank, world_size
from tests.harness.reference import assert_same
from tests.storage.test_load import TOKENS, on_meta, once, prefixed, tiny

MOVES_ITS_TENSORS = True


def loaded(model, source, **options):
    return dict(ff.full_state_dict(ff.shard(model).init(source, **options)))


def assert_loads_as(want, model, source, **options):
    assert_same(loaded(model, source, **options), want.state_dict(), tolerance=0)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def llama():
    return tiny("llama")


def vae():
    return ARCHITECTURES["AutoencoderKL"].build()


SMALL = {"max_shard_size": "30KB"}
SAVES = {  # The options of each save into one folder.
    "whole, then split": ({}, SMALL),
    "split, then whole": (SMALL, {}),
    "a variant after": ({}, {"variant": "fp16"}),
    "a variant's shards after": (SMALL, {"variant": "fp16", **SMALL}),
}


@on_ranks(2, device="cpu")
@pytest.mark.sample(cpu=2)
@pytest.mark.parametrize("saves", SAVES)
@pytest.mark.parametrize("make", ["llama", "vae"])
def test_of_several_saves_in_a_folder_the_librarys_choice_is_loaded(tmp_path, make, saves):
    make = globals()[make]
    folder = tmp_path / "model"
    for number, options in enumerate(SAVES[saves]):
        make().save_pretrained(own := tmp_path / f"{rank()}-{number}", **options)
        once(lambda own=own: shutil.copytree(own, folder, dirs_exist_ok=True))
    assert_loads_as(type(make()).from_pretrained(folder), on_meta(make), folder)


@on_ranks(1, device="cpu")
def test_what_a_config_says_of_the_weights(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    llama().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", transformers_weights="tuned.safetensors")
    assert_same(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict(), tolerance=0)
    assert_loads_as(model, on_meta(llama), tmp_path)

    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    state = load_file(tmp_path / "tuned.safetensors")
    save_file({name: value.to(torch.float8_e4m3fn) for name, value in state.items()}, tmp_path / "tuned.safetensors")
    with pytest.raises(ValueError, match="is quantised as float8_e4m3fn, by fp8"):
        loaded(on_meta(llama), tmp_path)


@on_ranks(1, device="cpu")
def test_fp8_experts_are_refused_before_they_are_stacked(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    for name in [name for name in state if ".experts." in name]:
        state |= {name: state[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)}
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"experts\.0\.w\d\.weight is quantised.*weight_scale_inv"):
        loaded(on_meta(lambda: tiny("mixtral")), tmp_path, unexpected="*_scale_inv")


@on_ranks(2, device="cpu")
@pytest.mark.slow
def test_a_head_that_the_config_ties_and_the_file_does_not(tmp_path):
    """As in Flan-T5, whose config cannot say otherwise."""
    model = (make := ARCHITECTURES["T5ForConditionalGeneration"].build)()
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(tmp_path)
    ff.all_sum(0)
    with pytest.raises(ValueError, match="tied in the model, but differ") as caught:
        loaded(empty := on_meta(make), tmp_path)
    exec(re.search(r"model\.get_submodule.*clone\(\)\)", str(caught.value))[0], {"torch": torch, "model": empty})
    assert_loads_as(type(model).from_pretrained(tmp_path), empty, tmp_path)


class WithHead(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.model, self.lm_head = body, nn.Linear(32, 97, bias=False, device="cpu")


@on_ranks(2, device="cpu")
@pytest.mark.slow
def test_a_librarys_model_inside_the_users_own(tmp_path):
    (want := tiny("mixtral")).save_pretrained(tmp_path / "experts")
    ff.all_sum(0)
    model = WithHead(on_meta(lambda: tiny("mixtral")))
    got = loaded(model, tmp_path / "experts", missing="lm_head")
    assert_same(got, prefixed("model.", want.state_dict()) | {"lm_head.weight": model.lm_head.weight}, tolerance=0)
    once(lambda: save_file(got, tmp_path / "whole.safetensors"))
    assert_same(loaded(model, tmp_path / "whole.safetensors"), got, tolerance=0)

    want = publish_adapter(tmp_path)
    model = nn.ModuleDict({"net": as_advised(on_meta(llama), tmp_path / "adapter")})
    assert_same(
        loaded(torch.compile(model), tmp_path / "adapter"), prefixed("_orig_mod.net.", want.state_dict()), tolerance=0
    )


@on_ranks(3, device="cpu")
@pytest.mark.slow
def test_a_file_for_each_rank(tmp_path):
    model, mesh = llama(), init_device_mesh("cpu", (world_size(),))
    state = {name: distribute_tensor(value, mesh, [Shard(0)]) for name, value in model.state_dict().items()}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True))
    assert_loads_as(model, on_meta(llama), tmp_path)
    once(lambda: next(tmp_path.glob("shard-00002-*")).unlink())
    with pytest.raises(ValueError, match="A rank's file is missing"):
        loaded(on_meta(llama), tmp_path)


@on_ranks(2, device="cpu")
def test_diffusers_old_names_of_attention(tmp_path):
    model = vae()
    state = model.state_dict()
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        state = {key.replace(new, old): value for key, value in state.items()}
    assert state.keys() != model.state_dict().keys()
    once(lambda: torch.save(state, tmp_path / "diffusion_pytorch_model.bin"))
    assert_loads_as(model, on_meta(vae), tmp_path)


COMPUTED = ["DiTTransformer2DModel", "PixArtTransformer2DModel", "WanTransformer3DModel"]
PUBLISHED = [name for name, row in ARCHITECTURES.items() if row.family.startswith(("Diffusion", "Autoencoders"))]


@on_ranks(3)
@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("name", PUBLISHED if EXHAUSTIVE else COMPUTED)
def test_a_diffusers_model_starts_from_meta_with_its_computed_buffers(tmp_path, name):
    row = ARCHITECTURES[name]
    model = row.model().eval()
    once(lambda: model.save_pretrained(tmp_path))
    shard_fn, inputs = ff.shard(on_meta(row.build).eval()), row.draw()
    params = shard_fn.init(tmp_path)
    inputs = {key: value.to(shard_fn.device) for key, value in inputs.items()}
    with torch.no_grad():
        torch.manual_seed(0)
        got = shard_fn(params, **inputs)[0]
        torch.manual_seed(0)
        torch.testing.assert_close(got, model.to(shard_fn.device)(**inputs)[0])


@on_ranks(1, device="cpu")
@pytest.mark.slow
def test_a_table_that_is_no_buffer_is_computed_too(tmp_path):
    from diffusers import QwenImageTransformer2DModel

    def make():
        sizes = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 1, "joint_attention_dim": 8}
        return QwenImageTransformer2DModel(**sizes, axes_dims_rope=(2, 2, 4))

    def tables(model):
        return {name: value for name, value in vars(model.pos_embed).items() if isinstance(value, torch.Tensor)}

    (plain := make()).save_pretrained(tmp_path)
    ff.adopt(model := on_meta(make), source=tmp_path)
    assert tables(plain)
    torch.testing.assert_close(tables(model), tables(plain), rtol=0, atol=0)


ON = {"target_modules": ["q_proj", "down_proj"]}
ADAPTERS = {
    "lora": ("LoraConfig", {"lora_alpha": 3, **ON}),
    "a trained head": ("LoraConfig", {"modules_to_save": ["lm_head", "norm"], **ON}),
    "embeddings": ("LoraConfig", {"target_modules": ["embed_tokens", "q_proj"]}),
    "dora": ("LoraConfig", {"use_dora": True, **ON}),
    "ia3": ("IA3Config", {}),
    "a prompt": ("PromptTuningConfig", {"num_virtual_tokens": 3}),
}


def publish_adapter(folder, kind="lora"):
    """Saves a base model and a trained adapter. Returns what peft loads from them."""
    import peft

    llama().save_pretrained(folder / "base")
    ff.all_sum(0)
    name, settings = ADAPTERS[kind]
    base = type(llama()).from_pretrained(folder / "base")
    model = peft.get_peft_model(base, getattr(peft, name)(task_type="CAUSAL_LM", **settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight += weight.requires_grad * torch.randn_like(weight) / 10
    model.save_pretrained(folder / "adapter", is_main_process=rank() == 0)
    ff.all_sum(0)
    return peft.PeftModel.from_pretrained(type(base).from_pretrained(folder / "base"), folder / "adapter").eval()


def as_advised(model, folder):
    """Runs the lines that the error gives for a model that lacks the folder's adapter."""
    import peft

    with pytest.raises(ValueError, match="holds a peft adapter") as caught:
        ff.shard(model).init(folder)
    variables = {"peft": peft, "model": model}
    exec("\n".join(line.strip() for line in str(caught.value).splitlines() if line.startswith("    ")), variables)
    return variables["model"].eval()


@on_ranks(3, device="cpu")
@pytest.mark.sample(cpu=2)
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapters_folder_is_loaded_over_its_base(tmp_path, kind):
    want = publish_adapter(tmp_path, kind)
    shard_fn = ff.shard(as_advised(on_meta(llama), tmp_path / "adapter"))
    params = shard_fn.init(tmp_path / "adapter")
    assert params.trainable()
    assert_same(ff.full_state_dict(params), want.state_dict(), tolerance=0)
    with torch.no_grad():
        torch.testing.assert_close(shard_fn(params, TOKENS).logits, want(TOKENS).logits)


@on_ranks(2, device="cpu")
def test_a_base_that_has_values_keeps_them_and_needs_no_files(tmp_path):
    want = publish_adapter(tmp_path)
    base = type(llama()).from_pretrained(tmp_path / "base") if rank() == 0 else on_meta(llama)
    once(lambda: shutil.rmtree(tmp_path / "base"))
    model = as_advised(base, tmp_path / "adapter")
    assert_loads_as(want, model, tmp_path / "adapter")
    assert_loads_as(want, model, tmp_path / "adapter" / "adapter_model.safetensors")
    with pytest.raises(FileNotFoundError, match=r"(?s)only an adapter.*no file or folder.*base_model_name_or_path"):
        loaded(as_advised(on_meta(llama), tmp_path / "adapter"), tmp_path / "adapter")


@on_ranks(1, device="cpu")
def test_an_adapter_beside_a_whole_model_and_one_that_is_added_in_place(tmp_path):
    import peft

    publish_adapter(tmp_path)
    (other := llama()).save_pretrained(folder := tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"For the base model alone, pass '.*/adapter/model\.safetensors'"):
        loaded(on_meta(llama), folder)
    assert_loads_as(other, on_meta(llama), folder / "model.safetensors")
    model = on_meta(llama)
    model.add_adapter(peft.PeftConfig.from_pretrained(folder))
    assert_loads_as(type(other).from_pretrained(folder), model, folder)
    fresh = loaded(model, tmp_path / "base", missing="*.lora_*")
    assert not any(value.any() for name, value in fresh.items() if "lora_B" in name)


@on_ranks(1, device="cpu")
def test_an_adapter_that_would_compute_something_else_is_refused(tmp_path):
    import peft

    publish_adapter(tmp_path)
    folder = tmp_path / "adapter"

    def adapted(model, **settings):
        return peft.get_peft_model(model, peft.LoraConfig(**ON | settings))

    with pytest.raises(ValueError, match="lora_alpha is 3 there and 8 here"):
        loaded(adapted(llama()), folder)
    with pytest.raises(ValueError, match=r"missing: .*v_proj\.lora_A"):
        loaded(adapted(llama(), lora_alpha=3, target_modules=["q_proj", "v_proj", "down_proj"]), folder)
    with pytest.raises(ValueError, match="'pissa', which changes the base weights"):
        loaded(adapted(llama(), init_lora_weights="pissa"), tmp_path / "base", missing="*.lora_*")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(folder))
    with pytest.raises(ValueError, match="is an adapter too"):
        loaded(adapted(on_meta(llama), lora_alpha=3), folder)


@on_ranks(1, device="cpu")
@pytest.mark.slow
def test_only_the_files_that_are_loaded_come_from_the_hub(tmp_path):
    from huggingface_hub.utils import filter_repo_objects

    remote, cache = tmp_path / "remote", tmp_path / "cache"

    def download(repo, revision, allow_patterns):
        names = [str(path.relative_to(remote / repo)) for path in (remote / repo).rglob("*.*")]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            (cache / repo / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / repo / name, cache / repo / name)
        return str(cache / repo)

    model = llama()
    state = {name: value for name, value in model.state_dict().items() if name != "lm_head.weight"}
    (repo := remote / "some/llama").mkdir(parents=True)
    save_file(state, repo / "model-00001-of-000001.safetensors")  # Six digits, as some publishers have.
    index = {"weight_map": dict.fromkeys(state, "model-00001-of-000001.safetensors")}
    Path(repo / "model.safetensors.index.json").write_text(json.dumps(index))
    wanted = sorted(path.name for path in repo.iterdir())
    for name in ("pytorch_model.bin", "model.fp16.safetensors", "consolidated.safetensors"):
        (repo / name).write_text("large")
    (decoder := vae()).save_pretrained(remote / "some/pipeline/vae", variant="fp16", **SMALL)
    parts = {"unet": ["diffusers", "UNet2DModel"], "vae": ["diffusers", "AutoencoderKL"], "checker": [None, None]}
    (remote / "some/pipeline/model_index.json").write_text(json.dumps(parts))
    with mock.patch("huggingface_hub.snapshot_download", download):
        assert_loads_as(model, on_meta(llama), "some/llama")
        assert sorted(path.name for path in (cache / "some/llama").iterdir()) == wanted
        with pytest.raises(FileNotFoundError, match=r"Pass that: 'some/pipeline/vae@v2'\."):
            loaded(on_meta(vae), "some/pipeline@v2")
        assert_loads_as(decoder, on_meta(vae), "some/pipeline/vae@v2")
        with pytest.raises(FileNotFoundError, match="no weights under a standard name"):
            loaded(on_meta(vae), "some/pipeline/unet")
