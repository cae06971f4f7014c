"""What an export does to a folder that holds an earlier one, whether it finishes or is killed."""

import contextlib
import itertools
import os
import shutil
from unittest import mock

import peft
import pytest
import torch
from transformers import LlamaForCausalLM

import functional_fsdp as ff
from tests.harness.ranks import EXHAUSTIVE
from tests.storage.test_export import lora
from tests.storage.test_load import TOKENS, on_meta, tiny

OTHERS = {"tokenizer.json": "{}", "README.md": "notes", "head.safetensors": "", "checkpoint-1/model.safetensors": ""}
KINDS = ["one file", "several files", "adapter"]


class Saved:
    """A model of some kind, whose config and weights both differ from those of another seed."""

    def __init__(self, kind, seed, base):
        torch.manual_seed(seed)
        if kind == "adapter":
            self.model = peft.get_peft_model(LlamaForCausalLM.from_pretrained(base), lora(lora_alpha=8 * seed)).eval()
        else:
            config = tiny("llama").config
            config.hidden_act = ["relu", "gelu"][seed % 2]
            self.model = LlamaForCausalLM(config).eval()
        self.logits = self.model(TOKENS).logits
        self.params = ff.shard(self.model, device="cpu").init()
        self.size = 45_000 if kind == "several files" else 10**9

    def export(self, folder):
        ff.export(self.params, folder, max_file_bytes=self.size, progress=False)


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(0)
    tiny("llama").save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def logits_in(folder):
    """None if the folder does not open."""
    with contextlib.suppress(OSError, ValueError):
        return LlamaForCausalLM.from_pretrained(folder)(TOKENS).logits


def names_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("kind", KINDS)
def test_stale_files_go_and_all_others_stay(tmp_path, base, kind):
    folder, new = tmp_path / "out", Saved(kind, 1, base)
    stale = """model.safetensors model-00001-of-00009.safetensors model.safetensors.index.json pytorch_model.bin
        pytorch_model-00002-of-00003.bin pytorch_model.bin.index.json adapter_model.safetensors adapter_model.bin
        adapter_config.json config.json""".split()
    for name, text in (dict.fromkeys(stale, "stale") | OTHERS).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    new.export(folder)
    new.export(tmp_path / "fresh")
    assert names_in(folder) == names_in(tmp_path / "fresh") | set(OTHERS)
    torch.testing.assert_close(logits_in(folder), new.logits)


@pytest.mark.parametrize("source", ["from_pretrained", "init"])
def test_an_adapter_that_is_exported_into_its_base_models_folder_leaves_that_model(base, source):
    adapter = Saved("adapter", 1, base)
    if source == "init":
        adapter.model = on_meta(lambda: peft.get_peft_model(tiny("llama"), lora()))
        adapter.params = ff.shard(adapter.model, device="cpu").init(base, missing="*.lora_*")
    before = {name: (base / name).read_bytes() for name in names_in(base)}
    adapter.export(base)
    assert {name: (base / name).read_bytes() for name in before} == before
    assert names_in(base) - set(before) == {"adapter_config.json", "adapter_model.safetensors"}


def states_during(save, folder, copies):
    """The folder as a kill would leave it before each change to a file's name, and at the end."""
    states = []

    def noting(change):
        def changed(*args, **kwargs):
            states.append(shutil.copytree(folder, copies / str(len(states))))
            return change(*args, **kwargs)

        return changed

    with mock.patch("os.replace", noting(os.replace)), mock.patch("os.unlink", noting(os.unlink)):
        save(folder)
    return [*states, folder]


PAIRS = list(itertools.product([*KINDS, "layers of saves"], KINDS))


@pytest.mark.sample(cpu=2)
@pytest.mark.parametrize(("before", "after"), PAIRS if EXHAUSTIVE else PAIRS[1::2])
def test_a_kill_leaves_the_old_export_or_the_new_or_a_folder_that_does_not_open(tmp_path, base, before, after):
    folder, new = tmp_path / "out", Saved(after, 1, base)
    if before == "layers of saves":  # Each hides the one before it, and the adapter applies to the last.
        Saved("several files", 3, base).export(folder)
        torch.save(tiny("llama").state_dict(), folder / "pytorch_model.bin")
        Saved("one file", 2, base).export(tmp_path / "single")
        shutil.copy(tmp_path / "single/model.safetensors", folder)
        Saved("adapter", 2, base).model.save_pretrained(folder)
    else:
        Saved(before, 2, base).export(folder)
    allowed = {"old": logits_in(folder), "new": new.logits}
    seen = []
    for state in states_during(new.export, folder, tmp_path / "states"):
        logits = logits_in(state)
        matches = [name for name, want in allowed.items() if logits is not None and torch.allclose(logits, want)]
        assert logits is None or matches, names_in(state)
        seen.append(matches[0] if matches else "refused")
        new.export(state)  # Nothing that was left is in the way, or stays.
        assert not list(state.glob(".*"))
    assert [name for name, _ in itertools.groupby(seen)] == ["old", "refused", "new"]
