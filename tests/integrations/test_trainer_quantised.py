"""QLoRA and bitsandbytes' optimizers in the sharded Trainer, against the plain one under DDP."""

import os

import pytest
import torch
import transformers
from safetensors.torch import load_file

from functional_fsdp.integrations._trainer.limits import _OPTIMIZERS
from functional_fsdp.integrations.transformers import Trainer
from tests.harness.ranks import EXHAUSTIVE, on_ranks
from tests.harness.reference import assert_same
from tests.layout.test_sharded_loading import files, load

from .test_trainer import launched, llama, logged, trainer_for

MOVES_ITS_TENSORS = True
SAVING = {"save_strategy": "steps", "save_steps": 2}
ADAPTER = "adapter_model.safetensors"


def qlora(folder, kind, is_sharded):
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training

    model = load(folder, kind, is_sharded, **{"dtype": torch.float32} if kind == "ao int8" else {})
    torch.manual_seed(0)
    config = LoraConfig("CAUSAL_LM", r=2, target_modules="all-linear", lora_dropout=0.1)
    model = get_peft_model(prepare_model_for_kbit_training(model), config)
    if kind == "ao int8":  # DDP cannot broadcast them.
        frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
        torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, frozen)
    return model


CASES = {"nf4 twice": {"optim": "paged_adamw_8bit", "gradient_checkpointing": True}}
if EXHAUSTIVE:
    CASES |= {
        "fp4 in bfloat16": {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        "llm.int8": {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True},
        "ao int8": {},
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", CASES)
@on_ranks(2, device=("cpu", "cuda") if EXHAUSTIVE else "cpu")
def test_qlora_trains_saves_and_resumes(kind, tmp_path):
    folder = files(tmp_path, num_hidden_layers=1)
    options = CASES[kind] | SAVING | {"ddp_find_unused_parameters": False}
    options |= {"optim": "adamw_torch"} if torch.cuda.is_available() else {}
    with launched():
        trainers = {}
        for name, cls, is_sharded, start in [
            ("plain", transformers.Trainer, False, None),
            ("ours", Trainer, False, None),
            ("resumed", Trainer, True, str(tmp_path / "ours" / "checkpoint-2")),
        ]:
            trainers[name] = trainer_for(cls, qlora(folder, kind, is_sharded), tmp_path / name, **options)
            trainers[name].train(start)
            trainers[name].save_model()
            trainers[name].accelerator.wait_for_everyone()
    tolerance = 2e-2 if kind == "llm.int8" else 1e-4  # It rounds its inputs to 8 bits.
    assert_same(logged(trainers["ours"]), logged(trainers["plain"]), tolerance)
    for name in ("ours", "resumed"):
        assert_same(*(load_file(tmp_path / run / ADAPTER) for run in (name, "plain")), tolerance)
        assert sorted(os.listdir(tmp_path / name / "checkpoint-4")) == sorted(
            os.listdir(tmp_path / "plain" / "checkpoint-4")
        )


def wide():
    """Its state is quantised from 4,096 values on, and the embedding's never. Blocks of 256 lie across two ranks."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 67, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))


FROM_BITSANDBYTES = [name for name in _OPTIMIZERS if "torch" not in name and name.endswith(("bit", "bnb", "mix"))]


@pytest.mark.slow
@pytest.mark.parametrize("optim", FROM_BITSANDBYTES if EXHAUSTIVE else ["paged_adamw_8bit"])
@on_ranks(2, device="cpu")
def test_an_optimizer_of_bitsandbytes_trains_and_resumes_from_either_trainer(optim, tmp_path):
    import bitsandbytes as bnb

    # Without clipping or accumulation two ranks' gradients are the same to the bit, so no code can round otherwise.
    options = SAVING | {"optim": optim, "max_grad_norm": 0, "gradient_accumulation_steps": 1}
    runs = [(transformers.Trainer, "plain", None), (Trainer, "ours", None)]
    runs += [(Trainer, "again", "ours"), (Trainer, "switched", "plain")]
    trainers = []
    with launched():
        for cls, name, start in runs:
            trainers.append(trainer_for(cls, wide(), tmp_path / name, **options))
            trainers[-1].train(start and str(tmp_path / start / "checkpoint-2"))
            bnb.optim.GlobalOptimManager.get_instance().initialize()
    for trainer in trainers[1:]:
        assert_same(trainer.model.state_dict(), trainers[0].model.state_dict(), 1e-6)
    ours, plain = (torch.load(tmp_path / name / "checkpoint-4" / "optimizer.pt")["state"] for name in ("ours", "plain"))
    torch.testing.assert_close(ours, plain)


@on_ranks(2, device="cpu")
def test_other_ways_to_quantise_are_refused(tmp_path):
    model = llama()
    model.is_quantized, model.quantization_method = True, transformers.utils.quantization_config.QuantizationMethod.AWQ
    model._hf_peft_config_loaded = True  # The plain Trainer refuses it without adapters.
    with launched(), pytest.raises(ValueError, match="quantised with awq"):
        trainer_for(Trainer, model, tmp_path)
