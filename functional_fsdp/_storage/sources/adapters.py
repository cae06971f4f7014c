"""Recognises models with peft adapters, names their tensors as files do, and initialises LoRA."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from functional_fsdp._errors import listed

from ..meta_model import meta_copy
from ..stored import DeferredTensor
from .huggingface import is_a

ADDED = re.compile(r"(?<![^.])(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\.")
SCALING = re.compile(r"peft_type|.*alpha(_pattern)?|scaling|use_rslora")  # Settings that no tensor's shape reveals.
CHANGES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # Values of `init_lora_weights`.


def is_peft(model: object) -> bool:
    return is_a(model, "peft.peft_model", "PeftModel")


def is_adapted(module: object) -> bool:
    return is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def has_adapters(model: object) -> bool:
    """Whether peft has wrapped the model, or has added adapters in place, as for `add_adapter`."""
    return is_peft(model) or (isinstance(model, nn.Module) and bool(vars(model).get("peft_config")))


def base_of(model: Any) -> Any:
    return model.get_base_model() if is_peft(model) else model


def active_name(model: Any) -> str:
    """The adapter that a file is loaded into."""
    holder = model if is_peft(model) else next(filter(is_adapted, model.modules()))
    return str(holder.active_adapters[0])


def is_base_source(model: object, keys: Iterable[str]) -> bool:
    """Whether these are the keys of the model as it was before it got its adapters."""
    is_wrapped = is_peft(model)
    return has_adapters(model) and not any("base_model." in key if is_wrapped else ADDED.search(key) for key in keys)


def names_in_base(model: Any, names: Iterable[str]) -> dict[str, str]:
    """What each tensor was called before peft wrapped the model."""
    base = base_of(model)
    prefix = next(f"{path}." for path, module in model.named_modules() if module is base)
    return {name: ADDED.sub("", name.removeprefix(prefix)) for name in names}


def require_unchanged_base(model: Any, source: str) -> None:
    """Raises if the adapters were made by taking a part out of the base weights, which loading would put back."""
    for name, config in model.peft_config.items():
        if str(style := getattr(config, "init_lora_weights", None)).lower().startswith(CHANGES_BASE):
            raise ValueError(
                f"the adapter {name!r} has init_lora_weights={style!r}, which changes the base weights, and {source} "
                "has them unchanged. Load the base model with from_pretrained before you add the adapter."
            )


def wrapping_lines(folder: str) -> str:
    return (
        f"    config = peft.PeftConfig.from_pretrained({folder!r})\n"
        "    config.inference_mode = False\n"
        "    model = peft.get_peft_model(model, config)\n"
        "Then shard the model."
    )


def check_config(model: Any, saved: Mapping[str, object], folder: str) -> None:
    """Raises if the model would scale the saved adapter's weights otherwise than they were trained."""
    own = model.peft_config[active_name(model)].to_dict()
    keys = [key for key in saved if key in own and SCALING.fullmatch(key) and (saved[key] or 0) != (own[key] or 0)]
    if keys:
        differences = listed(f"{key} is {saved[key]!r} there and {own[key]!r} here" for key in keys)
        raise ValueError(
            f"the adapter in {folder} has other settings than the model's: {differences}. Add the model's with:\n"
            + wrapping_lines(folder)
        )


def as_loaded(model: Any, tensors: Mapping[str, DeferredTensor], source: str) -> dict[str, DeferredTensor]:
    """A saved adapter under the model's names. peft gives those, while it loads meta tensors into a copy."""
    from peft import set_peft_model_state_dict

    name = active_name(model)
    metas = {key: deferred.meta.clone() for key, deferred in tensors.items()}
    origins = {id(meta): tensors[key] for key, meta in metas.items()}
    loaded: dict[str, Tensor] = {}
    copy = meta_copy(model)
    vars(copy)["load_state_dict"] = lambda state, **options: loaded.update(state)
    try:
        set_peft_model_state_dict(copy, metas, name)
    except KeyError as error:
        raise ValueError(f"{source} does not fit the model: its adapter lacks {error.args[0]}") from None
    except RuntimeError as error:
        raise ValueError(f"peft cannot load {source} into the model: {error}") from None
    if computed := [key for key, meta in loaded.items() if id(meta) not in origins]:
        raise ValueError(
            f"peft converts {listed(computed, 3)} as it loads {source}. Load that with PeftModel.from_pretrained, "
            "and pass init no source."
        )
    prompts = {"prompt_embeddings": f"prompt_encoder.{name}.embedding.weight"}
    return {prompts.get(key, key): origins[id(meta)] for key, meta in loaded.items()}


def optional_names(model: Any, names: Iterable[str], has_base: bool) -> set[str]:
    """The tensors that the model keeps when it loads an adapter.

    Without a base model, those are all that are not the adapter's. A base model may lack a head that the adapter
    replaces.
    """
    mark = f".{active_name(model)}."
    return {name for name in names if (".original_module." in f".{name}" if has_base else mark not in f"{name}.")}


def reset_adapters(layer: Any, styles: Mapping[str, object]) -> None:
    """Initialises a LoRA layer as peft does. Otherwise B would get the random values of any `nn.Linear`."""
    for name in layer.r:
        layer.reset_lora_parameters(name, styles.get(name, True))
