"""Finds each leaf of a model in the source of `init`: a state dict, a file, a folder or a hub name."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from functional_fsdp._comm.world import World
from functional_fsdp._gather.write_detector import differs
from functional_fsdp._layout.leaves import Layout, Leaf
from functional_fsdp._storage.sources import adapters, huggingface, naming
from functional_fsdp._storage.sources import find as sources
from functional_fsdp._storage.stored import DeferredTensor, InMemory

Entries = dict[
    str, dict[str, DeferredTensor]
]  # For each leaf, the source's entries by key. A tied weight may have several.


class KeyOptions(NamedTuple):
    """The arguments of `ShardFn.init` that say how a source's keys match the model's."""

    rename: naming.Rename
    missing: naming.Patterns
    unexpected: naming.Patterns


def find_entries(layout: Layout, model: nn.Module, source: object, keys: KeyOptions) -> Entries:
    """What the source has for each leaf. Raises for missing and unexpected keys that `keys` does not allow."""
    new_name = naming.renamer(keys.rename)
    if isinstance(source, str | os.PathLike):
        opened = sources.open_source(source)
        description = os.fspath(source)
    elif isinstance(source, Mapping):
        if wrong := [
            key for key, value in source.items() if key in layout.first_names and not isinstance(value, Tensor)
        ]:
            raise TypeError(f"{wrong[0]} must be a tensor, not {type(source[wrong[0]]).__name__}")
        opened = sources.OpenedSource(
            {key: InMemory(value) for key, value in source.items() if isinstance(value, Tensor)}
        )
        description = "the state dict"
    else:
        raise TypeError(f"init takes a path, a hub name or a state dict, not {type(source).__name__}")
    tensors = naming.renamed(naming.renamed(opened.tensors, new_name), naming.unwrapped)
    # Old checkpoints hold buffers that today's models compute, so those are known names too.
    buffers = dict(model.named_buffers(remove_duplicate=False))
    plain_names = {name: naming.unwrapped(name) for name in (*layout.first_names, *layout.keys, *buffers)}
    inner: Any = getattr(model, "_orig_mod", model)
    if adapters.is_peft(inner) and not any("base_model." in key for key in tensors):
        in_base = adapters.names_in_base(inner, plain_names.values())
        plain_names = {name: in_base[plain] for name, plain in plain_names.items()}
        inner = inner.get_base_model()
    names = dict.fromkeys(plain_names.values(), True)
    optional_keys: list[str] = []
    ignored_keys: list[str] = []
    if huggingface.is_transformers(inner):
        optional_keys, ignored_keys = huggingface.ignored_on_load(inner)
        ignored_keys += [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"]
        tensors = huggingface.as_loaded(inner, tensors, names) if opened.is_published else tensors
    tensors = naming.with_fitting_prefix(tensors, names, drop_rest=opened.is_training_state)
    by_name = {
        name: tensors[plain] for name, plain in plain_names.items() if plain in tensors and name in layout.first_names
    }
    by_name |= {key: deferred for key, deferred in tensors.items() if key not in names}
    for name, weight in layout.quantised.items():
        entries = [tensors.get(plain_names.get(key, key)) for key in weight.entry_names(name)]
        if all(entries):
            read = [entry.tensor if isinstance(entry, InMemory) else entry.read() for entry in entries if entry]
            by_name |= {part: InMemory(value) for part, value in weight.leaves_in(name, read).items()}
    may_lack = naming.matcher("missing", keys.missing, optional_keys)
    may_have = naming.matcher("unexpected", keys.unexpected, ignored_keys)
    matched = naming.match(
        layout, by_name, lambda name: may_lack(name) or may_lack(plain_names[name]), may_have, description
    )
    _check_quantised(layout, matched, description)
    return matched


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
            raise ValueError(f"{name} and {alias} are tied in the model, but differ in the source")
    return local
