"""Captures a step, and works out where each of its results lives.

An argument is either aliased, so that the graph uses the caller's memory and fits only while the caller passes that
same memory, or copied into a buffer of the graph's own. The graph writes to aliased memory only if it is donated.
"""

import collections
import gc
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

from functional_fsdp import _torch
from functional_fsdp._comm.world import World
from functional_fsdp._sharded import generation_of
from functional_fsdp._torch.pytree import PyTree
from functional_fsdp._tracing import jit_trace
from functional_fsdp._tracing.jit_trace import Clock, ReplayPrologue, Trace

from .cuda import Graphs
from .flat import Flat, Name, unflatten
from .graph import Copies, Graph, Result, ResultSource
from .guard import Constants, Guard
from .signature import is_constant

RunStep = Callable[[list[PyTree]], PyTree]  # Of the trees that a `Flat` was made from.
# In a capture, a `LocalShard`'s revision is its number times this, so a result's revision shows which one it came from.
STAMP_STRIDE = 2**40


class Capture:
    """One attempt to capture a step: call `run`, and then `graph`. Neither changes an argument, or takes a step."""

    def __init__(self, arguments: Flat, aliased: set[int], device: torch.device) -> None:
        self._arguments = arguments
        self._device = device
        self._aliased = {index: arguments.tensors[index].data_ptr() for index in aliased}
        self._constants = Constants(device)
        self._prologue = ReplayPrologue(
            [int(arguments.tensors[index]) for index in arguments.steps], self._constants.reserve
        )
        self._storage_aliases: dict[UntypedStorage, UntypedStorage] = {}
        self._inputs = [self._input(index, tensor.detach()) for index, tensor in enumerate(arguments.tensors)]
        self._shard_indices = [index for index, wrapper in enumerate(arguments.wrappers) if wrapper.is_local_shard]
        revisions = {index: (number + 1) * STAMP_STRIDE for number, index in enumerate(self._shard_indices)}
        # The step gets tensors of its own on this memory, since it may reshape them in place.
        given = [tensor if index in arguments.steps else tensor.detach() for index, tensor in enumerate(self._inputs)]
        self._leaves = [
            arguments.wrappers[index].wrap(tensor, revisions.get(index, 0)) for index, tensor in enumerate(given)
        ]
        self._versions = list(map(_torch.version, self._inputs))
        self._outputs: list[Tensor] = []  # In the graph's memory, and so copied for the caller.

    def run(self, step: RunStep, world: World, graphs: Graphs) -> None:
        trace = Trace(is_graphed=True, prologue=self._prologue)
        # The graph must hold its own gathers and casts, and those have no values yet for later calls.
        _clear_caches(world)
        try:
            with graphs.capturing() as self._recording:
                self._guard = Guard(self._device, self._constants, self._recording.is_older)
                # A rank that fails serves the others' collectives until they know, and must be capturing for that.
                with world.coordinator.together(), jit_trace.tracing(trace), self._guard.watching():
                    results = Flat([step(unflatten(self._arguments.forms, self._leaves))])
                    _check_results(results, trace, world)
                    with torch.no_grad():
                        self._locate_results(results)
                world.coordinator.meet("the end of a capture")
        finally:
            _clear_caches(world)
        self._constants.fill()

    def wrongly_aliased(self) -> list[int]:
        """The arguments that should have been copied, since they are not donated and the step writes to them."""
        return [index for index in self._aliased if self._written[index] and not self._arguments.donated[index]]

    def graph(self) -> Graph:
        arguments = self._arguments
        inputs = self._inputs
        guard = self._guard
        fed = {*self._aliased, *arguments.steps}
        copied = [index for index, tensor in enumerate(inputs) if index not in fed and tensor.device == self._device]
        own = {tensor.untyped_storage() for tensor in inputs}
        gc.collect()  # What is left of the host's tensors then is not the step's own.
        on_host = []
        for reference, version in guard.on_host:
            tensor = reference()
            if tensor is not None and tensor.untyped_storage() not in own:
                on_host.append((reference, version))
        closed_over = [
            (weakref.ref(storage), storage.data_ptr(), generation)
            for storage, generation in guard.older.items()
            if storage not in own
        ]
        return Graph(
            recording=self._recording,
            prologue=self._prologue.finished(),
            aliased=self._aliased,
            copied=copied,
            inputs=Copies([inputs[index] for index in copied]),
            outputs=Copies(self._outputs),
            forms=self._forms,
            results=self._results,
            retired=self._retired,
            edited=[index for index in self._aliased.keys() - self._retired if self._written[index]],
            closed_over=closed_over,
            on_host=on_host,
            constants=self._constants,
        )

    def _input(self, index: int, tensor: Tensor) -> Tensor:
        """The tensor that the graph reads for one argument."""
        if index in self._arguments.steps:  # On the device, the step can compute with the count but cannot read it.
            clock = Clock(self._arguments.steps.index(index))
            count = tensor.to(self._device, copy=True)
            self._prologue.set_clock(count, clock)
            self._prologue.scalars[clock] = count, clock.read
            return count
        if index not in self._aliased:
            return tensor.clone()
        # A storage object of its own, on the same memory, takes the marks of donation in the caller's place.
        storage = tensor.untyped_storage()
        alias = self._storage_aliases.setdefault(storage, storage[0 : storage.nbytes()])
        return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _locate_results(self, results: Flat) -> None:
        """Works out where a replay finds each result.

        It runs inside the capture, since a result may have to be copied over a donated argument.
        """
        inputs = self._inputs
        storages = [tensor.untyped_storage() for tensor in inputs]
        self._written = [
            storage in self._guard.written or _torch.version(tensor) != version or generation_of(tensor) > 0
            for tensor, storage, version in zip(inputs, storages, self._versions, strict=True)
        ]
        # For each result, the argument that it is, if the caller's memory has its value.
        usable = [index for index in range(len(inputs)) if index in self._aliased or not self._written[index]]
        by_memory = {(storages[index], _geometry(inputs[index])): index for index in usable}
        matches = [by_memory.get((tensor.untyped_storage(), _geometry(tensor))) for tensor in results.tensors]
        occupied = {storages[index] for index in matches if index is not None}
        gone = [
            index for index, tensor in enumerate(inputs) if storages[index] not in occupied or generation_of(tensor)
        ]
        self._retired = [index for index in gone if self._arguments.donated[index]]
        # Any other result on an argument's memory is set aside before that memory is overwritten.
        older = set(storages) | self._guard.older.keys()
        tensors = [
            tensor.clone() if match is None and tensor.untyped_storage() in older else tensor
            for tensor, match in zip(results.tensors, matches, strict=True)
        ]
        # A result moves into the donated argument that it will replace, so that the next call has it at that address.
        free = {index for index in self._retired if index in self._aliased and storages[index] not in occupied}
        argument_keys = _reuse_keys(self._arguments.names, inputs)
        reusable = {key: index for index, key in enumerate(argument_keys) if index in free and key[0]}
        moves = {
            number: reusable[key]
            for number, key in enumerate(_reuse_keys(results.names, tensors))
            if key in reusable and matches[number] is None
        }
        Copies([inputs[index] for index in moves.values()]).fill([tensors[number] for number in moves])
        self._describe_results(results, tensors, [moves.get(number, match) for number, match in enumerate(matches)])

    def _describe_results(self, results: Flat, tensors: list[Tensor], arguments: list[int | None]) -> None:
        """Makes a `Result` for each of `tensors`. `arguments` has the argument whose memory each is in, if any."""
        self._forms = results.forms
        self._results = []
        retired = set(self._retired)
        for number, (tensor, argument, revision) in enumerate(
            zip(tensors, arguments, results.revisions(), strict=True)
        ):
            value: object = argument
            if clock := self._prologue.clock_of(results.tensors[number]):
                source = ResultSource.STEP_COUNT
                value = clock
            elif tensor.device != self._device:
                source = ResultSource.CONSTANT
                value = tensor.clone()
            elif argument is None:
                source = ResultSource.OUTPUT
                value = len(self._outputs)
                self._outputs.append(tensor.detach())
            elif results.leaves[number] is self._leaves[argument] and argument not in retired:
                source = ResultSource.SAME
            else:
                source = ResultSource.ARGUMENT
            stamp_from = self._shard_indices[revision // STAMP_STRIDE - 1] if revision >= STAMP_STRIDE else None
            self._results.append(Result(source, value, results.wrappers[number], stamp_from, revision % STAMP_STRIDE))


def _check_results(results: Flat, trace: Trace, world: World) -> None:
    """Refuses a step whose results or models a replay could not reproduce."""
    if wrong := [value for value in results.values if not is_constant(value)]:
        raise TypeError(
            f"jit cannot see inside a result of type {type(wrong[0]).__name__}, which the next replay could overwrite. "
            "Return tensors and Python scalars, in tuples, lists, dicts or registered pytrees."
        )
    if results.requires_grad:
        raise NotImplementedError("a result of jit requires a gradient, which a replay cannot give. Detach it.")
    if any(shard_fn._world is not world for shard_fn in trace.models):
        raise NotImplementedError("jit cannot capture a step whose models are sharded over different ranks or devices")


def _clear_caches(world: World) -> None:
    """Drops the gathered units, and autocast's casts of weights."""
    world.coordinator.cache.clear()
    torch.clear_autocast_cache()


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _reuse_keys(names: list[Name], tensors: list[Tensor]) -> list[tuple[object, ...]]:
    """A key for each tensor, equal for an argument and for the result that will most likely be passed in its place."""
    keys: list[tuple[object, ...]] = []
    counts = collections.Counter[object]()
    for name, tensor in zip(names, tensors, strict=True):
        kind = name, tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        counts[kind] += 1
        keys.append((*kind, counts[kind]))
    return keys
