"""The names and config files that transformers saves a model with."""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..sources.huggingface import by_kind, grouped, run_converter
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
    renamings, converters = by_kind([step.reverse_transform() for step in reversed(forward)])
    result, groups = grouped(tensors, lambda key: loading.rename_source_key(key, [], converters), converters)
    for name, converter, members in groups:
        convert = functools.partial(run_converter, model, converter, name, members)
        result |= computed_together(convert(is_dry=True), convert)
    return {loading.rename_source_key(key, renamings, [])[0]: deferred for key, deferred in result.items()}


def without_declared_ties(model: Any, tensors: Mapping[str, DeferredTensor]) -> tuple[dict[str, DeferredTensor], bool]:
    """Drops the names that `from_pretrained` will tie again. The flag says that the ties no longer hold."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    pairs = {target: source for target, source in ties.items() if target in tensors and source in tensors}
    if any(tensors[target] is not tensors[source] for target, source in pairs.items()):
        return dict(tensors), True
    return {name: deferred for name, deferred in tensors.items() if name not in pairs}, False


def write_config(model: Any, folder: Path, dtype: torch.dtype | None, is_untied: bool) -> None:
    """Writes the config files that `save_pretrained` would."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = dtype
    for part in (getattr(config, name, None) for name in config.sub_configs):
        if part is not None:
            part.dtype = dtype
    if is_untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(folder)
    if model.can_generate():
        # Its `save_pretrained` refuses some settings that published models have, and would lose the export.
        model.generation_config.to_json_file(folder / "generation_config.json")
    if model.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
