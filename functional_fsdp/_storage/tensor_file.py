"""Streams one safetensors file, with optional checksums.

The safetensors library writes only tensors that are all in memory at once, and reads through a memory map, where
a range cannot be verified before it is used. So the bytes are moved here, and the tests open them with the library.
"""

import concurrent.futures
import contextlib
import dataclasses
import io
import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from .bounds import parse_json
from .stored import DeferredTensor, Refused

BLOCK = 2**20  # Bytes under one checksum. It is part of format 1.
LARGEST_HEADER = 10**8  # As in the safetensors library.
READERS = 4
STAGING_BYTES = 2**23  # For a tensor that is cast or moved on its way.
LENGTH = struct.Struct("<Q")
CHECKPOINT_DTYPES = {  # Part of format 1, which stores any other dtype as bytes.
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
}
DTYPES = CHECKPOINT_DTYPES | {
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F4": torch.float4_e2m1fn_x2,  # A header's shape counts values, and PyTorch's counts pairs of them.
}
NARROW_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}  # PyTorch has no dtype of six bits.
CODES = {dtype: code for code, dtype in DTYPES.items()}


def damaged(path: Path, why: str) -> ValueError:
    return ValueError(f"{path} is damaged: {why}")


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turns any error in taking a file's description apart into one that says that the file is damaged."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        if " is damaged: " in str(error):
            raise
        raise damaged(path, str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}") from None


def size_of(path: Path) -> int:
    if path.is_symlink() and not path.exists():
        raise damaged(path, f"it is a link to {path.readlink()}, which is missing. Copy such a folder with `cp -rL`.")
    if not path.is_file():
        raise damaged(path, "it is missing")
    return path.stat().st_size


def read_json(path: Path) -> dict[str, Any]:
    """An index or a config."""
    with parsing(path):
        if size_of(path) > LARGEST_HEADER:
            raise ValueError("it is far too large")
        contents = parse_json(path.read_bytes())
        if not isinstance(contents, dict):
            raise ValueError("it is not a JSON object")
    return contents


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """A shape that was read from a file, which may hold anything. Raises if it is no shape, or is absurdly large."""
    is_sane = len(shape) <= 64 and all(type(size) is int and size >= 0 for size in shape)
    if not is_sane or math.prod(max(size, 1) for size in shape) >= 2**56:
        raise ValueError(f"it claims the shape {str(shape)[:80]}")
    return tuple(shape)


def inside(folder: Path, name: str) -> Path:
    """The path of a file that an index names, which must be in the folder. It may be a link, as in the hub's cache."""
    if not name or os.path.isabs(name) or ".." in Path(name).parts:
        raise ValueError(f"it points outside its folder, to {name!r}")
    return folder / name


