"""`export`. Rank 0 gathers each weight in turn, and writes it."""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._comm.handshake import checksum
from functional_fsdp._errors import listed
from functional_fsdp._layout.grid import assembled
from functional_fsdp._params.params import Params, check_dtype, require_params, stored_as
from functional_fsdp._params.state_dict import follow_model_changes

from ..checkpoints.save import Location, checked_path
from ..sources import adapters, huggingface, naming
from ..stored import Computed, DeferredTensor, InMemory
from . import peft_models, published, weights_folder

FILE_BYTES = 5 * 10**9


@dataclasses.dataclass
class ExportContents:
    """What an export writes: its tensors, the name of their file, and a function that adds the config files."""

    tensors: dict[str, DeferredTensor]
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
    """Writes whole weights as safetensors, for other tools. Collective.

    Rank 0 gathers one weight at a time and streams it to disk. A transformers or diffusers model's folder has its
    config and published names, and opens with `from_pretrained`, so keep the model or its `ShardFn` alive until
    then. A peft model's folder has its active adapter, although prompt tuning and its relatives are refused. Any
    other model's has a tied weight once, and opens with `ShardFn.init` or `safetensors.torch.load_model`.

    A failed write leaves an earlier export as it was, but a kill during the last few renames can leave it
    incomplete. Files of other names stay. An export has no checksums.

    Args:
        params: The weights to write.
        path: A folder, or one file if it ends in ".safetensors".
        dtype: For the floating weights. Buffers keep theirs.
        rename: As for `ShardFn.init`, applied to the final keys.
        merge: Writes a peft model as its base model, with the active adapters merged in.
        max_file_bytes: A file is larger only if one tensor is.
        progress: Shows a progress bar.

    Examples:
        >>> import tempfile, torch, functional_fsdp as ff
        >>> from safetensors.torch import load_file
        >>> model = torch.nn.Linear(4, 3)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ff.export(ff.shard(model, device="cpu").init(), folder, dtype=torch.bfloat16)
        ...     model.load_state_dict(load_file(f"{folder}/model.safetensors"))
        <All keys matched successfully>
    """
    world = require_params(params, "export's first argument")._world
    coordinator = world.coordinator
    with coordinator.together():
        check_dtype("dtype", dtype)
        if not isinstance(max_file_bytes, int | float) or not max_file_bytes > 0:
            raise ValueError(f"max_file_bytes must be a positive number, not {max_file_bytes!r}")
        target = checked_path(path)
        new_name = naming.renamer(rename)
        params = follow_model_changes(params)
        gatherer = WeightGatherer(params, None if merge else dtype)  # A small update would be lost in a rounded weight.
    coordinator.meet(f"export to {target.name} of Params #{gatherer.checksum:08x}")
    if world.rank:
        return gatherer.serve()
    with coordinator.together(), torch.no_grad():
        tensors = _state_dict(params, gatherer)
        buffers = {id(tensors[name]) for name in params if not params._layout.leaves[name].is_weight}
        contents = _contents(params, tensors, dtype, merge, new_name)
        weights_folder.write(
            target,
            contents.tensors,
            lambda _, deferred: deferred.dtype if id(deferred) in buffers else stored_as(deferred.meta, dtype),
            ties=contents.ties,
            stem=contents.stem,
            file_bytes=max_file_bytes if contents.has_index else None,
            add_files=contents.add_files,
            progress=progress,
        )
    gatherer.ask(None)


class WeightGatherer:
    """Brings whole weights to rank 0, which asks for one at a time, in any order, while the others `serve`.

    Each request is a handshake, which is also where they hear that rank 0 has failed.
    """

    def __init__(self, params: Params, dtype: torch.dtype | None) -> None:
        self._world = params._world
        self._dtype = dtype
        leaves = (params._layout.leaves[name] for name in params)
        self._weights = [(leaf, params._local_shard(leaf.name)) for leaf in leaves if leaf.is_row_sharded]
        self.checksum = checksum(
            [(leaf, stored_as(shard.local, dtype), shard.revision) for leaf, shard in self._weights]
        )

    def tensors(self) -> dict[str, DeferredTensor]:
        """Each split weight, as a tensor that is gathered when it is read."""
        return {
            leaf.name: Computed(
                torch.empty(leaf.shape, dtype=stored_as(local_shard.local, self._dtype), device="meta"),
                functools.partial(self._gather, index),
            )
            for index, (leaf, local_shard) in enumerate(self._weights)
        }

    def ask(self, index: int | None) -> int | None:
        """Returns what rank 0 asked for, which at the end is None."""
        bits = self._world.coordinator.meet("an export", {} if index is None else {"weight": index})
        return bits.get("weight")

    def serve(self) -> None:
        while (index := self.ask(None)) is not None:
            self._send(index)

    def _gather(self, index: int) -> Tensor:
        self.ask(index)
        return self._send(index)

    def _send(self, index: int) -> Tensor:
        """Sends this rank's rows of a weight to rank 0, where the result is the whole. Collective."""
        (leaf, local_shard) = self._weights[index]
        world = self._world
        with _torch.plain_mode():
            # Always a copy, since a merge writes to what it gets.
            rows = local_shard.local.to(
                stored_as(local_shard.local, self._dtype), copy=True, memory_format=torch.contiguous_format
            )
            if world.ranks == 1 or not leaf.numel:
                return rows if world.ranks == 1 else rows.new_empty(leaf.shape)
            shapes = {place: place.local_shape(leaf) for place in world.grid.places if place.holds_primary_copy(leaf)}
            sizes = [math.prod(shapes.get(place, [0])) * rows.element_size() for place in world.grid.places]
            nothing = [0] * world.ranks
            flat = rows.as_strided((rows.numel(),), (1,)).view(torch.uint8)
            sent = [sizes[world.rank], *nothing[1:]]
            flat = world.transport.exchange(flat[: sent[0]], sent, nothing if world.rank else sizes)
            if world.rank:
                return flat
            if leaf.tp_dim is None:  # The rows came in order.
                return flat.view(rows.dtype).view(leaf.shape)
            parts = flat.view(rows.dtype).split([math.prod(shape) for shape in shapes.values()])
            return assembled(leaf, {place: part.view(shapes[place]) for place, part in zip(shapes, parts, strict=True)})


