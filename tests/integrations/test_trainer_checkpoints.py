"""The Trainer does with sharded checkpoints what the plain one does with its files."""

import os
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from functional_fsdp.__main__ import main
from functional_fsdp._storage.checkpoints.checkpoint import Checkpoint
from functional_fsdp.integrations.transformers import Trainer, sharded
from tests.harness.ranks import EXHAUSTIVE, on_ranks, rank
from tests.harness.reference import assert_same
from tests.integrations.test_saved_state import all_lazy, barrier
from tests.integrations.test_trainer import WORDS, assert_alike, launched, llama, lora, prompted, trainer_for

MOVES_ITS_TENSORS = True
SHARDED = {"sharded_checkpoints": True}
CLASSES = {"plain": transformers.Trainer, "shards": Trainer, "files": Trainer}
SAVING = {"save_strategy": "steps", "save_steps": 1}


class Bare(nn.Module):
    """It has no `save_pretrained`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(WORDS, 5), nn.Linear(5, WORDS)

    def forward(self, input_ids, labels):
        return {"loss": nn.functional.cross_entropy(self.head(self.embedding(input_ids)).mT, labels)}


def lora_on_embeddings():
    return peft.get_peft_model(llama(), peft.LoraConfig("CAUSAL_LM", r=1, target_modules=["q_proj", "embed_tokens"]))


MODELS = {"full": llama, "lora": lora, "bare": Bare}


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("kind", MODELS)
@on_ranks(2)
@all_lazy
def test_checkpoints_are_rotated_the_best_is_loaded_and_the_final_model_is_ordinary(kind, tmp_path):
    options = SAVING | {"max_steps": 3, "save_total_limit": 2, "eval_strategy": "steps", "eval_steps": 1}
    options |= {"load_best_model_at_end": True, "greater_is_better": kind == "bare"}  # An early one wins.
    with launched():
        plain = trainer_for(transformers.Trainer, MODELS[kind](), tmp_path / "plain", **options)
        ours = trainer_for(Trainer, MODELS[kind](), tmp_path / "ours", SHARDED, **options)
        for trainer in (plain, ours):
            trainer.train()
            trainer.save_model()
        assert_alike(ours, plain)
    assert not ours.state.best_model_checkpoint.endswith("-3")
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "plain"))
    file = "adapter_model.safetensors" if kind == "lora" else "model.safetensors"
    assert_same(load_file(tmp_path / "ours" / file), load_file(tmp_path / "plain" / file))
    last = set(os.listdir(tmp_path / "ours" / "checkpoint-3"))
    assert last >= {"sharded_model", "sharded_optimizer"} and not last & {file, "optimizer.pt"}


@on_ranks(2)
def begin(folder, optim):
    with launched():
        for name, cls in CLASSES.items():
            extra = SHARDED if name == "shards" else {}
            trainer_for(cls, llama(), folder / name, extra, **SAVING, max_steps=2, optim=optim).train()


@on_ranks(3)
@all_lazy
def resume_with_the_other_kind(folder, optim):
    with launched():
        trainers = {}
        for name, cls in CLASSES.items():
            extra = SHARDED if name == "files" else {}
            trainers[name] = trainer_for(cls, llama(), folder / name, extra, **SAVING, max_steps=2, optim=optim)
            trainers[name].train(str(folder / name / "checkpoint-1"))
    for name in ("shards", "files"):
        assert_alike(trainers[name], trainers["plain"], 1e-4)
    # The new checkpoint of step 2 has replaced one of the other kind.
    assert set(os.listdir(folder / "shards" / "checkpoint-2")) == set(os.listdir(folder / "plain" / "checkpoint-2"))
    assert not {"model.safetensors", "optimizer.pt"} & set(os.listdir(folder / "files" / "checkpoint-2"))


@pytest.mark.slow
@pytest.mark.parametrize("optim", ["adamw_torch", *["adafactor"] * EXHAUSTIVE])
def test_either_kind_resumes_on_another_number_of_ranks_whatever_the_option_says(optim, tmp_path):
    begin(("cpu", 2), folder=tmp_path, optim=optim)
    resume_with_the_other_kind(("cpu", 3), folder=tmp_path, optim=optim)


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("make", [lora, lora_on_embeddings, *[prompted] * EXHAUSTIVE])
@on_ranks(2, device="cpu")
def test_a_peft_model_resumes_and_its_frozen_base_is_not_saved(make, tmp_path):
    with launched():
        unbroken = trainer_for(Trainer, make(), tmp_path, SHARDED, **SAVING, max_steps=2)
        unbroken.train()
        resumed = trainer_for(Trainer, make(), tmp_path / "resumed", max_steps=2)
        with mock.patch("transformers.trainer.logger.warning") as warning:
            resumed.train(str(tmp_path / "checkpoint-1"))
    assert not [call for call in warning.call_args_list if "keys" in call.args[0]]
    assert_same(resumed.model.state_dict(), {k: v.full_tensor() for k, v in unbroken.model.state_dict().items()}, 0)
    saved = set(Checkpoint(tmp_path / "checkpoint-1" / "sharded_model").tree()["model"].leaves)
    trained = {name for name, weight in resumed.model.named_parameters() if weight.requires_grad}
    embeddings = {"base_model.model.model.embed_tokens.base_layer.weight"} if make is lora_on_embeddings else set()
    assert saved == trained | embeddings, saved ^ trained


@on_ranks(2)
def save_only_the_model(folder):
    class Own(transformers.Trainer):
        def _load_from_checkpoint(self, checkpoint):
            raise FileNotFoundError("it knows only its own files")

    with launched():
        trainer = trainer_for(sharded(Own), llama(), folder, SHARDED, **SAVING, max_steps=1, save_only_model=True)
        trainer.train()
        trainer.save_model(folder / "final")
        assert "sharded_optimizer" not in os.listdir(folder / "checkpoint-1")
        resumed = trainer_for(sharded(Own), llama(), folder, max_steps=1)
        resumed._load_from_checkpoint(str(folder / "checkpoint-1"))
        assert_same(resumed.model.state_dict(), {k: v.full_tensor() for k, v in trainer.model.state_dict().items()}, 0)
        for name, value in {"save_on_each_node": True, "push_to_hub": True}.items():
            with pytest.raises(ValueError, match=r"save_on_each_node|hub_strategy"):
                trainer_for(Trainer, llama(), folder, SHARDED, **SAVING, **{name: value})


def test_a_subclass_resumes_and_an_export_makes_a_checkpoint_a_pretrained_folder(tmp_path):
    save_only_the_model(("cpu", 2), folder=tmp_path)
    assert main(["export", str(tmp_path / "checkpoint-1" / "sharded_model"), str(tmp_path / "checkpoint-1")]) == 0
    got, want = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / it) for it in ("checkpoint-1", "final"))
    assert_same(got.state_dict(), want.state_dict(), 0)


@pytest.mark.slow
@on_ranks(2, device="cpu")
@all_lazy
def test_each_node_gets_whole_files_and_a_model_in_several_files_resumes(tmp_path):
    own = tmp_path / str(rank())
    with launched(), mock.patch.object(transformers.TrainingArguments, "should_save", True):
        trainer = trainer_for(Trainer, llama(), own, {"same_paths": True}, **SAVING, max_steps=1)
        trainer.train()
        want = {name: weight.full_tensor() for name, weight in trainer.model.state_dict().items()}
        model = transformers.AutoModelForCausalLM.from_pretrained(own / "checkpoint-1")
        assert_same(model.state_dict(), want, 0)
        assert torch.load(own / "checkpoint-1" / "optimizer.pt")["state"][0]["exp_avg"].shape == (WORDS, 16)
        if rank() == 0:
            model.save_pretrained(own / "split", max_shard_size=5000)
        barrier()
        resumed = trainer_for(Trainer, llama(), own)
        resumed._load_from_checkpoint(str(tmp_path / "0" / "split"))
    assert len(os.listdir(tmp_path / "0" / "split")) > 4
    assert_same(resumed.model.state_dict(), want, 0)
