"""Direct preference optimization. The policy and its frozen reference are two Params of one `shard_fn`.

python examples/dpo.py
torchrun --nproc-per-node 2 examples/dpo.py
"""

import os

import torch
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import functional_fsdp as ff

VOCABULARY, BETA = 32, 0.5


def pairs(count, device):
    """The chosen text counts upwards, and the rejected one is noise."""
    chosen = (torch.randint(VOCABULARY, (count, 1)) + torch.arange(8)) % VOCABULARY
    rejected = torch.cat([chosen[:, :1], torch.randint(VOCABULARY, (count, 7))], 1)
    return torch.cat([chosen, rejected]).to(device)


def main(steps=20):
    rank = int(os.environ.get("RANK", "0"))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    shard_fn = ff.shard(LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes)))
    policy = shard_fn.init(donate=True)
    reference = policy.copy().freeze("*")

    def log_probability(params, tokens):
        logits = shard_fn(params, tokens[:, :-1], use_cache=False).logits
        return -F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none").sum(1)

    def loss(policy, tokens):
        chosen, rejected = (log_probability(policy, tokens) - log_probability(reference, tokens)).chunk(2)
        return -F.logsigmoid(BETA * (chosen - rejected)).mean(), (chosen > rejected).float().mean()

    optimizer = ff.optimizer(torch.optim.AdamW, lr=5e-3)
    state, losses = optimizer.init(policy), []
    torch.manual_seed(rank)  # Each rank has its own data.
    for step in range(steps):
        metrics, grads = ff.value_and_grad(loss, has_aux=True)(policy, pairs(16, shard_fn.device))
        policy, state = optimizer.step(policy, grads, state, donate=True)
        value, accuracy = ff.all_mean(metrics)
        losses.append(value.item())
        if rank == 0 and (step % 5 == 0 or step == steps - 1):
            print(f"step {step}: loss {value:.3f}, prefers the chosen text {accuracy:.0%} of the time")
    return losses


if __name__ == "__main__":
    main()
