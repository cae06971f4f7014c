"""Finds the tensors in a file, a folder or a hub repository. Only their descriptions are read here."""

import dataclasses
import json
import os
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from functional_fsdp._errors import listed

from ..checkpoints import dcp
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.folder import MANIFEST
from ..checkpoints.tree import SavedParams, SavedTensor, walk
from ..stored import DeferredTensor, InMemory
from ..tensor_file import LARGEST_HEADER, TensorFile, damaged, inside, parsing, size_of

# In order of preference. Each may also be split, with an index.
NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin", "diffusion_pytorch_model.bin")
INDEX = ".index.json"
TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(?P<folder>(/\w[\w.-]*)*)(@(?P<revision>\S+))?", re.ASCII)


@dataclasses.dataclass
class OpenedSource:
    """The tensors of a source by key, and what kind of source it is."""

    tensors: dict[str, DeferredTensor]
    is_published: bool = False  # Its names may be those that transformers converts.
    is_training_state: bool = False  # The model is only a part of it.


def open_source(source: str | os.PathLike[str]) -> OpenedSource:
    """Opens a checkpoint, a file or folder of weights, or a repository on the hub."""
    path = Path(source).expanduser()
    if isinstance(source, str) and not path.exists() and (name := _hub_name(source)):
        path = _download(name)
    if not path.exists() or not os.fspath(source):
        raise FileNotFoundError(f"there is no file or folder {os.fspath(source)!r}")
    if (path / MANIFEST).exists():
        return OpenedSource(_of_tree(Checkpoint(path).tree()), is_training_state=True)
    if dcp.is_dcp(path):
        return OpenedSource(_of_tree(dcp.read_tree(path)), is_training_state=True)
    return _open_file(_weights_in(path) if path.is_dir() else path)


def _of_tree(tree: object) -> dict[str, DeferredTensor]:
    """The tensors of a checkpoint by dotted path: those of its Params if it has any, and else all."""
    leaves = {path.replace("/", "."): leaf for path, leaf in walk(tree)}
    if models := {path: leaf for path, leaf in leaves.items() if isinstance(leaf, SavedParams)}:
        return {
            f"{path}.{name}".lstrip("."): params.leaves[params.ties.get(name, name)].deferred
            for path, params in models.items()
            for name in (*params.leaves, *params.ties)
        }
    return {path: leaf.deferred for path, leaf in leaves.items() if isinstance(leaf, SavedTensor)}


def _weights_in(folder: Path) -> Path:
    """The file of weights, or the index, in a folder."""
    for name in (name + suffix for name in NAMES for suffix in ("", INDEX)):
        if (folder / name).exists():
            return folder / name
    candidates = sorted(folder.glob(f"*.safetensors{INDEX}")) or sorted(folder.glob("*.safetensors"))
    if len(candidates) != 1:
        holds = listed(sorted(entry.name for entry in folder.iterdir())) or "nothing"
        raise FileNotFoundError(f"{folder} has no {NAMES[0]} and no index. It holds {holds}. Pass the file to load.")
    return candidates[0]


def _open_file(path: Path) -> OpenedSource:
    if path.name.endswith(INDEX):
        return OpenedSource(_open_index(path), is_published=True)
    if path.suffix == ".safetensors":
        return OpenedSource(TensorFile(path).tensors, is_published=True)
    size_of(path)
    try:
        # A memory map reads only the rows that are touched. The format from before 2020 cannot be mapped.
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} is not a file of plain tensors, and loading never runs code") from error
    except (RuntimeError, EOFError, LookupError) as error:
        raise damaged(path, f"torch.load cannot read it ({error})") from None
    if not isinstance(state, Mapping):
        raise ValueError(f"{path} holds a {type(state).__name__}, not a state dict")
    is_nested = any(isinstance(value, Mapping) for value in state.values())
    return OpenedSource(dict(_flattened(state, "")), is_published=not is_nested, is_training_state=is_nested)


def _open_index(path: Path) -> dict[str, DeferredTensor]:
    """The tensors of a model that is split over several files."""
    with parsing(path):
        if size_of(path) > LARGEST_HEADER:
            raise ValueError("it is far too large")
        files = {name: inside(path.parent, file) for name, file in json.loads(path.read_bytes())["weight_map"].items()}
        if any(file.name.endswith(INDEX) for file in files.values()):
            raise ValueError("it points to an index")
    contents = {file: _open_file(file).tensors for file in dict.fromkeys(files.values())}
    for name, file in files.items():
        if name not in contents[file]:
            raise damaged(file, f"it lacks {name}, which {path.name} says is there")
    return {name: contents[file][name] for name, file in files.items()}


def _flattened(state: Mapping[object, object], prefix: str) -> Iterator[tuple[str, DeferredTensor]]:
    for key, value in state.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            yield f"{prefix}{key}", InMemory(value)


def _hub_name(source: str) -> re.Match[str] | None:
    """The parts of a hub repository's name. None for what may be a mistyped path, which must stay off the network."""
    is_local = source.endswith((".safetensors", ".json", *TORCH_SUFFIXES)) or os.path.isdir(source.partition("/")[0])
    return None if is_local else HUB_NAME.fullmatch(source)


def _download(name: re.Match[str]) -> Path:
    """Fetches a repository's weights.

    Every rank asks, since hosts may not share a cache. The hub's locks leave one download for each cache.
    """
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise FileNotFoundError(f"there is no folder {name[0]!r}, and a hub name needs huggingface_hub") from None
    prefix = f"{name['folder']}/".lstrip("/")
    for names in (NAMES[:2], NAMES[2:]):
        patterns = [prefix + form for n in names for form in (n, n + INDEX, n.replace(".", "-?????-of-?????."))]
        try:
            folder = Path(snapshot_download(name["repo"], revision=name["revision"], allow_patterns=patterns)) / prefix
        except (OSError, ValueError) as error:
            raise FileNotFoundError(f"there is no folder {name[0]!r}, and the hub says: {error}") from error
        if any((folder / (n + suffix)).exists() for n in names for suffix in ("", INDEX)):
            return folder
    raise FileNotFoundError(f"{name[0]} on the hub has none of {listed(NAMES)}")
