"""Adapters of peft, on a tiny language model. A row has the kind and its settings."""

import torch

from .inputs import causal, plus, text
from .of_transformers import transformer
from .table import NEITHER, rows


def adapted(name, config=None, base="LlamaForCausalLM", **settings):
    import peft

    model = transformer(base, initializer_range=0.2)
    return peft.get_peft_model(model, getattr(peft, f"{config or name}Config")(task_type="CAUSAL_LM", **settings))


row = rows("Adapters", adapted, causal)
ON = dict(target_modules=["q_proj", "v_proj", "down_proj"])
row(
    "LoRA", config="Lora", r=2, lora_dropout=0.1, modules_to_save=["lm_head"],
    target_modules=["embed_tokens", "q_proj", "v_proj"],
)  # fmt: skip
row(
    "LoRA-on-experts", config="Lora", base="MixtralForCausalLM", r=2, target_modules=[],
    target_parameters=["experts.gate_up_proj", "experts.down_proj"],
)  # fmt: skip
row("DoRA", config="Lora", r=2, use_dora=True, **ON)
row("AdaLoRA", config="AdaLora", init_r=4, target_r=2, total_step=10, **ON)
row("IA3")
row("PrefixTuning", text, num_virtual_tokens=3, prefix_projection=True, encoder_hidden_size=8, checkpoints=NEITHER)
row("PromptTuning", num_virtual_tokens=3)
row(
    "P-tuning", config="PromptEncoder", num_virtual_tokens=3, encoder_reparameterization_type="LSTM",
    encoder_hidden_size=8,
)  # fmt: skip
row("AdaptionPrompt", adapter_len=3, adapter_layers=2)
row("LoHa", r=2, module_dropout=0.3, rank_dropout=0.2, **ON)
row("LoKr", r=2, module_dropout=0.3, **ON)
row("OFT", oft_block_size=4, **ON)
row("COFT", config="OFT", oft_block_size=4, coft=True, eps=0.01, **ON)
row("BOFT", boft_block_size=4, **ON)
row("VeRA", config="Vera", r=4, **ON)
row("VB-LoRA", config="VBLoRA", r=2, num_vectors=6, vector_length=4, **ON)
row("RandLoRA", config="RandLora", r=4, randlora_alpha=4, **ON)
row("FourierFT", n_frequency=8, scaling=10.0, **ON)
row("HRA", r=2, **ON)
row("C3A", block_size=4, **ON)
row("SHiRA", config="Shira", r=2, random_seed=0, **ON)
row("MiSS", config="Miss", r=4, **ON)
row("RoAd", config="Road", group_size=4, **ON)
row("DeLoRA", config="Delora", r=2, delora_lambda=1, **ON)
row(
    "Poly", plus(causal, task_ids=lambda: torch.randint(2, (2,))), r=2, n_tasks=2, n_skills=2, **ON, checkpoints=NEITHER
)
row("LNTuning")
row("TrainableTokens", token_indices=list(range(4, 30)))
