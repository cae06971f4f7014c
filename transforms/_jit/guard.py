"""Watches the operations of a capture. It refuses what a replay would get wrong, and notes what a replay touches."""

import contextlib
import math
import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import numpy
import torch
from torch import Tensor, UntypedStorage

from functional_fsdp import _errors, _torch
from functional_fsdp._sharded import generation_of
from functional_fsdp._torch import TorchDispatchMode
from functional_fsdp._torch.arguments import among, swapped
from functional_fsdp._torch.graph_capture import composite_kernel, has_memory, visible_uploads
from functional_fsdp._torch.running_statistics import BATCH_NORM_KERNELS, STATISTICS_ARGUMENTS, TRAINING_ARGUMENT
from functional_fsdp._torch.typedefs import Args, Kwargs, OpOverload
from functional_fsdp._tracing import jit_trace

aten = torch.ops.aten
CONSTANT_BYTES = 2**20
ALIGNMENT = 256
INDEXING = frozenset("index index_put index_put_ _index_put_impl_ _unsafe_index _unsafe_index_put".split())
ON_DEVICE = "Keep the value on the device, as with torch.where, or return it from the step and read it there."


class Constants:
    """Device memory for what a step copies from the host, since a graph cannot read pageable memory.

    It is allocated before the capture. Memory from the graph's own pool would be overwritten by the graph.
    """

    def __init__(self, device: torch.device) -> None:
        self._memory = torch.empty(CONSTANT_BYTES, dtype=torch.uint8, device=device)
        self._used = 0
        self._pending: list[tuple[Tensor, Tensor]] = []

    def reserve(self, value: Tensor) -> Tensor:
        """A tensor on the device that will have this value after `fill`. Raises `MemoryError` if there is no room."""
        start = self._used
        self._used += math.ceil(value.nbytes / ALIGNMENT) * ALIGNMENT
        if self._used > CONSTANT_BYTES:
            raise MemoryError
        reserved = self._memory[start : start + value.nbytes].view(value.dtype).view(value.shape)
        self._pending.append((reserved, value.clone()))
        return reserved

    def fill(self) -> None:
        """Copies the values to the device. Call it after the capture."""
        for reserved, value in self._pending:
            reserved.copy_(value)
        self._pending = []


