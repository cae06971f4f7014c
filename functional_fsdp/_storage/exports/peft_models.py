"""What a peft model exports: its adapter alone, or merged into its base model."""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..meta_model import meta_copy, parameter_like, slots_of
from ..sources.adapters import is_adapted
from ..stored import Computed, DeferredTensor


def adapter_of(model: Any, tensors: Mapping[str, DeferredTensor]) -> dict[str, DeferredTensor]:
    """The active adapter, under the names that peft saves it with."""
    from peft import get_peft_model_state_dict

    if len(active := model.active_adapters) != 1:
        raise ValueError(f"the adapters {active} are active, and a folder holds one. Choose with model.set_adapter.")
    metas = {name: deferred.meta.clone() for name, deferred in tensors.items()}
    origins = {id(meta): tensors[name] for name, meta in metas.items()}
    # For some methods peft computes what it saves from the model's own weights, which are not the trained ones.
    chosen = {} if model.active_peft_config.is_prompt_learning else get_peft_model_state_dict(model, metas, active[0])
    if not chosen or any(id(meta) not in origins for meta in chosen.values()):
        raise ValueError(
            f"a {model.active_peft_config.peft_type.value} adapter is not a selection of these Params' tensors. Load "
            "ff.full_state_dict(params.trainable()) into the model with strict=False, and call its save_pretrained."
        )
    return {name: origins[id(meta)] for name, meta in chosen.items()}


def write_config(model: Any, folder: Path) -> None:
    """Writes the active adapter's config, as peft's `save_pretrained` does."""
    config = copy.deepcopy(model.active_peft_config)
    base = model.get_base_model()
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=origin if config.task_type is None else None)


def merged(model: Any, tensors: Mapping[str, DeferredTensor]) -> tuple[nn.Module, dict[str, DeferredTensor]]:
    """The base model without its adapters, on the meta device, and its tensors with the active adapters merged in."""
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("a learnt prompt cannot be merged into weights")
    meta_model = meta_copy(model)
    metas = meta_model.state_dict(keep_vars=True)
    origins = {id(meta): tensors[name] for name, meta in metas.items() if name in tensors}
    layers: dict[int, nn.Module] = {}
    for module in meta_model.modules():
        if is_adapted(module):  # The outermost comes first.
            layers.setdefault(id(module.get_base_layer()), module)  # type: ignore[operator]
    to_merge = {key: (meta_copy(layer), _origins_of(layer, origins)) for key, layer in layers.items()}
    for module in filter(
        is_adapted, meta_model.modules()
    ):  # Only the structure is wanted now. `_merge` makes the values.
        vars(module)["merge"] = lambda *arguments, **options: None
    base = meta_model.merge_and_unload()  # type: ignore[operator]
    result = {name: origins[id(meta)] for name, meta in base.state_dict(keep_vars=True).items() if id(meta) in origins}
    for path, module in reversed(list(base.named_modules())):
        if id(module) not in to_merge:
            continue
        for name, meta in module.state_dict().items():
            full = f"{path}.{name}".lstrip(".")
            like = result[full].meta if full in result else meta
            result[full] = Computed(like, functools.partial(_merge, *to_merge[id(module)], name))
    return base, result


def _origins_of(layer: nn.Module, origins: Mapping[int, DeferredTensor]) -> list[DeferredTensor | None]:
    return [origins.get(id(table[name])) for _, table, name in slots_of(layer)]


def _merge(layer: nn.Module, origins: list[DeferredTensor | None], name: str) -> Tensor:
    """One tensor of a layer with its adapters merged in, by peft's own code, on a whole copy of that layer."""
    whole: Any = meta_copy(layer)
    for (_, table, key), deferred in zip(list(slots_of(whole)), origins, strict=True):
        if deferred is not None:
            table[key] = parameter_like(deferred.read(), like=table[key])
    with torch.no_grad():
        for module in list(whole.modules()):
            if is_adapted(module) and not module.merged:
                module.merge()
    return whole.get_base_layer().state_dict()[name]  # type: ignore[no-any-return]
