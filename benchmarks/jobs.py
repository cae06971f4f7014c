"""The models that are timed: unmodified transformers Llamas with random weights."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {
    # Llama-3-8B's blocks, a quarter of them.
    "8b": dict(hidden_size=4096, intermediate_size=14336, heads=(32, 8), num_hidden_layers=8, vocab_size=32000),
    "1b": dict(hidden_size=2048, intermediate_size=8192, heads=(32, 8), num_hidden_layers=16, vocab_size=32000),
    "135m": dict(hidden_size=576, intermediate_size=1536, heads=(9, 3), num_hidden_layers=30, vocab_size=49152),
    # Few enough weights for a slow link.
    "6m": dict(hidden_size=256, intermediate_size=768, heads=(4, 2), num_hidden_layers=8, vocab_size=512),
    "tiny": dict(hidden_size=64, intermediate_size=128, heads=(2, 2), num_hidden_layers=12, vocab_size=512),
}


def llama(size: str, device: torch.device, blocks: int | None = None) -> LlamaForCausalLM:
    shape = SIZES[size] | ({"num_hidden_layers": blocks} if blocks else {})
    shape["num_attention_heads"], shape["num_key_value_heads"] = shape.pop("heads")
    torch.manual_seed(0)
    with device:
        return LlamaForCausalLM(LlamaConfig(**shape, max_position_embeddings=16384, use_cache=False))


def loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def flops(model: LlamaForCausalLM, tokens: int) -> int:
    """Of forward and backward on one sequence: the matrix products, and the causal half of attention."""
    multiplied = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
    return 6 * tokens * (multiplied + model.config.num_hidden_layers * model.config.hidden_size * tokens)