def _state_dict(params: Params, gatherer: WeightGatherer) -> dict[str, DeferredTensor]:
    """The model's state dict, with tensors that are gathered or copied only when they are read."""
    layout = params._layout
    split = gatherer.tensors()
    tensors = dict[str, DeferredTensor]()
    for name in params:
        local = params._local_shard(name).local
        tensors |= dict.fromkeys(layout.leaves[name].names, split.get(name) or Computed(local, local.clone))
    if len(params) < len(layout.leaves):
        return tensors
    extras = layout.extras()
    if odd := [name for name, value in extras.items() if not isinstance(value, Tensor)]:
        warnings.warn(f"the export leaves out {listed(odd)}, since safetensors holds only tensors", stacklevel=3)
    tensors |= {name: InMemory(value) for name, value in extras.items() if isinstance(value, Tensor)}
    return {name: tensors[name] for name in layout.keys if name in tensors}


def _contents(
    params: Params,
    tensors: dict[str, DeferredTensor],
    dtype: torch.dtype | None,
    merge: bool,
    rename: Callable[[str], str | None],
) -> ExportContents:
    """Chooses the tensors, names and files that the model's own library would save."""
    model: Any = params._layout.model()
    if model is None:
        warnings.warn("the model of these Params no longer exists, so the export has no config", stacklevel=3)
    model = getattr(model, "_orig_mod", model)
    is_whole = len(params) == len(params._layout.leaves)
    tensors = naming.renamed(tensors, naming.unwrapped)
    if merge and not (adapters.is_peft(model) and is_whole):
        raise ValueError(f"merge needs all the Params of a peft model, and these are from {type(model).__name__}")
    if any(params._layout.leaves[name].part_of for name in params) and (merge or not adapters.is_peft(model)):
        raise ValueError(
            "a quantised model cannot be exported or merged, only its peft adapter. Use ff.save, or ff.full_state_dict."
        )
    if merge:
        model, tensors = peft_models.merged(model, tensors)
    elif adapters.is_peft(model):
        adapter = peft_models.adapter_of(model, tensors)
        saved = set(map(id, adapter.values()))
        if lost := [name for name in params.trainable() if id(tensors.get(naming.unwrapped(name))) not in saved]:
            warnings.warn(
                f"{listed(lost, 3)} can be trained and is not in the adapter. merge=True exports it.", stacklevel=3
            )
        add_files = functools.partial(peft_models.write_config, model)
        return ExportContents(naming.renamed(adapter, rename), "adapter_model", has_index=False, add_files=add_files)
    if is_whole and huggingface.is_transformers(model):
        sizes = collections.Counter[torch.dtype]()
        for deferred in tensors.values():
            sizes[stored_as(deferred.meta, dtype)] += deferred.meta.numel() if deferred.dtype.is_floating_point else 0
        tensors, is_untied = published.without_declared_ties(model, tensors)
        common = max(sizes, key=sizes.__getitem__, default=None)
        add_files = functools.partial(published.write_config, model, dtype=common, is_untied=is_untied)
        return ExportContents(naming.renamed(published.as_published(model, tensors), rename), add_files=add_files)
    if is_whole and huggingface.is_diffusers(model):
        return ExportContents(naming.renamed(tensors, rename), "diffusion_pytorch_model", add_files=model.save_config)
    tensors, ties = weights_folder.without_ties(naming.renamed(tensors, rename))
    return ExportContents(tensors, ties=ties)
