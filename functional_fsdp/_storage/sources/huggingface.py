"""What transformers and diffusers expect of a folder, and how transformers converts the weights in one."""

import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..stored import Computed, DeferredTensor, computed_together

if TYPE_CHECKING:
    from transformers.core_model_loading import WeightConverter, WeightRenaming

Members = list[tuple[str, str, DeferredTensor]]  # A key, the converter's pattern that it matched, and its tensor.
Convert = Callable[[Members], dict[str, Tensor]]


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, by the class's name.

    It imports nothing: if a library is not loaded, no object is of its classes.
    """
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_transformers(model: object) -> bool:
    return is_a(model, "transformers.modeling_utils", "PreTrainedModel")


def is_diffusers(model: object) -> bool:
    return is_a(model, "diffusers.models.modeling_utils", "ModelMixin")


def ignored_on_load(model: Any) -> tuple[list[str], list[str]]:
    """Patterns of the missing and the unexpected keys that a transformers model expects. They have no public name."""
    return list(model._keys_to_ignore_on_load_missing or ()), list(model._keys_to_ignore_on_load_unexpected or ())


def as_loaded(
    model: Any, tensors: Mapping[str, DeferredTensor], names: Mapping[str, object]
) -> dict[str, DeferredTensor]:
    """Published tensors as `from_pretrained` renames, stacks and splits them. `names` are the model's."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    renamings, converters = _by_kind(get_model_conversion_mapping(model))
    prefix = model.base_model_prefix
    wanted = dict(names)

    def route(key: str) -> tuple[str, str | None]:
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        return (name, pattern) if name in wanted else loading.rename_source_key(key, [], [], prefix, wanted)

    result, groups = _grouped(tensors, route, converters)
    for name, converter, members in groups:
        convert = functools.partial(_convert, model, converter, name)
        likes = convert(members, is_dry=True)
        for output, like in likes.items():
            if len(likes) == 1 and _stacks_rows(converter):
                result[output] = StackedExperts(like, convert, members)
            else:
                result[output] = Computed(like, functools.partial(_output, output, convert, members))
    return result


def as_published(model: Any, tensors: Mapping[str, DeferredTensor]) -> dict[str, DeferredTensor]:
    """The reverse of `as_loaded`, as `save_pretrained` does it. Other readers, such as vLLM, know only these names."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    # What `from_pretrained` applied, which `save_pretrained` undoes. It has no public name.
    forward = getattr(model, "_weight_conversions", None)
    if forward is None:
        forward = get_model_conversion_mapping(model, add_legacy=False)
        forward = [step for step in forward if not isinstance(step, loading.PrefixChange)]
    renamings, converters = _by_kind([step.reverse_transform() for step in reversed(forward)])
    result, groups = _grouped(tensors, lambda key: loading.rename_source_key(key, [], converters), converters)
    for name, converter, members in groups:
        convert = functools.partial(_convert, model, converter, name, members)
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


class StackedExperts(DeferredTensor):
    """The stacked weights of a mixture's experts, which are published one by one.

    A rank reads only those that it holds.
    """

    def __init__(self, like: Tensor, convert: Convert, members: Members) -> None:
        super().__init__(tuple(like.shape), like.dtype)
        self._convert = convert
        self._members = members

    def read(self, rows: slice | None = None) -> Tensor:
        patterns = dict.fromkeys(pattern for _, pattern, _ in self._members)
        lists = [[member for member in self._members if member[1] == pattern] for pattern in patterns]
        (tensor,) = self._convert([member for members in lists for member in members[rows or slice(None)]]).values()
        return tensor


def _by_kind(steps: Sequence[object]) -> tuple[list["WeightRenaming"], list["WeightConverter"]]:
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    return [s for s in steps if isinstance(s, WeightRenaming)], [s for s in steps if isinstance(s, WeightConverter)]


def _grouped(
    tensors: Mapping[str, DeferredTensor],
    route: Callable[[str], tuple[str, str | None]],
    converters: list["WeightConverter"],
) -> tuple[dict[str, DeferredTensor], list[tuple[str, "WeightConverter", Members]]]:
    """The tensors that need no converter, and the rest by the name that they make. `route` gives name and pattern."""
    from transformers.core_model_loading import dot_natural_key

    plain: dict[str, DeferredTensor] = {}
    groups: dict[str, Members] = {}
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = route(key)
        if pattern is None:
            plain[name] = tensors[key]
        else:
            groups.setdefault(name, []).append((key, pattern, tensors[key]))
    return plain, [
        (name, next(c for c in converters if members[0][1] in c.source_patterns), members)
        for name, members in groups.items()
    ]


def _stacks_rows(converter: "WeightConverter") -> bool:
    """Whether a converter makes each row of its result from one member of each list."""
    steps = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def _convert(model: Any, converter: Any, name: str, members: Members, is_dry: bool = False) -> dict[str, Tensor]:
    """Runs one of transformers' converters. With `is_dry`, it runs on meta tensors and reads nothing."""
    converter = copy.deepcopy(converter)
    for key, pattern, deferred in members:
        converter.add_tensor(name, key, pattern, deferred.meta if is_dry else deferred.read)
    try:
        outputs = converter.convert(name, model=model, config=model.config)
    except RuntimeError as error:
        if not is_dry:
            raise
        raise ValueError(
            f"{members[0][0]} and the {len(members) - 1} keys with it do not make {name}: {error}"
        ) from None
    return {key: value[0] if isinstance(value, list) else value for key, value in outputs.items()}


def _output(output: str, convert: Convert, members: Members) -> Tensor:
    return convert(members)[output]
