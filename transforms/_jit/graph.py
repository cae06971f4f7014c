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
from functional_fsdp._sharded import mark_donated
from functional_fsdp._torch.pytree import PyTree
from functional_fsdp._tracing.jit_trace import ReplayPrologue

from .cuda import Recording
from .flat import Flat, FlatLeaf, Form, LeafWrapper, unflatten


class ResultSource(enum.Enum):
    """Where a replay finds one tensor of the step's result."""

    SAME = enum.auto()  # An argument's own leaf.
    ARGUMENT = enum.auto()  # An argument's memory, as a new value.
    OUTPUT = enum.auto()  # A copy of the graph's memory.
    STEP_COUNT = enum.auto()  # An optimizer's, which the host works out.
    CONSTANT = enum.auto()  # A tensor on the host, the same at each replay.


class Result(NamedTuple):
    """How a replay makes one leaf of the step's result."""

    source: ResultSource
    value: Any  # By source: an index among the arguments or the outputs, a `Clock`, or the constant.
    wrapper: LeafWrapper
    stamp_from: int | None  # The argument whose revision `revision` is added to.
    revision: int


class Copies:
    """Copies into or out of fixed tensors, with one launch for each dtype."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        dtypes = dict.fromkeys(tensor.dtype for tensor in tensors)
        self._groups = [[index for index, tensor in enumerate(tensors) if tensor.dtype == dtype] for dtype in dtypes]

    def fill(self, values: Sequence[Tensor]) -> None:
        self._copy(self._tensors, values)

    def clones(self) -> list[Tensor]:
        clones = list(map(torch.empty_like, self._tensors))
        self._copy(clones, self._tensors)
        return clones

    def _copy(self, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        for group in self._groups:
            _torch.foreach_copy([targets[index] for index in group], [values[index] for index in group])


@dataclasses.dataclass(eq=False)
class Graph:
    """A CUDA graph, and how to feed it and read its results.

    Arguments are named by their index among the flattened tensors. It keeps none of the caller's memory alive.
    """

    recording: Recording
    prologue: ReplayPrologue
    aliased: dict[int, int]  # The arguments that it uses in place, with the address that each must have.
    copied: list[int]  # The arguments that are copied into `inputs` before a replay.
    inputs: Copies
    outputs: Copies
    forms: list[Form]  # Of the step's result.
    results: list[Result]
    retired: list[int]  # Donated, and no longer valid after a replay.
    edited: list[int]  # Written in place, and still valid.
    closed_over: list[tuple[weakref.ref[UntypedStorage], int, int]]  # With the address and the generation.
    on_host: list[tuple[weakref.ref[Tensor], int]]  # CPU tensors whose values are built in, with their versions.
    constants: object  # Memory that the graph reads, and so keeps alive.
    replays: int = 0

    def moved(self, arguments: Flat) -> list[int]:
        """The aliased arguments that are not at the address that they were captured at."""
        tensors = arguments.tensors
        return [index for index, address in self.aliased.items() if tensors[index].data_ptr() != address]

    def misfit(self, arguments: Flat) -> str | None:
        """Why a call with the right signature cannot replay this graph, if it cannot."""
        if self.recording.is_reset():
            return "the process groups"
        if self.moved(arguments):
            return "the memory of an argument"
        for reference, address, generation in self.closed_over:
            storage = reference()
            if storage is None or storage.data_ptr() != address or _donations(storage) != generation:
                return "a tensor that it closes over"
        for held, version in self.on_host:
            tensor = held()
            if tensor is None or _torch.version(tensor) != version:
                return "a tensor on the CPU that it closes over"
        counts = _step_counts(arguments)
        return next((name for name, holds in self.prologue.conditions.values() if not holds(counts)), None)

    def feed(self, arguments: Flat) -> list[float]:
        """The values of the graph's scalars for this call, such as learning rates.

        It calls the user's schedules, which may raise, and so comes before the ranks agree to replay.
        """
        counts = _step_counts(arguments)
        return [value(counts) for _, value in self.prologue.scalars.values()]

    def replay(self, arguments: Flat, feed: list[float], watchdog: Watchdog) -> PyTree:
        tensors = arguments.tensors
        counts = _step_counts(arguments)
        revisions = arguments.revisions()
        with torch.no_grad():
            self.inputs.fill([tensors[index] for index in self.copied])
            for (scalar, _), number in zip(self.prologue.scalars.values(), feed, strict=True):
                scalar.fill_(number)
            with watchdog:  # Its collectives are launched and waited for in here.
                self.recording.replay()
            watchdog.stalls.mark()
            self.replays += 1
            for index in self.retired:
                mark_donated(tensors[index])
            torch.autograd.graph.increment_version([tensors[index] for index in self.edited])
            outputs = self.outputs.clones()
        leaves: list[FlatLeaf] = []
        for source, value, wrapper, stamp_from, revision in self.results:
            if source is ResultSource.SAME:
                leaves.append(arguments.leaves[value])
                continue
            if source is ResultSource.STEP_COUNT:
                local = torch.full((), value.read(counts), dtype=torch.int64, device="cpu")
            elif source is ResultSource.CONSTANT:
                local = value.clone()
            else:
                local = (outputs if source is ResultSource.OUTPUT else tensors)[value]
            leaves.append(wrapper.wrap(local, revision if stamp_from is None else revision + revisions[stamp_from]))
        return unflatten(self.forms, leaves, arguments.states)[0]


def _donations(storage: UntypedStorage) -> int:
    """`generation_of`, for a storage: how often it has been donated."""
    return getattr(storage, "_donations", 0)


def _step_counts(arguments: Flat) -> list[int]:
    return [int(arguments.tensors[index]) for index in arguments.steps]