class Guard(TorchDispatchMode):
    """The dispatch mode of a capture. No other kind of mode sees the operations of a backward pass."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, constants: Constants, is_older: Callable[[UntypedStorage], bool]) -> None:
        super().__init__()
        self._device = device
        self._constants = constants
        self._is_older = is_older
        self._refusal: RuntimeError | None = None
        self.older: dict[UntypedStorage, int] = {}  # What the graph uses and does not own, with its generation.
        self.written: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self.on_host: list[tuple[weakref.ref[Tensor], int]] = []  # Whose values it has built in, with their versions.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Tells the compiler to run under this mode. Else compiled blocks would be captured uncompiled."""
        return True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Turns the mode on for a block, and refuses a block that draws from the host's random generators."""
        before = _host_generators()
        with self, visible_uploads():
            yield
        if self._refusal:  # The step caught it, and went on by another path than it would have.
            raise self._refusal
        if before != _host_generators():
            raise RuntimeError(
                "jit cannot capture this step: it draws from Python's or NumPy's random numbers, and every replay "
                "would use the same ones. Draw them with torch on the device, or pass them in as tensors."
            )

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type[Tensor]], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented  # A handle or a `DTensor` comes back here with plain tensors.
        if not hasattr(op, "overloadpacket"):
            return op(*args, **kwargs)
        if composite := composite_kernel(op):  # Inference mode skips autograd, which is where these are taken apart.
            with self:
                return composite(*args, **kwargs)
        name = op.overloadpacket.__name__
        tensors = among(Tensor, args, kwargs)
        on_device = [tensor for tensor in tensors if tensor.device == self._device]
        on_host = [tensor for tensor in tensors if tensor.is_cpu and tensor.device != self._device]
        self.on_host += [(weakref.ref(tensor), _torch.version(tensor)) for tensor in on_host]
        target = args[0].device if op is aten.copy_.default else kwargs.get("device")
        if on_device:
            self._note(on_device, written_by(op, name, args, kwargs))
            self._check(op, name, args, kwargs, target)
        elif torch.Tag.nondeterministic_seeded in op.tags and getattr(target, "type", "cpu") != self._device.type:
            self._refuse(
                "it draws random numbers on the CPU", f"Draw them on {self._device}, and do not branch on them."
            )
        if op is aten._lazy_clone.default:  # Its copy would be made by the host, outside the graph.
            return args[0].clone()
        is_upload = name in ("_to_copy", "copy_") and getattr(target, "type", None) == self._device.type
        if on_host and (is_upload or (on_device and name in INDEXING and not _is_masked_fill(name, args))):
            args, kwargs = swapped(self._uploaded, args, kwargs)
        return op(*args, **kwargs)

    def _note(self, used: list[Tensor], written: list[Tensor]) -> None:
        """Records the older memory that an operation uses, and all memory that it writes."""
        for tensor in used:
            if has_memory(tensor) and self._is_older(tensor.untyped_storage()):
                self.older.setdefault(tensor.untyped_storage(), generation_of(tensor))
        for storage in (tensor.untyped_storage() for tensor in written if has_memory(tensor)):
            self.written.add(storage)
            if prologue := jit_trace.prologue():
                prologue.contents_tokens.pop(storage, None)

    def _check(self, op: OpOverload, name: str, args: Args, kwargs: Kwargs, target: torch.device | None) -> None:
        """Refuses an operation that makes the host wait for a value on the device."""
        if torch.Tag.data_dependent_output in op.tags:
            self._refuse("it reads a tensor's value on the host, as item(), bool() or `if` do", ON_DEVICE)
        is_to_host = target is not None and target.type == "cpu" and self._device.type != "cpu"
        if is_to_host and name in ("_to_copy", "copy_"):
            self._refuse("it copies a tensor to the host, as cpu() or tolist() do", ON_DEVICE)
        if name in INDEXING:
            is_dynamic = any(map(_is_mask, args[1])) and not _is_masked_fill(name, args)
        else:
            is_dynamic = torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
        if is_dynamic:
            self._refuse(f"a shape in {op} depends on a tensor's values", "Multiply by a mask, or use torch.where.")

    def _uploaded(self, tensor: Tensor) -> Tensor:
        try:
            return self._constants.reserve(tensor) if tensor.is_cpu else tensor
        except MemoryError:
            self._refuse("it copies more than 1 MiB from the host", f"Move that to {self._device} outside the step.")

    def _refuse(self, why: str, advice: str) -> NoReturn:
        line = _errors.user_line(next(_torch.callers()))
        self._refusal = RuntimeError(f"jit cannot capture this step: at {line}, {why}. {advice}")
        raise self._refusal


def written_by(op: OpOverload, name: str, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors that an operator writes to, including those that its schema leaves out."""
    if name in BATCH_NORM_KERNELS:  # Their schemas hide a write.
        statistics = [args[position] for position, _ in STATISTICS_ARGUMENTS]
        return among(Tensor, statistics, None) if args[TRAINING_ARGUMENT] else []
    if op.namespace == "c10d":  # Nor do these say what they write.
        return among(Tensor, args, kwargs)
    return _torch.written_by_schema(op, args, kwargs)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _is_masked_fill(name: str, args: Args) -> bool:
    """Whether an indexing operator is `x[mask] = number`, which PyTorch runs without counting the mask."""
    indices = [index for index in args[1] if index is not None]
    if "put" not in name or len(indices) != 1 or not _is_mask(indices[0]) or indices[0].device != args[0].device:
        return False
    return bool(args[2].is_cpu and args[2].numel() == 1 and not (len(args) > 3 and args[3]))


def _host_generators() -> object:
    """The state of Python's and NumPy's global random generators."""
    _, words, *rest = numpy.random.get_state()
    return random.getstate(), bytes(words), rest  # type: ignore[arg-type]
