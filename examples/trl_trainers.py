"""A pretrained model learns the next letter with SFT, DPO or GRPO. Only the import differs from plain TRL.

python examples/trl_trainers.py sft
torchrun --nproc-per-node 2 examples/trl_trainers.py grpo --model HuggingFaceTB/SmolLM2-135M
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, GRPOConfig, SFTConfig

from functional_fsdp.integrations.trl import DPOTrainer, GRPOTrainer, SFTTrainer

LETTERS = "abcdefghijk"
PAIRS = [(" ".join(LETTERS[:count]), LETTERS[count]) for count in range(2, len(LETTERS))]  # ("a b", "c") and so on.


def is_next(completions, answer, **_):
    return [float(right in completion.split()) for completion, right in zip(completions, answer, strict=True)]


def main(method, model, output, steps):
    has_gpu = torch.cuda.is_available()
    common = {"output_dir": output, "max_steps": steps, "logging_steps": 1, "use_cpu": not has_gpu, "bf16": has_gpu}
    if method == "sft":
        data = Dataset.from_list([{"text": f"{start} {after} "} for start, after in PAIRS] * 8)
        args = SFTConfig(learning_rate=1e-3, packing=True, max_length=16, **common)
        trainer = SFTTrainer(model, args, train_dataset=data, peft_config=LoraConfig(target_modules="all-linear"))
    elif method == "dpo":
        rows = [{"prompt": start, "chosen": f" {after} ", "rejected": " a "} for start, after in PAIRS]
        data = Dataset.from_list(rows * 8)
        trainer = DPOTrainer(model, args=DPOConfig(learning_rate=1e-5, **common), train_dataset=data)
    else:
        data = Dataset.from_list([{"prompt": start, "answer": after} for start, after in PAIRS])
        args = GRPOConfig(learning_rate=1e-5, beta=0.01, max_completion_length=4, **common)
        trainer = GRPOTrainer(model, is_next, args, train_dataset=data)
    trainer.train()
    trainer.save_model()  # On all ranks.
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["sft", "dpo", "grpo"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--output", default="out/trl")
    parser.add_argument("--steps", type=int, default=20)
    main(**vars(parser.parse_args()))
