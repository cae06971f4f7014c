"""The names and config files that transformers saves a model with."""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..sources.huggingface import by_kind, grouped, run_converter
from ..sources.naming import unwrapped
from ..stored import DeferredTensor, computed_together


def as_published(model: Any, tensors: Mapping[str, DeferredTensor]) -> dict[str, DeferredTensor]:
    """The reverse of `as_loaded`, as `save_pretrained` does it. Other readers, such as vLLM, know only these names."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    # What `from_pretrained` applied, which `save_pretrained` undoes. It has no public name.
    forward = getattr(model, "_weight_conversions", None)
    if forward is None:
        forward = get_model_conversion_mapping(model, add_legacy=False)
        forward = [step for step in forward if not isinstance(step, loading.PrefixChange)]
        if not forward:
            return dict(tensors)
    renamings, converters = by_kind([step.reverse_transform() for step in reversed(forward)])
    plain, groups = grouped(tensors, lambda key: loading.rename_source_key(key, [], converters), converters)
    made = {key: {key: deferred} for key, deferred in plain.items()}  # By the first key that went into them.
    for name, converter, members in groups:
        convert = functools.partial(run_converter, model, converter, name, members)
        made[members[0][0]] = computed_together(convert(is_dry=True), convert)
    return {
        loading.rename_source_key(key, renamings, [])[0]: deferred
        for first in sorted(made, key=loading.dot_natural_key)
        for key, deferred in made[first].items()
    }


def to_save(model: Any, tensors: Mapping[str, DeferredTensor]) -> tuple[dict[str, DeferredTensor], bool]:
    """Drops the keys that the model never saves, and those that `from_pretrained` will tie again.

    The flag says that the ties no longer hold.
    """
    ignored = set(model._keys_to_ignore_on_save or ())  # It has no public name.
    kept = {name: deferred for name, deferred in tensors.items() if name not in ignored}
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    pairs = {target: source for target, source in ties.items() if target in kept and source in kept}
    if any(kept[target] is not kept[source] for target, source in pairs.items()):
        return kept, True
    return {name: deferred for name, deferred in kept.items() if name not in pairs}, False


def model_dtype(model: Any, tensors: Mapping[str, DeferredTensor]) -> torch.dtype | None:
    """What `model.dtype` would be with these tensors: that of the first floating weight."""
    names = (unwrapped(name) for name, _ in model.named_parameters())
    return next((tensors[n].dtype for n in names if n in tensors and tensors[n].dtype.is_floating_point), None)


def write_config(model: Any, folder: Path, dtype: torch.dtype | None, is_untied: bool) -> None:
    """Writes the config files that `save_pretrained` would."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = dtype
    for part in (getattr(config, name, None) for name in config.sub_configs):
        if part is not None and part.dtype is not None:
            part.dtype = dtype
    if is_untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(folder)
    write_generation_config(model, folder)
    if model.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)


def write_generation_config(model: Any, folder: Path) -> None:
    if model.can_generate():
        # Its `save_pretrained` refuses some settings that published models have, and would lose the export.
        model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