@dataclasses.dataclass(frozen=True)
class Span:
    """One tensor's bytes in a file."""

    path: Path
    name: str
    offset: int
    size: int
    checksums: str | None  # Eight hexadecimal digits for each block.

    def read(self, out: memoryview, start: int) -> None:
        """Fills `out` with the bytes from `start` on, and verifies every block that they touch."""
        stop = start + len(out)
        blocks = range(start // BLOCK, -(-stop // BLOCK))

        def read_blocks(blocks: range) -> None:
            with self.path.open("rb", buffering=0) as file:
                for block in blocks:
                    first = block * BLOCK
                    last = min((block + 1) * BLOCK, self.size)
                    low = max(first, start)
                    high = min(last, stop)
                    part = out[low - start : high - start]
                    if self.checksums is None:
                        self._fill(file, part, low)
                        continue
                    whole = part if (low, high) == (first, last) else memoryview(bytearray(last - first))
                    self._fill(file, whole, first)
                    if f"{zlib.crc32(whole):08x}" != self.checksums[8 * block : 8 * block + 8]:
                        raise damaged(self.path, f"{self.name} does not match its checksum")
                    if whole is not part:
                        part[:] = whole[low - first : high - first]

        if len(blocks) < 2 * READERS:
            return read_blocks(blocks)
        step = -(-len(blocks) // READERS)
        with concurrent.futures.ThreadPoolExecutor(READERS) as pool:
            list(pool.map(read_blocks, (blocks[at : at + step] for at in range(0, len(blocks), step))))

    def verify(self) -> None:
        scratch = memoryview(bytearray(min(self.size, 16 * BLOCK)))
        for start in range(0, self.size, 16 * BLOCK):
            self.read(scratch[: self.size - start], start)

    def _fill(self, file: io.FileIO, out: memoryview, start: int) -> None:
        file.seek(self.offset + start)
        while out:
            if not (count := file.readinto(out)):
                raise damaged(self.path, "it became shorter while it was being read")
            out = out[count:]


class OnDisk(DeferredTensor):
    """A tensor whose bytes are in consecutive spans, all of size `stride` but the last. `span(n)` finds one."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, span: Callable[[int], Span], stride: int) -> None:
        super().__init__(shape, dtype)
        self._span = span
        self._stride = stride

    def read(self, rows: slice | None = None) -> Tensor:
        shape = self.shape if rows is None else (rows.stop - rows.start, *self.shape[1:])
        return self.read_into(torch.empty(shape, dtype=self.dtype, device="cpu"), rows)

    def read_into(self, out: Tensor, rows: slice | None = None) -> Tensor:
        start = rows.start * math.prod(self.shape[1:]) * self.dtype.itemsize if rows else 0
        if out.is_cpu and out.dtype == self.dtype:
            self._read(memory_of(out), start)
            return out
        step = STAGING_BYTES // self.dtype.itemsize
        # Not `torch.empty`: malloc cannot reuse the hole of an aligned block, and one per weight adds up.
        staging = torch.frombuffer(bytearray(min(step, out.numel() + 1) * self.dtype.itemsize), dtype=self.dtype)
        for number, part in enumerate(out.view(-1).split(step)):
            self._read(memory_of(staging[: len(part)]), start + number * STAGING_BYTES)
            part.copy_(staging[: len(part)])
        return out

    def _read(self, out: memoryview, start: int) -> None:
        while out:
            number, offset = divmod(start, self._stride)
            count = min(len(out), self._stride - offset)
            self._span(number).read(out[:count], offset)
            out = out[count:]
            start = start + count


class TensorFile:
    """A safetensors file whose header has been validated. No tensor is read yet.

    With `checksum`, the header must have that one, and holds those of the tensors.
    """

    def __init__(self, path: Path, checksum: str | None = None) -> None:
        size = size_of(path)
        self.path = path
        self.spans: dict[str, Span] = {}
        self.tensors: dict[str, DeferredTensor] = {}
        with path.open("rb") as file, parsing(path):
            prefix = file.read(LENGTH.size).ljust(LENGTH.size, b"\xff")
            (length,) = LENGTH.unpack(prefix)
            if LARGEST_HEADER < length <= size - LENGTH.size:
                raise ValueError(f"its header has {length:,} bytes, which is far too large")
            if length > size - LENGTH.size:
                raise ValueError(f"it is cut short or is not safetensors, as its {size} bytes cannot hold its header")
            text = file.read(length)
            if checksum is not None and f"{zlib.crc32(prefix + text):08x}" != checksum:
                raise ValueError("its header does not match its checksum")
            header = parse_json(text)
            self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
            checksums = json.loads(self.metadata["crc32"]) if checksum else {}
            start = LENGTH.size + length
            end = start
            for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                code = entry["dtype"]
                if code not in DTYPES and code not in NARROW_BITS:
                    raise ValueError(f"{name} has the unknown dtype {code}")
                shape = checked_shape(entry["shape"])
                count, odd_bits = divmod(math.prod(shape) * (NARROW_BITS.get(code) or 8 * DTYPES[code].itemsize), 8)
                if odd_bits or entry["data_offsets"] != [end - start, end - start + count]:
                    raise ValueError(f"{name} claims the shape {shape} and the bytes {entry['data_offsets']}")
                span = Span(path, name, end, count, str(checksums[name]) if checksum else None)
                self.spans[name] = span
                self.tensors[name] = _tensor_in(span, code, shape)
                end += count
            if end > size:
                raise ValueError(f"it is cut short: it has {size:,} bytes, and its header claims {end:,}")
            if end < size:
                raise ValueError(f"it has {size:,} bytes, and its header claims {end:,}")


def _tensor_in(span: Span, code: str, shape: tuple[int, ...]) -> DeferredTensor:
    if code not in DTYPES or (code == "F4" and shape[-1] % 2):
        return Refused(f"{span.name} in {span.path} is {code} of the shape {shape}, which PyTorch cannot hold")
    shape = (*shape[:-1], shape[-1] // 2) if code == "F4" else shape
    return OnDisk(shape, DTYPES[code], [span].__getitem__, span.size)


def write(
    path: Path,
    likes: Mapping[str, Tensor],
    values: Callable[[str], Tensor],
    metadata: Mapping[str, str],
    checksummed: bool = False,
) -> str:
    """Asks for each value in turn and writes it, in the dtype of its entry in `likes`.

    Returns the header's checksum.
    """
    entries = {}
    offsets = {}
    end = 0
    for name in sorted(likes, key=lambda name: -likes[name].element_size()):  # Keeps every tensor aligned.
        like = likes[name]
        is_known = CODES.get(like.dtype) in (CHECKPOINT_DTYPES if checksummed else DTYPES)
        code, shape = (CODES[like.dtype], list(like.shape)) if is_known else ("U8", [like.nbytes])
        if code == "F4":
            shape = [*shape[:-1], 2 * math.prod(shape[-1:])]
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end + like.nbytes]}
        offsets[name] = end
        end += like.nbytes
    # The header is written last. Placeholders give it its final length now.
    checksums = {name: "0" * 8 * -(-like.nbytes // BLOCK) for name, like in likes.items()}

    def header() -> bytes:
        notes = {**metadata, "crc32": json.dumps(checksums)} if checksummed else dict(metadata)
        text = json.dumps({"__metadata__": notes, **entries}, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return LENGTH.pack(len(text)) + text

    start = len(header())
    if start > LARGEST_HEADER:
        raise ValueError(f"the Python values for {path} take {start:,} bytes. Put large ones in tensors.")
    try:
        with path.open("wb") as file:
            for name, like in likes.items():
                file.seek(start + offsets[name])
                checksums[name] = _write_tensor(file, values(name), like.dtype, checksummed)
            file.seek(0)
            text = header()
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = error.filename or str(path)  # A full disk's error names no file.
        raise
    return f"{zlib.crc32(text):08x}"


def _write_tensor(file: BinaryIO, tensor: Tensor, dtype: torch.dtype, checksummed: bool) -> str:
    checksums = []
    for block in host_blocks(tensor, dtype):
        if checksummed:
            checksums.append(f"{zlib.crc32(block):08x}")
        file.write(block)
    return "".join(checksums)


def host_blocks(tensor: Tensor, dtype: torch.dtype) -> Iterator[memoryview]:
    """A tensor's bytes in this dtype, block by block, with little of it copied to the host at a time."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    for part in flat.split(STAGING_BYTES // dtype.itemsize):
        memory = memory_of(part.to("cpu", dtype))
        yield from (memory[at : at + BLOCK] for at in range(0, len(memory), BLOCK))


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU, without a copy."""
    if not tensor.numel():
        return memoryview(bytearray())
    # Unlike `numpy()`, this leaves the storage resizable.
    flat = torch.from_dlpack(tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8))  # type: ignore[attr-defined]
    return flat.numpy().data
