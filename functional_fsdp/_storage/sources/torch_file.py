"""Reads what `torch.save` wrote, without running code from it.

A training checkpoint keeps objects beside its weights: an argparse `Namespace`, a path, a NumPy number. `torch.load`
is given an inert class under each of their names, so it passes over them and never imports the real ones.
"""

import collections
import pickle
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp._errors import listed

from ..bounds import check_nesting, check_pickle
from ..stored import DeferredTensor, InMemory, Refused
from ..tensor_file import LARGEST_HEADER, damaged, parsing
from .formats import PICKLE_ADVICE

Entry = tuple[str, str, DeferredTensor]  # The dotted path of a dict, a key in that dict, and its tensor.


class Inert:
    """Takes the place of a pickled object. Each subclass has the name of the class or function that it stands for."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_entries(path: Path) -> list[Entry]:
    """The tensors in a file's dicts and lists. They are mapped, so only the rows that are touched are read."""
    if path.suffix == ".safetensors":  # `torch.load` would go by that.
        raise ValueError(f"{path} is a torch.save file under another format's name. Rename it to {path.stem}.pt.")
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"  # The format from before 2020 is not, and cannot be mapped.
    stand_ins = _stand_ins(path) if is_zip else []
    try:
        with torch.serialization.safe_globals(list(stand_ins)):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, TypeError, AttributeError) as error:
        names = re.findall(r"GLOBAL (\S+\w) ", str(error))[:1] or [name for _, name in stand_ins]
        if not names:
            raise damaged(path, "torch.load cannot read it as plain tensors, and loading never runs code") from error
        raise ValueError(f"{path} needs {listed(names)}, and loading never runs code. {PICKLE_ADVICE}") from error
    except (RuntimeError, EOFError, LookupError, ValueError, AssertionError, struct.error) as error:
        raise damaged(path, f"it may be cut short, as torch.load cannot read it ({error})") from None
    if isinstance(state, Inert):
        raise ValueError(_pickled(str(path), state))
    if not isinstance(state, Mapping | list | tuple):
        raise ValueError(f"{path} holds a {type(state).__name__}, not a state dict")
    with parsing(path):
        check_nesting(state)
    return list(_entries(state, "", path))


def _stand_ins(path: Path) -> list[tuple[type, str]]:
    """A class for each name in the file's pickle that `torch.load` would refuse."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            if "constants.pkl" in members:
                raise ValueError(f"{path} is a TorchScript program, and loading never runs code. {PICKLE_ADVICE}")
            if "data.pkl" not in members:
                holds = listed(archive.namelist(), 3)
                raise ValueError(f"{path} is a zip archive of {holds}, which torch.save did not write")
            if members["data.pkl"].file_size > LARGEST_HEADER:
                raise damaged(path, "its pickle is far too large")
            if not members["data.pkl"].CRC:  # torch.save can be told to compute none.
                del members["data.pkl"].CRC
            data = archive.read(members["data.pkl"])
    except (zipfile.BadZipFile, EOFError, OSError, UnicodeError, NotImplementedError) as error:
        raise damaged(path, f"it is cut short or overwritten ({error}). Save or download it again.") from None
    with parsing(path):
        containers = check_pickle(data)
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path} has pickle protocol {data[1]}, which torch.load cannot read without running code. {PICKLE_ADVICE}"
        ) from None
    except (RuntimeError, ValueError) as error:
        raise damaged(path, f"torch.load cannot read it ({error})") from None
    return [(_stand_in(name, containers.get(name)), name) for name in sorted(names)]


def _stand_in(name: str, container: type | None) -> type:
    if container is None:
        return type(name, (Inert,), {})
    # `torch.load` fills only exact lists and dicts, and of the latter only an `OrderedDict` may have attributes too.
    make = collections.OrderedDict if container is dict else list
    return type(name, (), {"__new__": lambda *arguments: make()})


def _entries(node: Mapping[object, object] | list[object] | tuple[object, ...], at: str, path: Path) -> Iterator[Entry]:
    for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
        if isinstance(value, Mapping | list | tuple):
            yield from _entries(value, f"{at}{key}.", path)
        elif isinstance(value, Inert):
            yield at, str(key), Refused(_pickled(f"{at}{key} in {path}", value))
        elif isinstance(value, Tensor):
            fault = _fault_of(value)
            yield at, str(key), Refused(f"{at}{key} in {path} {fault}") if fault else InMemory(value)


def _pickled(what: str, value: Inert) -> str:
    return f"{what} is a pickled {type(value).__name__}, and loading never runs code. {PICKLE_ADVICE}"


def _fault_of(tensor: Tensor) -> str | None:
    """Why a saved tensor is not the values of a weight."""
    if isinstance(tensor, DTensor):
        return "is a DTensor, which holds only one rank's shard. Save with ff.save or torch.distributed.checkpoint."
    if tensor.is_meta:
        return "has no values: it was saved from the meta device."
    if tensor.is_quantized:
        return f"is quantised, as {tensor.dtype}. Load the unquantised weights."
    return None
