"""A tiny Llama learns to count under the sharded Trainer. Only the import differs from the plain one.

python examples/transformers_trainer.py
torchrun --nproc-per-node 2 examples/transformers_trainer.py
"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from functional_fsdp.integrations.transformers import Trainer


def main():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.arange(3, 32).unfold(0, 8, 1)]
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            max_steps=20,
            learning_rate=2e-2,
            logging_steps=5,
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = Trainer(LlamaForCausalLM(config), args, train_dataset=rows)
        trainer.train()
        tokens = trainer.model.generate(torch.tensor([[5, 6]], device=args.device), max_new_tokens=5)  # On all ranks.
        trainer.save_model()
        if trainer.is_world_process_zero():
            print("counts:", tokens[0].tolist())
            print(LlamaForCausalLM.from_pretrained(folder).num_parameters(), "weights saved")


if __name__ == "__main__":
    main()
