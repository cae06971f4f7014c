"""Finds each leaf of a model in the source of `init`: a state dict, a file, a folder or a hub name."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from functional_fsdp._comm.world import World
from functional_fsdp._errors import listed
from functional_fsdp._gather.write_detector import differs
from functional_fsdp._layout.leaves import Layout, Leaf
from functional_fsdp._storage.sources import adapters, huggingface, naming, quantised
from functional_fsdp._storage.sources import find as sources
from functional_fsdp._storage.sources.owner import find_owner, library_model
from functional_fsdp._storage.stored import DeferredTensor, InMemory

Tensors = dict[str, DeferredTensor]
Entries = dict[str, Tensors]  # For each leaf, the source's entries by key. A tied weight may have several.


class KeyOptions(NamedTuple):
    """The arguments of `ShardFn.init` that say how a source's keys match the model's."""

    rename: naming.Rename
    missing: naming.Patterns
    unexpected: naming.Patterns


def find_entries(
    layout: Layout, model: nn.Module, source: object, keys: KeyOptions, has_values: bool = False
) -> Entries:
    """What the source has for each leaf. Raises for missing and unexpected keys that `keys` does not allow.

    `has_values` says that the model is not on the meta device, so that an adapter's folder needs no base model.
    """
    new_name = naming.renamer(keys.rename)
    prefix, inner = library_model(model)
    opened = _open(source, layout, inner, has_values)
    description = os.fspath(source) if isinstance(source, str | os.PathLike) else "the state dict"

    def renamed(tensors: Tensors) -> Tensors:
        return naming.renamed(naming.renamed(tensors, new_name), naming.unwrapped)

    # Old checkpoints hold buffers that today's models compute, so those are known names too.
    buffers = dict(model.named_buffers(remove_duplicate=False))
    own_names = {name: naming.unwrapped(name) for name in (*layout.first_names, *layout.keys, *buffers)}
    stored = quantised.with_codes_refused(opened.tensors, model, own_names.values(), opened.quantisation)
    tensors = renamed(stored)
    owner, plain_names, lacks_adapters = find_owner(model, own_names, tensors)
    names = dict.fromkeys(plain_names.values(), True)
    if opened.is_published and huggingface.is_transformers(owner):
        tensors = huggingface.as_loaded(owner, tensors, names)
    elif opened.is_published and huggingface.is_diffusers(owner):
        tensors = huggingface.as_diffusers_loads(owner, tensors)
    tensors = naming.with_fitting_prefix(tensors, names, drop_rest=opened.is_training_state)
    if opened.is_training_state:
        tensors = naming.in_chosen_part(tensors, names, stored, opened.parts)
    by_name = _by_model_name(layout, tensors, plain_names)
    if lacks_adapters and any(".base_layer." in f".{name}" for name in by_name.keys() & layout.first_names):
        adapters.require_unchanged_base(inner, description)
    optional = set()
    if opened.adapter is not None:
        adapter = adapters.as_loaded(inner, renamed(opened.adapter), description)
        first = {own: name for name, own in own_names.items()}
        by_name |= {first.get(prefix + key, key): deferred for key, deferred in adapter.items()}
        optional = adapters.optional_names(inner, layout.first_names, has_base=bool(stored))

    optional_keys, ignored_keys = huggingface.ignored_on_load(owner)
    may_lack = naming.matcher("missing", keys.missing, optional_keys)
    may_have = naming.matcher("unexpected", keys.unexpected, ignored_keys)
    unlisted = {id(stored[key]) for key in opened.unlisted}
    matched = naming.match(
        layout,
        by_name,
        lambda name: name in optional or may_lack(name) or may_lack(plain_names[name]),
        lambda key: may_have(key) or id(by_name[key]) in unlisted,
        description,
        _note_on(opened, layout),
    )
    _check_quantised(layout, matched, description)
    return matched


def _open(source: object, layout: Layout, model: nn.Module, has_values: bool) -> sources.OpenedSource:
    if isinstance(source, str | os.PathLike):
        return sources.open_source(source, model, needs_base=not has_values)
    if not isinstance(source, Mapping):
        raise TypeError(f"init takes a path, a hub name or a state dict, not {type(source).__name__}")
    if wrong := [key for key, value in source.items() if key in layout.first_names and not isinstance(value, Tensor)]:
        raise TypeError(f"{wrong[0]} must be a tensor, not {type(source[wrong[0]]).__name__}")
    opened = sources.OpenedSource({key: InMemory(value) for key, value in source.items() if isinstance(value, Tensor)})
    if parts := [repr(key) for key, value in source.items() if isinstance(value, Mapping)]:
        opened.note = f"It holds dicts, under {listed(parts)}. Pass the one that is the model's, or the file's path."
    return opened


def _by_model_name(layout: Layout, tensors: Tensors, plain_names: Mapping[str, str]) -> Tensors:
    """The source's tensors under the names of the model's leaves, and the unknown ones under their own."""
    # peft trains a copy of a tied module, under whose name the source may have nothing.
    tied = {
        plain_names[name]: layout.leaves[first].names for name, first in layout.first_names.items() if name != first
    }
    by_name = {}
    for name, first in layout.first_names.items():
        aliases = tied.get(plain_names[name], ()) if len(layout.leaves[first].names) == 1 else ()
        if found := [tensors[key] for alias in (name, *aliases) if (key := plain_names[alias]) in tensors]:
            by_name[name] = found[0]
    known = set(plain_names.values())
    by_name |= {key: deferred for key, deferred in tensors.items() if key not in known}
    for name, weight in layout.quantised.items():
        entries = [tensors.get(plain_names.get(key, key)) for key in weight.entry_names(name)]
        if all(entries):
            read = [entry.tensor if isinstance(entry, InMemory) else entry.read() for entry in entries if entry]
            by_name |= {part: InMemory(value) for part, value in weight.leaves_in(name, read).items()}
    return by_name


def _note_on(opened: sources.OpenedSource, layout: Layout) -> str:
    """What an error adds about a source that does not fit."""
    if opened.quantisation and not layout.quantised:
        return f"Its config says that it is quantised by {opened.quantisation}. {quantised.ADVICE}"
    if opened.tensors and all("lora" in key for key in opened.tensors):
        return "It holds only a LoRA adapter. Pass the base model, or the folder that peft's save_pretrained wrote."
    return opened.note


def _check_quantised(layout: Layout, entries: Entries, description: str) -> None:
    """Raises unless the source has all parts of a quantised weight in their own dtypes, or none of them.

    Data means nothing with another weight's scales.
    """
    for name, weight in layout.quantised.items():
        dtypes = [{entry.dtype for entry in entries.get(part, {}).values()} for part in weight.names(name)]
        if any(dtypes) and dtypes != [{like.dtype} for like in weight.meta_leaves]:
            raise ValueError(f"{description} has only a part of the quantised weight {name}, or has it in another form")


def tensor_in(name: str, tied: Mapping[str, Any]) -> Tensor:
    """A leaf's tensor in a state dict. A tied weight may be stored under any of its names, or under all."""
    (_, first), *others = ((alias, deferred.tensor) for alias, deferred in tied.items())
    if first.is_meta:
        raise ValueError(f"{name} in the state dict has no values: it is on the meta device")
    for alias, other in others:
        is_same = first is other or isinstance(first, DTensor) or first.is_set_to(other)
        if not is_same and differs(first, other.to(first)).any():
            raise ValueError(f"{name} and {alias} are tied in the model, but differ in the state dict")
    return first  # type: ignore[no-any-return]


def read_shard(tied: Mapping[str, DeferredTensor], leaf: Leaf, dtype: torch.dtype, world: World) -> Tensor:
    """Reads this rank's shard of a leaf from files, and checks that the entries of a tied weight agree."""
    (name, first), *others = tied.items()
    if dtype.is_floating_point and not first.dtype.is_floating_point and leaf.is_weight:
        raise ValueError(
            f"{name} is stored as {first.dtype}, so it is probably quantized. Load the unquantized weights."
        )
    local = first.shard(leaf, world, dtype)
    for alias, other in others:
        if other is not first and differs(local, other.shard(leaf, world, dtype)).any():
            weight = f"model.get_submodule({alias.rpartition('.')[0]!r}).{alias.rpartition('.')[2]}"
            raise ValueError(
                f"{name} and {alias} are tied in the model, but differ in the source. Untie them, as "
                f"from_pretrained would:\n    {weight} = torch.nn.Parameter({weight}.clone())\nThen shard the model."
            )
    return local
