"""Sampling inside a training step: the model generates, is rewarded for even tokens, and learns by REINFORCE.

python examples/sampling.py
torchrun --nproc-per-node 2 examples/sampling.py
"""

import math
import os

import torch
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import functional_fsdp as ff


def main(steps=15):
    rank = int(os.environ.get("RANK", "0"))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, eos_token_id=None, **sizes))
    shard_fn = ff.shard(model, keep=math.inf)  # The model fits, so decoding gathers it once and not once a token.
    params, generate = shard_fn.init(donate=True), shard_fn.method("generate")

    def loss(params, prompts):
        with torch.no_grad():  # Ranks need not decode the same number of tokens.
            tokens = generate(params, prompts, do_sample=True, max_new_tokens=4 + rank % 3)
        rewards = (tokens[:, 1:] % 2 == 0).float().mean(1)
        mean_reward = ff.all_mean(rewards.mean())
        logits = shard_fn(params, tokens[:, :-1], use_cache=False).logits
        surprise = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none").sum(1)
        return ((rewards - mean_reward) * surprise).mean(), mean_reward

    optimizer = ff.optimizer(torch.optim.AdamW, lr=1e-2)
    state, rewards = optimizer.init(params), []
    torch.manual_seed(rank)  # Each rank draws its own samples.
    for step in range(steps):
        grads, reward = ff.grad(loss, has_aux=True)(params, torch.randint(16, (32, 1), device=shard_fn.device))
        params, state = optimizer.step(params, grads, state, donate=True)
        rewards.append(reward.item())
        if rank == 0 and (step % 5 == 0 or step == steps - 1):
            print(f"step {step}: {reward:.0%} of the sampled tokens are even")
    return rewards


if __name__ == "__main__":
    main()
