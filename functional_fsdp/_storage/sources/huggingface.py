"""Recognises the models of transformers and diffusers, and converts published weights as those libraries do."""

import copy
import functools
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..meta_model import meta_copy
from ..stored import Computed, DeferredTensor, Refused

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
    """Patterns of the missing and the unexpected keys that a model's library expects. They have no public name."""
    if is_diffusers(model):
        return [], list(model._keys_to_ignore_on_load_unexpected or ())
    if not is_transformers(model):
        return [], []
    computed = [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"]
    return list(model._keys_to_ignore_on_load_missing or ()), [
        *(model._keys_to_ignore_on_load_unexpected or ()),
        *computed,
    ]


def tie_targets(model: Any) -> Collection[str]:
    """The names under which a transformers model puts another of its weights."""
    return getattr(model, "all_tied_weights_keys", None) or ()


def extra_files(model: Any) -> Sequence[str]:
    """The files of weights that a transformers model reads beside the usual ones."""
    return getattr(type(model.config), "extra_files", ()) if is_transformers(model) else ()


def as_diffusers_loads(model: Any, tensors: Mapping[str, DeferredTensor]) -> dict[str, DeferredTensor]:
    """Published tensors, with the names that old attention blocks had changed as `from_pretrained` changes them."""
    result = dict(tensors)
    stand_in: Any = meta_copy(model)  # Some models also change themselves to fit the keys.
    stand_in._fix_state_dict_keys_on_load(result)
    return result


def as_loaded(
    model: Any, tensors: Mapping[str, DeferredTensor], names: Mapping[str, object]
) -> dict[str, DeferredTensor]:
    """Published tensors as `from_pretrained` renames, stacks and splits them. `names` are the model's."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    renamings, converters = by_kind(get_model_conversion_mapping(model))
    prefix = model.base_model_prefix
    wanted = dict(names)

    def route(key: str) -> tuple[str, str | None]:
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        return (name, pattern) if name in wanted else loading.rename_source_key(key, [], [], prefix, wanted)

    result, groups = grouped(tensors, route, converters)
    for name, converter, members in groups:
        if refused := [deferred for _, _, deferred in members if isinstance(deferred, Refused)]:
            result[name] = refused[0]
            continue
        convert = functools.partial(run_converter, model, converter, name)
        likes = convert(members, is_dry=True)
        for output, like in likes.items():
            if len(likes) == 1 and _stacks_rows(converter):
                result[output] = StackedExperts(like, convert, members)
            else:
                result[output] = Computed(like, functools.partial(_output, output, convert, members))
    return result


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


def by_kind(steps: Sequence[object]) -> tuple[list["WeightRenaming"], list["WeightConverter"]]:
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    return [s for s in steps if isinstance(s, WeightRenaming)], [s for s in steps if isinstance(s, WeightConverter)]


def grouped(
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


def run_converter(model: Any, converter: Any, name: str, members: Members, is_dry: bool = False) -> dict[str, Tensor]:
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
