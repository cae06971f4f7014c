"""LoRA on a sharded, frozen base. It exports the adapter and the merged model, and checks both.

python examples/lora.py [folder]
torchrun --nproc-per-node 2 examples/lora.py [folder]
"""

import os
import sys
import tempfile

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import functional_fsdp as ff

VOCABULARY = 32


def base_model():
    torch.manual_seed(0)  # Stands in for `from_pretrained`.
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.2, **sizes))


def counting(count, device):
    return (torch.randint(VOCABULARY, (count, 1), device=device) + torch.arange(8, device=device)) % VOCABULARY


def main(folder=None, steps=20):
    rank = int(os.environ.get("RANK", "0"))
    folder = folder or os.path.join(tempfile.gettempdir(), "functional_fsdp_lora")
    shard_fn = ff.shard(get_peft_model(base_model(), LoraConfig(r=4, target_modules="all-linear")))
    params = shard_fn.init(donate=True)  # Only the adapters are trainable, so only they get gradients and state.

    def loss(params, tokens):
        return shard_fn(params, input_ids=tokens, labels=tokens, use_cache=False).loss

    optimizer = ff.optimizer(torch.optim.AdamW, lr=2e-2)
    state, losses = optimizer.init(params), []
    torch.manual_seed(rank)  # Each rank has its own data.
    for _ in range(steps):
        value, grads = ff.value_and_grad(loss)(params, counting(16, shard_fn.device))
        params, state = optimizer.step(params, grads, state, donate=True)
        losses.append(ff.all_mean(value).item())

    ff.export(params, f"{folder}/adapter", progress=False)
    ff.export(params, f"{folder}/merged", merge=True, progress=False)
    tokens = counting(2, shard_fn.device)
    want = shard_fn(params, input_ids=tokens).logits.cpu()
    if rank == 0:
        adapted = PeftModel.from_pretrained(base_model(), f"{folder}/adapter", torch_device="cpu")
        for plain in (adapted, LlamaForCausalLM.from_pretrained(f"{folder}/merged")):
            torch.testing.assert_close(plain(input_ids=tokens.cpu()).logits, want, rtol=1e-3, atol=1e-3)
        print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f}; both exports in {folder} give the sharded model's logits")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:2])
