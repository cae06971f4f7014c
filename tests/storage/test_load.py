"""`init` from files and from a seed, on models that were built on the meta device."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import functional_fsdp as ff
from functional_fsdp._storage import tensor_file
from tests.harness.ranks import on_ranks, rank, world_size
from tests.harness.reference import assert_same, shards
from tests.storage.test_checkpoint import Net, run_on


def on_meta(make):
    with torch.device("meta"):
        return make()


def once(write):
    if rank() == 0:
        write()
    ff.all_sum(0)


def published():
    torch.manual_seed(0)
    return {name: value for name, value in Net().state_dict().items() if name != "head.weight"}


def write_index(state, folder):
    files = {name: f"part {at % 2}.safetensors" for at, name in enumerate(state)}
    for file in set(files.values()):
        save_file({name: state[name] for name in state if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


FORMS = {
    "index": ("", write_index),
    "file": ("poids é.safetensors", save_file),
    "extra prefix": ("w.safetensors", lambda state, path: save_file(prefixed("module._orig_mod.", state), path)),
    "doubles": ("w.safetensors", lambda state, path: save_file({k: v.double() for k, v in state.items()}, path)),
    "both ties": ("w.pt", lambda state, path: torch.save(state | {"head.weight": state["embed.weight"]}, path)),
    "trainer's": (
        "w.ckpt",
        lambda state, path: torch.save({"model": state, "optim": {0: torch.ones(1)}, "n": 1}, path),
    ),
    "legacy": ("w.bin", lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False)),
}


@on_ranks(1, 3)
@pytest.mark.parametrize("form", FORMS)
def test_a_meta_model_loads_from(tmp_path, form):
    (name, write), state = FORMS[form], published()
    once(lambda: write(state, tmp_path / name))
    shard_fn = ff.shard(on_meta(Net))
    params = shard_fn.init(str(tmp_path / name))
    assert_same(ff.full_state_dict(params), state | {"head.weight": state["embed.weight"]}, tolerance=0)
    assert ff.with_state(shard_fn)(params, torch.arange(3))[0].isfinite()


@on_ranks(3)
def test_a_rank_reads_only_its_rows_and_a_missing_prefix_is_added(tmp_path):
    model = nn.Linear(3000, 2100).bfloat16()
    once(lambda: save_file(model.state_dict(), tmp_path / "model.safetensors"))
    with mock.patch.object(tensor_file.Span, "read", autospec=True, side_effect=tensor_file.Span.read) as read:
        params = ff.shard(on_meta(lambda: nn.Sequential(nn.Linear(3000, 2100)))).init(tmp_path)
    assert sum(call.args[1].nbytes for call in read.call_args_list) == 2 * 3001 * 700
    assert_same(ff.full_state_dict(params), prefixed("0.", model.float().state_dict()), tolerance=0)


@on_ranks(2)
def test_a_checkpoint_is_a_source(tmp_path):
    params, shard_fn = ff.shard(Net()).init(), ff.shard(on_meta(Net))
    ff.save(tmp_path, {"params": params, "step": 1})
    assert_same(shards(shard_fn.init(tmp_path)), shards(params), tolerance=0)
    ff.save(tmp_path, {"params": ff.shard(Net()).init(), "ema": params})
    with pytest.raises(ValueError, match=r"under each of 'params\.', 'ema\.'"):
        shard_fn.init(tmp_path)
    got = shard_fn.init(tmp_path, rename={"^ema.": ""}, unexpected="params")
    assert_same(shards(got), shards(params), tolerance=0)


@on_ranks(1, 3)
def test_one_error_lists_all_that_does_not_fit_and_options_mend_it(tmp_path):
    state, path = published(), tmp_path / "model.safetensors"
    odd = {name.replace("norm", "bn"): value for name, value in state.items() if name != "idle.bias"}
    once(lambda: save_file(odd | {"gate.weight": torch.ones(9, 4), "pooler.bias": torch.ones(1)}, path))
    listing = r"(?s)missing: norm.weight.*idle.bias.*unexpected: .*pooler.bias.*gate.weight is \(9, 4\), not \(1, 4\)"
    with pytest.raises(ValueError, match=listing):
        ff.shard(on_meta(Net)).init(path)
    options = {"rename": {r"^bn\.": "norm."}, "missing": ["gate", "*.bias"], "unexpected": "pooler"}
    torch.manual_seed(1)
    model = Net()
    want = state | {
        "head.weight": state["embed.weight"],
        "gate.weight": model.gate.weight,
        "idle.bias": model.idle.bias,
    }
    assert_same(ff.full_state_dict(ff.shard(model).init(path, **options)), want, tolerance=0)
    seeded = ff.full_state_dict(ff.shard(on_meta(Net)).init(path, **options))
    assert torch.equal(seeded["gate.bias"], state["gate.bias"].cpu())
    assert 0 < seeded["gate.weight"].abs().max() <= 0.5


@on_ranks(2)
def test_bad_sources_and_options(tmp_path):
    state, shard_fn = published(), ff.shard(on_meta(Net))
    untied = state["embed.weight"].clone()
    untied[-1] += 1
    once(lambda: save_file(state | {"head.weight": untied}, tmp_path / "untied.safetensors"))
    once(lambda: save_file(state | {"scale": torch.tensor(1).char()}, tmp_path / "int8.safetensors"))
    for source, options, error, message in [
        (tmp_path / "untied.safetensors", {}, ValueError, "tied in the model, but differ"),
        (tmp_path / "int8.safetensors", {}, ValueError, "quantized"),
        (tmp_path, {}, FileNotFoundError, "It holds int8.safetensors, untied"),
        (str(tmp_path / "absent"), {}, FileNotFoundError, "no file or folder"),
        (3, {}, TypeError, "not int"),
        (state, {"missing": True}, TypeError, "patterns of keys"),
        (state, {"rename": {"(": ""}}, ValueError, "not a regular expression"),
        (state, {"rename": lambda key: "one"}, ValueError, "would both be named one"),
        (None, {}, ValueError, "meta device.*seed=0"),
        (None, {"seed": 0}, ValueError, "scale: on the meta device.*Give Net a reset_parameters"),
    ]:
        with pytest.raises(error, match=message):
            shard_fn.init(source, **options)
    assert torch.equal(shard_fn.init(state if rank() == 0 else None)["scale"].to_local(), state["scale"])


class Table(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.register_buffer("table", torch.arange(4, dtype=dtype), persistent=False)

    def forward(self, x):
        return x + self.table


class RefilledTable(Table):
    def reset_parameters(self):
        self.table = torch.arange(4, dtype=self.table.dtype)


@on_ranks(1, 3)
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_buffer_that_no_file_holds_is_right_or_refused(dtype):
    state, kind = {"0.weight": torch.eye(4)}, getattr(torch, dtype)
    with pytest.raises(ValueError, match=r"1\.table: on the meta device.*Give Table a reset_parameters"):
        ff.shard(on_meta(lambda: nn.Sequential(nn.Linear(4, 4, bias=False), Table(kind)))).init(state)
    shard_fn = ff.shard(on_meta(lambda: nn.Sequential(nn.Linear(4, 4, bias=False), RefilledTable(kind))))
    assert shard_fn(shard_fn.init(state), torch.ones(4)).tolist() == [1, 2, 3, 4]
    assert shard_fn.model[1].table.is_meta


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)
        self.head.weight = self.embed.weight
        self.body = nn.Transformer(32, 2, 2, 1, 64, batch_first=True)
        self.norm, self.rnn = nn.BatchNorm1d(32), nn.GRU(32, 32)
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Embedding):
            nn.init.trunc_normal_(module.weight, std=0.01)


def tiny(kind):
    import transformers

    sizes = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 1}
    sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    sizes |= {"llama": {"tie_word_embeddings": True}, "mixtral": {"num_local_experts": 4}}.get(kind, {})
    auto = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    return auto.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()


def from_seed(kind, seed):
    make, before = Gpt if kind == "plain" else lambda: tiny(kind), torch.get_rng_state()
    state = ff.full_state_dict(ff.shard(on_meta(make)).init(seed=seed))
    assert torch.equal(torch.get_rng_state(), before)
    for name, want in make().state_dict().items() if world_size() == 1 else ():
        got = state[name]
        if want.unique().numel() == 1:
            assert torch.equal(got, want), name
        else:
            assert 0.6 < got.std() / want.std() < 1.6 and torch.equal(got == 0, want == 0), name
    return {name: value.numpy().tobytes() for name, value in state.items() if value.ndim == 2}


@pytest.mark.parametrize("kind", ["plain", "llama", "gpt2"])
def test_a_seed_follows_the_models_rules_to_the_same_weights_on_any_number_of_ranks(kind):
    alone, other = (run_on(1, from_seed, kind=kind, seed=seed)[0] for seed in (3, 4))
    assert run_on(3, from_seed, kind=kind, seed=3)[2] == alone
    assert len(set(alone.values())) == len(alone) - 1  # Only the tied pair is alike.
    assert not set(alone.values()) & set(other.values())


TOKENS = torch.arange(2, 12).view(2, 5)


def assert_same_logits(shard_fn, params, model):
    with torch.no_grad():
        torch.testing.assert_close(shard_fn(params, tokens := TOKENS.to(shard_fn.device)).logits, model(tokens).logits)


@on_ranks(3)
@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2", "bert"])
def test_what_transformers_publishes(tmp_path, kind):
    model = tiny(kind)
    model.save_pretrained(tmp_path, max_shard_size="30kB")
    ff.all_sum(0)
    shard_fn = ff.shard(on_meta(lambda: tiny(kind)))
    if kind == "bert":  # As first published.
        old = {
            k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
            for k, v in model.state_dict().items()
        }
        once(lambda: torch.save(old | {"bert.embeddings.position_ids": TOKENS}, tmp_path / "old.bin"))
        assert_same_logits(shard_fn, shard_fn.init(tmp_path / "old.bin"), model)
    assert_same_logits(shard_fn, shard_fn.init(tmp_path), model)


@on_ranks(3)
def test_a_hub_name_with_a_new_head_and_with_adapters(tmp_path):
    import huggingface_hub
    import peft
    import transformers

    model, repo, commit = tiny("llama"), tmp_path / "models--some--llama", "0" * 40
    model.model.save_pretrained(repo / "snapshots" / commit)
    once(lambda: ((repo / "refs").mkdir(), (repo / "refs" / "main").write_text(commit)))
    with mock.patch.multiple(huggingface_hub.constants, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE=True):
        shard_fn = ff.shard(on_meta(lambda: transformers.LlamaForSequenceClassification(model.config)))
        with pytest.raises(ValueError, match=r"missing: score\.weight\n"):
            shard_fn.init("some/llama")
        assert 0.01 < shard_fn.init("some/llama@main", missing="score")["score.weight"].full_tensor().std() < 0.03
        with pytest.raises(
            FileNotFoundError, match=r"(?si)no folder 'some/other', and the hub says.*offline|outgoing traffic"
        ):
            shard_fn.init("some/other")
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"])
        shard_fn = ff.shard(peft.get_peft_model(on_meta(lambda: tiny("llama")), config))
        params = shard_fn.init("some/llama", missing="*.lora_*")
    assert_same_logits(shard_fn, params, model)
    assert all(leaf.full_tensor().any() == ("lora_B" not in name) for name, leaf in params.trainable().items())
