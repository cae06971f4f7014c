"""A captured step: whether it fits a call, and its replay."""

import dataclasses
import enum
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from functional_fsdp import _torch
from functional_fsdp._comm.watchdog import Watchdog
from functional_fsdp._sharded import retire
from functional_fsdp._tracing.jit_trace import Script

from .cuda import Recording
from .flat import Flat, Form, Leaf, Wrapper, built


class Source(enum.Enum):
    SAME = enum.auto()  # An argument's own leaf.
    ARGUMENT = enum.auto()  # An argument's memory, as a new value.
    OUTPUT = enum.auto()  # A copy of the graph's memory.
    CLOCK = enum.auto()
    CONSTANT = enum.auto()  # On the host.


class Result(NamedTuple):
    source: Source
    what: Any
    wrapper: Wrapper
    origin: int | None  # The argument whose stamp it adds to.
    stamp: int


class Copies:
    """Copies into or out of fixed tensors, with one launch for each dtype."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        dtypes = dict.fromkeys(tensor.dtype for tensor in tensors)
        self._groups = [[at for at, tensor in enumerate(tensors) if tensor.dtype == dtype] for dtype in dtypes]

    def fill(self, values: Sequence[Tensor]) -> None:
        self._copy(self._tensors, values)

    def clones(self) -> list[Tensor]:
        clones = list(map(torch.empty_like, self._tensors))
        self._copy(clones, self._tensors)
        return clones

    def _copy(self, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        for group in self._groups:
            _torch.foreach_copy([targets[at] for at in group], [values[at] for at in group])


@dataclasses.dataclass(eq=False)
class Graph:
    """Its numbers are places among the arguments' tensors. It keeps none of the caller's memory alive."""

    recording: Recording
    script: Script
    adopted: dict[int, int]  # With the address that each must have.
    copied: list[int]
    inputs: Copies
    outputs: Copies
    forms: list[Form]
    results: list[Result]
    retired: list[int]
    edited: list[int]  # Written in place, and still valid.
    borrowed: list[tuple[weakref.ref[UntypedStorage], int, int]]  # What the step closes over: address and generation.
    on_host: list[tuple[weakref.ref[Tensor], int]]
    kept: object
    replays: int = 0

    def moved(self, arguments: Flat) -> list[int]:
        tensors = arguments.tensors
        return [at for at, address in self.adopted.items() if tensors[at].data_ptr() != address]

    def misfit(self, arguments: Flat) -> str | None:
        """Why a call with the right signature cannot replay this graph, if it cannot."""
        if self.recording.is_reset():
            return "the process groups"
        if self.moved(arguments):
            return "the memory of an argument"
        for reference, address, generation in self.borrowed:
            storage = reference()
            if storage is None or storage.data_ptr() != address or _donations(storage) != generation:
                return "a tensor that it closes over"
        for held, version in self.on_host:
            if (tensor := held()) is None or _torch.version(tensor) != version:
                return "a tensor on the CPU that it closes over"
        counts = _counts(arguments)
        return next((name for name, holds in self.script.conditions.values() if not holds(counts)), None)

    def feed(self, arguments: Flat) -> list[float]:
        """Calls the user's schedules, which may raise, and so comes before the ranks agree to replay."""
        counts = _counts(arguments)
        return [value(counts) for _, value in self.script.feeds.values()]

    def replay(self, arguments: Flat, feed: list[float], watchdog: Watchdog) -> Any:
        tensors = arguments.tensors
        counts = _counts(arguments)
        stamps = arguments.stamps()
        with torch.no_grad():
            self.inputs.fill([tensors[at] for at in self.copied])
            for (scalar, _), value in zip(self.script.feeds.values(), feed, strict=True):
                scalar.fill_(value)
            with watchdog:  # Its collectives are launched and waited for in here.
                self.recording.replay()
            watchdog.stalls.mark()
            self.replays += 1
            for at in self.retired:
                retire(tensors[at])
            torch.autograd.graph.increment_version([tensors[at] for at in self.edited])
            outputs = self.outputs.clones()
        leaves: list[Leaf] = []
        for source, what, wrapper, origin, stamp in self.results:
            if source is Source.SAME:
                leaves.append(arguments.leaves[what])
                continue
            if source is Source.CLOCK:
                local = torch.full((), what.read(counts), dtype=torch.int64, device="cpu")
            elif source is Source.CONSTANT:
                local = what.clone()
            else:
                local = (outputs if source is Source.OUTPUT else tensors)[what]
            leaves.append(wrapper.around(local, stamp if origin is None else stamp + stamps[origin]))
        return built(self.forms, leaves, arguments.states)[0]


def _donations(storage: UntypedStorage) -> int:
    """`generation_of`, where there is no tensor."""
    return getattr(storage, "_donations", 0)


def _counts(arguments: Flat) -> list[int]:
    return [int(arguments.tensors[at]) for at in arguments.steps]
