"""Writes whole tensors as a folder of safetensors with an index, or as one file. No process group is needed here."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .. import tensor_file
from ..checkpoints import folder
from ..stored import DeferredTensor

STAGING = ".export.partial"


def without_ties(tensors: Mapping[str, DeferredTensor]) -> tuple[dict[str, DeferredTensor], dict[str, str]]:
    """Tied tensors under their first name, and the other names as `safetensors.torch.save_model` notes them."""
    first: dict[int, str] = {}
    for name, deferred in tensors.items():
        first.setdefault(id(deferred), name)
    ties = {name: first[id(deferred)] for name, deferred in tensors.items() if first[id(deferred)] != name}
    return {name: deferred for name, deferred in tensors.items() if name not in ties}, ties


def write(
    path: Path,
    tensors: Mapping[str, DeferredTensor],
    dtype_of: Callable[[str, DeferredTensor], torch.dtype],
    *,
    ties: Mapping[str, str],
    stem: str = "model",
    file_bytes: float | None,
    add_files: Callable[[Path], None] = lambda staging: None,
    progress: bool,
) -> None:
    """Reads each tensor once, in order. With no `file_bytes` there is one file and no index.

    Everything is written aside first, so that a failure leaves an earlier export as it was.
    """
    likes = {name: deferred.meta.to(dtype_of(name, deferred)) for name, deferred in tensors.items()}
    if odd := [name for name, like in likes.items() if like.dtype not in tensor_file.CODES]:
        raise ValueError(f"{odd[0]} is {likes[odd[0]].dtype}, which safetensors cannot hold")
    is_file = path.suffix == ".safetensors"
    if path.exists() and path.is_dir() == is_file:
        raise FileExistsError(f"{path} is a {'folder' if is_file else 'file'}, and the export is not")
    root = path.parent if is_file else path
    stem = path.stem if is_file else stem
    files = _files(likes, stem, None if is_file else file_bytes)
    staging = root / f".{stem}{STAGING}"
    total = sum(like.nbytes for like in likes.values())
    staging.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, folder.lock(staging))
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        for leftover in staging.glob("[!.]*"):
            leftover.unlink()
        bar = stack.enter_context(tqdm(total=total, desc="Exporting", unit="B", unit_scale=True, disable=not progress))

        def value(name: str) -> Tensor:
            bar.update(likes[name].nbytes)
            return tensors[name].read()

        if not is_file:
            add_files(staging)
        for file, held in files.items():
            tensor_file.write(staging / file, held, value, {"format": "pt", **ties})
        if file_bytes is not None and not is_file:
            places = {name: file for file, held in files.items() for name in held}
            index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))}
            (staging / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
        _move_in(staging, root, None if is_file else stem)


def _files(likes: Mapping[str, Tensor], stem: str, most: float | None) -> dict[str, dict[str, Tensor]]:
    """Divides the tensors, in order, among files of at most `most` bytes."""
    groups: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, like in likes.items():
        if most is not None and groups[-1] and size + like.nbytes > most:
            groups.append({})
            size = 0
        groups[-1][name] = like
        size += like.nbytes
    if len(groups) == 1:
        return {f"{stem}.safetensors": groups[0]}
    return {f"{stem}-{at:05}-of-{len(groups):05}.safetensors": held for at, held in enumerate(groups, 1)}


def _move_in(staging: Path, root: Path, stem: str | None) -> None:
    """Moves the new files into place.

    The old index goes first and the new one comes last, so no reader mixes two exports.
    """
    new = sorted(staging.glob("[!.]*" if stem else "*.safetensors"), key=lambda file: file.name.endswith(".index.json"))
    for file in new:
        folder.sync(file)
    if stem:
        (root / f"{stem}.safetensors.index.json").unlink(missing_ok=True)
        for old in list(root.iterdir()):
            if re.fullmatch(rf"{stem}(-\d+-of-\d+)?\.safetensors", old.name) and not (staging / old.name).exists():
                old.unlink()
    for file in new:
        os.replace(file, root / file.name)
    folder.sync(root)
