"""Writes and reads a model's state dict as the plain Accelerator's safetensors."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from functional_fsdp._adopt.identity import identity_of
from functional_fsdp._adopt.whole import shard_of
from functional_fsdp._sharded import full_tensor_of
from functional_fsdp._storage.exports import weights_folder
from functional_fsdp._storage.stored import Computed, DeferredTensor


def numbered(folder: Path, name: str, index: int) -> Path:
    """model.safetensors, model_1.safetensors and so on."""
    return folder / (name.replace(".", f"_{index}.") if index else name)


def write_safetensors(state: Mapping[str, Tensor], path: Path, file_bytes: float = math.inf) -> None:
    """Streams a file or a folder, with tied weights under their first name. One rank calls it, in `whole_weights`."""
    firsts: dict[object, DeferredTensor] = {}
    tensors = {}
    for name, tensor in state.items():
        deferred = Computed(tensor, functools.partial(full_tensor_of, tensor.detach()))
        tensors[name] = firsts.setdefault(identity_of(shard_of(tensor)), deferred)
    tensors, ties = weights_folder.without_ties(tensors)
    contents = weights_folder.Contents(tensors, ties=ties, stale_files=weights_folder.MODEL.found_in)
    dtypes = {name: deferred.dtype for name, deferred in tensors.items()}
    with torch.no_grad():
        weights_folder.write(path, contents, dtypes, file_bytes=file_bytes, progress=False)


def load_weights(model: nn.Module, path: Path, **options: Any) -> None:
    """The file is mapped, so a rank reads only its own rows. `options` are for `load_state_dict`."""
    state = safetensors.torch.load_file(path)
    tied: dict[object, list[str]] = {}
    for name, value in model.state_dict().items():
        if isinstance(value, Tensor):
            tied.setdefault(identity_of(value), []).append(name)
    for names in tied.values():
        if stored := next((name for name in names if name in state), None):
            state |= {name: state[stored] for name in names if name not in state}
    model.load_state_dict(state, **options)
