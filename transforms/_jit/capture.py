"""Captures a step, and works out where each of its results lives.

An argument is either *adopted*, so that the graph uses the caller's memory and fits only while the caller passes that
same memory, or copied into a buffer of the graph's own. The graph writes to adopted memory only if it is donated.
"""

import collections
import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from functional_fsdp import _torch
from functional_fsdp._comm.world import World
from functional_fsdp._sharded import generation_of
from functional_fsdp._tracing import jit_trace
from functional_fsdp._tracing.jit_trace import Clock, Script, Trace

from .cuda import Graphs
from .flat import Flat, built
from .graph import Copies, Graph, Result, Source
from .guard import Constants, Guard
from .signature import is_constant

Step = Callable[[list[Any]], Any]  # Of the trees that a `Flat` was made from.
ORIGIN = 2**40  # In a capture, a piece's stamp is its number times this, so a result's stamp shows where it came from.


class Capture:
    """Neither making one nor `run` changes an argument, or takes a step."""

    def __init__(self, arguments: Flat, adopted: set[int], device: torch.device) -> None:
        self._arguments = arguments
        self._device = device
        self._adopted = {at: arguments.tensors[at].data_ptr() for at in adopted}
        self._constants = Constants(device)
        self._script = Script([int(arguments.tensors[at]) for at in arguments.steps], self._constants.reserve)
        self._aliases: dict[UntypedStorage, UntypedStorage] = {}
        self._inputs = [self._input(at, tensor.detach()) for at, tensor in enumerate(arguments.tensors)]
        self._local_shards = [at for at, wrapper in enumerate(arguments.wrappers) if wrapper.is_piece]
        stamps = {at: (number + 1) * ORIGIN for number, at in enumerate(self._local_shards)}
        given = [
            t if at in arguments.steps else t.detach() for at, t in enumerate(self._inputs)
        ]  # It may reshape them.
        self._leaves = [arguments.wrappers[at].around(tensor, stamps.get(at, 0)) for at, tensor in enumerate(given)]
        self._versions = list(map(_torch.version, self._inputs))
        self._outputs: list[Tensor] = []  # In the graph's memory, and so copied for the caller.

    def run(self, step: Step, world: World, graphs: Graphs) -> None:
        trace = Trace(is_graphed=True, script=self._script)
        _forget(world)  # The graph must hold its own gathers and casts, and those have no values yet for later calls.
        try:
            with graphs.capturing() as self._recording:
                self._guard = Guard(self._device, self._constants, self._recording.is_older)
                # A rank that fails serves the others' collectives until they know, and must be capturing for that.
                with world.coordinator.together(), jit_trace.tracing(trace), self._guard.watching():
                    results = Flat([step(built(self._arguments.forms, self._leaves))])
                    _check(results, trace, world)
                    with torch.no_grad():
                        self._place(results)
                world.coordinator.meet("the end of a capture")
        finally:
            _forget(world)
        self._constants.fill()

    def spoilt(self) -> list[int]:
        """The arguments that should not have been adopted, since they are not donated and the step writes to them."""
        return [at for at in self._adopted if self._written[at] and not self._arguments.donated[at]]

    def graph(self) -> Graph:
        arguments = self._arguments
        inputs = self._inputs
        guard = self._guard
        fed = {*self._adopted, *arguments.steps}
        copied = [at for at, tensor in enumerate(inputs) if at not in fed and tensor.device == self._device]
        own = {tensor.untyped_storage() for tensor in inputs}
        gc.collect()  # What is left of the host's tensors then is not the step's own.
        on_host = [
            (held, version)
            for held, version in guard.on_host
            if (t := held()) is not None and t.untyped_storage() not in own
        ]
        return Graph(
            recording=self._recording,
            script=self._script.finished(),
            adopted=self._adopted,
            copied=copied,
            inputs=Copies([inputs[at] for at in copied]),
            outputs=Copies(self._outputs),
            forms=self._forms,
            results=self._results,
            retired=self._retired,
            edited=[at for at in self._adopted.keys() - self._retired if self._written[at]],
            borrowed=[(weakref.ref(s), s.data_ptr(), count) for s, count in guard.older.items() if s not in own],
            on_host=on_host,
            kept=self._constants,
        )

    def _input(self, at: int, tensor: Tensor) -> Tensor:
        if at in self._arguments.steps:  # On the device, the step can compute with the count but cannot read it.
            clock = Clock(self._arguments.steps.index(at))
            count = tensor.to(self._device, copy=True)
            self._script.set_clock(count, clock)
            self._script.feeds[clock] = count, clock.read
            return count
        if at not in self._adopted:
            return tensor.clone()
        # A storage object of its own, on the same memory, takes the marks of donation in the caller's place.
        storage = tensor.untyped_storage()
        alias = self._aliases.setdefault(storage, storage[0 : storage.nbytes()])
        return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _place(self, results: Flat) -> None:
        """Runs inside the capture, since a result may have to be copied over a donated argument."""
        inputs = self._inputs
        donated = self._arguments.donated
        storages = [tensor.untyped_storage() for tensor in inputs]
        self._written = written = [
            storage in self._guard.written or _torch.version(tensor) != version or generation_of(tensor) > 0
            for tensor, storage, version in zip(inputs, storages, self._versions, strict=True)
        ]
        usable = [at for at in range(len(inputs)) if at in self._adopted or not written[at]]
        places = {(storages[at], _geometry(inputs[at])): at for at in usable}
        homes = [places.get((tensor.untyped_storage(), _geometry(tensor))) for tensor in results.tensors]
        occupied = {storages[at] for at in homes if at is not None}
        gone = [at for at, tensor in enumerate(inputs) if storages[at] not in occupied or generation_of(tensor)]
        self._retired = [at for at in gone if donated[at]]
        # Any other result on an argument's memory is set aside before that memory is overwritten.
        older = set(storages) | self._guard.older.keys()
        tensors = [
            tensor.clone() if stream is None and tensor.untyped_storage() in older else tensor
            for tensor, stream in zip(results.tensors, homes, strict=True)
        ]
        free = {at for at in self._retired if at in self._adopted and storages[at] not in occupied}
        heirs = {key: at for at, key in enumerate(_keys(self._arguments.names, inputs)) if at in free and key[0]}
        moves = {n: heirs[key] for n, key in enumerate(_keys(results.names, tensors)) if key in heirs}
        moves = {number: at for number, at in moves.items() if homes[number] is None}
        Copies([inputs[at] for at in moves.values()]).fill([tensors[number] for number in moves])
        self._forms = results.forms
        self._results = []
        retired = set(self._retired)
        for number, (tensor, stamp) in enumerate(zip(tensors, results.stamps(), strict=True)):
            stream = moves.get(number, homes[number])
            what: Any = stream
            if clock := self._script.clock_of(results.tensors[number]):
                source = Source.CLOCK
                what = clock
            elif tensor.device != self._device:
                source = Source.CONSTANT
                what = tensor.clone()
            elif stream is None:
                source = Source.OUTPUT
                what = len(self._outputs)
                self._outputs.append(tensor.detach())
            else:
                is_same = results.leaves[number] is self._leaves[stream] and stream not in retired
                source = Source.SAME if is_same else Source.ARGUMENT
            origin = self._local_shards[stamp // ORIGIN - 1] if stamp >= ORIGIN else None
            self._results.append(Result(source, what, results.wrappers[number], origin, stamp % ORIGIN))


def _check(results: Flat, trace: Trace, world: World) -> None:
    if odd := [value for value in results.values if not is_constant(value)]:
        raise TypeError(
            f"jit cannot see inside a result of type {type(odd[0]).__name__}, which the next replay could overwrite. "
            "Return tensors and Python scalars, in tuples, lists, dicts or registered pytrees."
        )
    if results.requires_grad:
        raise NotImplementedError("a result of jit requires a gradient, which a replay cannot give. Detach it.")
    if any(shard_fn._world is not world for shard_fn in trace.models):
        raise NotImplementedError("jit cannot capture a step whose models are sharded over different ranks or devices")


def _forget(world: World) -> None:
    world.coordinator.cache.clear()
    torch.clear_autocast_cache()


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _keys(names: list[Any], tensors: list[Tensor]) -> list[tuple[Any, ...]]:
    """Equal for an argument and for the result that will most likely be passed in its place."""
    keys = []
    counts = collections.Counter[Any]()
    for name, tensor in zip(names, tensors, strict=True):
        counts[kind := (name, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)] += 1
        keys.append((*kind, counts[kind]))
    return keys
