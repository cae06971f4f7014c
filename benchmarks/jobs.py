"""The models that are timed: unmodified transformers Llamas with random weights, some with experts or adapters."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, MixtralConfig, MixtralForCausalLM

SIZES = {
    # Llama-3-8B's blocks, a quarter of them.
    "8b": dict(hidden_size=4096, intermediate_size=14336, heads=(32, 8), num_hidden_layers=8, vocab_size=32000),
    "1b": dict(hidden_size=2048, intermediate_size=8192, heads=(32, 8), num_hidden_layers=16, vocab_size=32000),
    "135m": dict(hidden_size=576, intermediate_size=1536, heads=(9, 3), num_hidden_layers=30, vocab_size=49152),
    # Few enough weights for a slow link.
    "6m": dict(hidden_size=256, intermediate_size=768, heads=(4, 2), num_hidden_layers=8, vocab_size=512),
    # Its blocks are just too large to be merged.
    "narrow": dict(hidden_size=96, intermediate_size=192, heads=(2, 2), num_hidden_layers=12, vocab_size=256),
    "tiny": dict(hidden_size=64, intermediate_size=128, heads=(2, 2), num_hidden_layers=12, vocab_size=512),
}
SIZES |= {
    # OLMoE's blocks, a quarter of them. Of the experts, so many are chosen for a token.
    "2b-moe": SIZES["1b"] | dict(intermediate_size=1024, heads=(16, 16), num_hidden_layers=4, experts=(8, 64)),
    "20m-moe": SIZES["6m"] | dict(intermediate_size=256, num_hidden_layers=6, experts=(4, 16)),
    "8b-lora": SIZES["8b"] | dict(lora_rank=16),
    "6m-lora": SIZES["6m"] | dict(lora_rank=8),
}


def llama(size: str, device: torch.device, blocks: int | None = None) -> torch.nn.Module:
    shape = SIZES[size] | {"max_position_embeddings": 16384, "use_cache": False}
    shape["num_hidden_layers"] = blocks or shape["num_hidden_layers"]
    shape["num_attention_heads"], shape["num_key_value_heads"] = shape.pop("heads")
    lora_rank = shape.pop("lora_rank", None)
    torch.manual_seed(0)
    with device:
        if "experts" in shape:
            shape["num_experts_per_tok"], shape["num_local_experts"] = shape.pop("experts")
            return MixtralForCausalLM(MixtralConfig(**shape))
        model = LlamaForCausalLM(LlamaConfig(**shape))
        return _with_adapters(model, lora_rank) if lora_rank else model


def _with_adapters(model: LlamaForCausalLM, rank: int) -> torch.nn.Module:
    """Both factors start random. With peft's zeros, half of the gradients would be zero and prove nothing."""
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    for module in adapted.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):  # Under FSDP it would cast to the dtype of the shards.
            module.cast_input_dtype_enabled = False
    return adapted


def without_peft(model: torch.nn.Module) -> torch.nn.Module:
    """The transformers model, with the adapters in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def adapters(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [child for name, child in module.named_modules() if "lora_" in name and isinstance(child, torch.nn.Linear)]


def loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def flops(model: torch.nn.Module, tokens: int) -> int:
    """Of forward and backward on one sequence: the matrix products, and the causal half of attention."""
    config, embedding = model.config, model.get_input_embeddings().weight
    per_token = 6 * config.num_hidden_layers * config.hidden_size * tokens
    for weight in model.parameters():
        if weight.ndim > 1 and weight is not embedding:
            used = weight[: config.num_experts_per_tok] if weight.ndim == 3 else weight
            per_token += (6 if weight.requires_grad else 4) * used.numel()
    return tokens * per_token
