"""`export`. All ranks gather each weight in turn, and rank 0 writes it."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._engine import checksum
from .._errors import listed
from .._params import Params, check_dtype, require_params, stored_as
from .._state_dict import whole_leaves
from . import adapters, huggingface, naming, weights_folder
from .save import Location, located
from .stored import Computed, InMemory, Stored

FILE_BYTES = 5 * 10**9


@dataclasses.dataclass
class Contents:
    tensors: dict[str, Stored]
    stem: str = "model"
    has_index: bool = True
    ties: dict[str, str] = dataclasses.field(default_factory=dict)
    add_files: Callable[[Path], None] = lambda folder: None


def export(
    params: Params,
    path: Location,
    *,
    dtype: torch.dtype | None = None,
    rename: naming.Rename = None,
    merge: bool = False,
    max_file_bytes: float = FILE_BYTES,
    progress: bool = True,
) -> None:
    """Writes whole weights as a folder of safetensors, or as one file if `path` ends in ".safetensors". Collective.

    A transformers or diffusers model's folder opens with `from_pretrained`, and a peft model's is its adapter.

    Args:
        dtype: For the floating weights. Buffers keep theirs.
        rename: Regular expressions and their replacements, or a function from a key to its new name or to None.
        merge: Write a peft model as its base model, with the active adapters merged in.
        max_file_bytes: A file is larger only if one tensor is.

    >>> import tempfile, torch, functional_fsdp as ff
    >>> from safetensors.torch import load_file
    >>> model = torch.nn.Linear(4, 3)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ff.export(ff.shard(model, device="cpu").init(), folder, dtype=torch.bfloat16)
    ...     model.load_state_dict(load_file(f"{folder}/model.safetensors"))
    <All keys matched successfully>
    """
    world = require_params(params, "export's first argument")._world
    with world.engine.together():
        check_dtype("dtype", dtype)
        if not isinstance(max_file_bytes, int | float) or not max_file_bytes > 0:
            raise ValueError(f"max_file_bytes must be a positive number, not {max_file_bytes!r}")
        target, new_name = located(path), naming.renamer(rename)
        leaves = params._layout.leaves
        buffers = {name: list(params._piece(name).local.shape) for name in params if not leaves[name].is_weight}
    world.engine.meet(f"export to {target.name}")
    buffers = world.control.collect(buffers if world.rank == 0 else None).get(0, buffers)  # A buffer may have grown.
    with world.engine.together(), torch.no_grad():
        gathered = _gathered(params, buffers)
        exact = {id(stored) for name, stored in gathered.items() if params._layout.first_names.get(name) in buffers}
        contents = _contents(params, gathered, dtype, merge, new_name)
        world.engine.meet(f"export of the keys #{checksum(list(contents.tensors)):08x}")
        if world.rank:
            for stored in contents.tensors.values():
                stored.read()
        else:
            weights_folder.write(
                target,
                contents.tensors,
                lambda _, stored: stored.dtype if id(stored) in exact else stored_as(stored.meta, dtype),
                ties=contents.ties,
                stem=contents.stem,
                file_bytes=max_file_bytes if contents.has_index else None,
                add_files=contents.add_files,
                progress=progress,
            )
    world.engine.meet("the end of an export")


def _gathered(params: Params, buffers: dict[str, list[int]]) -> dict[str, Stored]:
    """By every name of the state dict. Reading one is collective, and starts with a meeting that hears of failures."""
    layout, tensors = params._layout, dict[str, Stored]()
    for name in params:
        leaf = layout.leaves[name]
        like = torch.empty(buffers.get(name, leaf.shape), dtype=params._piece(name).local.dtype, device="meta")
        tensors |= dict.fromkeys(leaf.names, Computed(like, functools.partial(_gather, params, name)))
    if len(params) < len(layout.leaves):
        return tensors
    extras = layout.extras()
    if odd := [name for name, value in extras.items() if not isinstance(value, Tensor)]:
        _warn(params, f"the export leaves out {listed(odd)}, since safetensors holds only tensors")
    tensors |= {name: InMemory(value) for name, value in extras.items() if name not in odd}
    return {name: tensors[name] for name in layout.keys if name in tensors}


def _gather(params: Params, name: str) -> Tensor:
    one = Params(params._world, params._layout, {name: params._piece(name)}, ())
    ((_, whole),) = whole_leaves(one, None, "export")
    return whole


def _contents(
    params: Params, tensors: dict[str, Stored], dtype: torch.dtype | None, merge: bool, rename: Callable[[str], Any]
) -> Contents:
    model: Any = params._layout.model()
    if model is None:
        _warn(params, "the model of these Params no longer exists, so the export has its weights and no config")
    model, is_whole = getattr(model, "_orig_mod", model), len(params) == len(params._layout.leaves)
    tensors = naming.renamed(tensors, naming.unwrapped)
    if merge and not (adapters.is_peft(model) and is_whole):
        raise ValueError(f"merge needs all the Params of a peft model, and these are from {type(model).__name__}")
    if merge:
        model, tensors = adapters.merged(model, tensors)
    elif adapters.is_peft(model):
        adapter = adapters.adapter_of(model, tensors)
        saved = set(map(id, adapter.values()))
        if lost := [name for name in params.trainable() if id(tensors.get(naming.unwrapped(name))) not in saved]:
            _warn(params, f"{listed(lost, 3)} can be trained and is not in the adapter. merge=True exports it.")
        add_files = functools.partial(adapters.write_config, model)
        return Contents(naming.renamed(adapter, rename), "adapter_model", has_index=False, add_files=add_files)
    if is_whole and huggingface.is_transformers(model):
        sizes = collections.Counter[torch.dtype]()
        for stored in tensors.values():
            sizes[stored_as(stored.meta, dtype)] += stored.meta.numel() * stored.dtype.is_floating_point
        tensors, is_untied = huggingface.without_declared_ties(model, tensors)
        common = max(sizes, key=sizes.__getitem__, default=None)
        add_files = functools.partial(huggingface.write_config, model, dtype=common, is_untied=is_untied)
        return Contents(naming.renamed(huggingface.as_published(model, tensors), rename), add_files=add_files)
    if is_whole and huggingface.is_diffusers(model):
        return Contents(naming.renamed(tensors, rename), "diffusion_pytorch_model", add_files=model.save_config)
    tensors, ties = weights_folder.once_each(naming.renamed(tensors, rename))
    return Contents(tensors, ties=ties)


def _warn(params: Params, message: str) -> None:
    if params._world.rank == 0:
        warnings.warn(message, stacklevel=4)
