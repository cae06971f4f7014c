"""Recognises peft models, and gives their base model's names and their rule for initialising adapters."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from .huggingface import is_a

ADDED = re.compile(r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+)\.")


def is_peft(model: object) -> bool:
    return is_a(model, "peft.peft_model", "PeftModel")


def is_adapted(module: object) -> bool:
    return is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def names_in_base(model: Any, names: Iterable[str]) -> dict[str, str]:
    """What each tensor was called before peft wrapped the model."""
    base = model.get_base_model()
    prefix = next(f"{path}." for path, module in model.named_modules() if module is base)
    return {name: ADDED.sub("", name.removeprefix(prefix)) for name in names}


def reset_adapters(layer: Any, styles: Mapping[str, object]) -> None:
    """Initialises a LoRA layer as peft does. Otherwise B would get the random values of any `nn.Linear`."""
    for name in layer.r:
        layer.reset_lora_parameters(name, styles.get(name, True))
