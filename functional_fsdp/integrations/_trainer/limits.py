"""The settings and models that the sharded Trainer refuses."""

import transformers
from torch import nn

# The others page their state, project whole matrices, or step inside the backward pass.
_OPTIMIZERS = tuple(
    "adamw_torch adamw_torch_fused adafactor adagrad rmsprop sgd adamw_torch_8bit adamw_torch_4bit adamw_8bit "
    "adamw_bnb_8bit ademamix_8bit lion_8bit rmsprop_bnb_8bit".split()
)


def refuse_arguments(args: transformers.TrainingArguments) -> None:
    reasons = {
        "fsdp": "this Trainer shards the model itself",
        "deepspeed": "this Trainer shards the model itself",
        "parallelism_config": "the model is sharded over all ranks, and in no other way",
        "fp16_full_eval": "shards keep their dtype. Pass the Trainer compute_dtype=torch.float16",
        "bf16_full_eval": "shards keep their dtype. Pass the Trainer compute_dtype=torch.bfloat16",
        "auto_find_batch_size": "the ranks could settle on different sizes",
        "enable_jit_checkpoint": "a signal reaches the ranks at different steps, and they must save together",
    }
    for name, reason in reasons.items():
        if getattr(args, name, None):
            raise ValueError(f"{name} cannot be used: {reason}.")
    if args.optim not in _OPTIMIZERS:
        name = getattr(args.optim, "value", args.optim)
        raise ValueError(f"optim={name!r} cannot update sharded weights. Use one of {', '.join(_OPTIMIZERS)}.")
    if args.n_gpu > 1:
        raise ValueError(f"one process sees {args.n_gpu} GPUs. Start one for each, with torchrun.")


def refuse_model(model: nn.Module, is_model_parallel: bool) -> None:
    if getattr(model, "hf_quantizer", None) or getattr(model, "is_quantized", False):
        raise ValueError("a quantized model cannot be sharded. Load it in a floating dtype, such as bfloat16.")
    if is_model_parallel or len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1:
        raise ValueError("the model is spread over devices already. Load it without a device_map.")
    if hasattr(model, "_orig_mod"):
        raise ValueError("model_init made a model under torch.compile. Return the model, and set torch_compile.")
