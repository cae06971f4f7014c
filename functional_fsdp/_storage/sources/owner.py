"""Finds the part of a model that a source was saved from, and what that part calls each tensor."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import nn

from . import adapters
from .huggingface import is_diffusers, is_transformers
from .naming import splits, unwrapped


class Owner(NamedTuple):
    """The module whose library's rules apply to a source."""

    module: nn.Module
    names: dict[str, str]  # The source's name for each of the whole model's.
    lacks_adapters: bool = False  # The source is from before the module got them.


def library_model(model: nn.Module) -> tuple[str, nn.Module]:
    """The one model of transformers, diffusers or peft in a model, and its names' prefix. Else the model itself."""
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        prefix = f"{path}.".lstrip(".")
        is_known = adapters.has_adapters(module) or is_transformers(module) or is_diffusers(module)
        if is_known and not prefix.startswith(tuple(found)):
            found[prefix] = module
    prefix, module = found.popitem() if len(found) == 1 else ("", model)
    return unwrapped(prefix), module


def find_owner(model: nn.Module, names: Iterable[str], keys: Collection[str]) -> Owner:
    """`names` are the model's, and `keys` are the source's."""
    prefix, inner = library_model(model)
    plain = {name: unwrapped(name) for name in names}
    inside = {name: own for name, own in plain.items() if own.startswith(prefix)}
    whole = set(inside.values())
    if prefix and any(rest in whole for key in keys for _, rest in (("", key), *splits(key))):
        return Owner(model, plain)
    inside = {name: own.removeprefix(prefix) for name, own in inside.items()}
    lacks_adapters = adapters.is_base_source(inner, keys)
    if lacks_adapters:
        in_base = adapters.names_in_base(inner, inside.values())
        inside = {name: in_base[own] for name, own in inside.items()}
    taken = set(inside.values())  # Such a key means the inner model's tensor, and not the wrapper's.
    outside = {name: f"{own} (outside)" if own in taken else own for name, own in plain.items()}
    return Owner(adapters.base_of(inner) if lacks_adapters else inner, outside | inside, lacks_adapters)
