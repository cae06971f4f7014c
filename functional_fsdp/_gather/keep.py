"""Lets whole units outlive a call, for as long as the shards that they came from are untouched."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._schedule.unit_cache import UnitCache
from functional_fsdp._sharded import edits_of, is_exposed
from functional_fsdp._tracing import jit_trace

from .call_state import CallState
from .write_detector import changes


class ContentsToken:
    """Stands for the contents of one storage, which holds it until they change."""


class KeptUnits:
    """One function's kept units. Calls on the same values share an *edition*: the number of the first of them."""

    def __init__(self, cache: UnitCache) -> None:
        self.cache = cache
        self._seen: list[Any] | None = None
        self._latest: Callable[[], CallState | None] = lambda: None  # A weak reference to the last call.

    def look(self, call: CallState) -> list[Any] | None:
        """Describes the shards' values. None if a change to them could go unnoticed."""
        with _torch.plain_mode():
            seals = [(_seal_of(shard), shard) for shard in call.shards if shard.numel()]
        if any(seal is None for seal, _ in seals):
            return None
        stream = call.stream.own  # Kept units are safe to use only on the stream that made them.
        return [
            (weakref.ref(seal), t.storage_offset(), t.stride(), _torch.version(t), edits_of(t), stream)
            for seal, t in seals
        ]

    def has(self, seen: list[Any] | None, call: CallState) -> bool:
        if seen is None or seen != self._seen or self.cache.lasting is None:
            return False
        return bool(jit_trace.script()) or not self._differs_from(call, self.cache.lasting)

    def attach(self, call: CallState, seen: list[Any] | None, is_same: bool) -> None:
        """Makes a call use these units. `is_same` if no rank's shards have changed since the last call."""
        call.weights.use_cache(self.cache, self._version_for(call, seen, is_same), is_warm=is_same)

    def _version_for(self, call: CallState, seen: list[Any] | None, is_same: bool) -> int:
        cache = self.cache
        latest = self._latest()
        self._latest = weakref.ref(call)
        if is_same and cache.lasting is not None:
            return cache.lasting
        old = cache.lasting
        cache.lasting = call.number if seen else None
        self._seen = seen
        if old is not None and (latest is None or latest.passes or latest.binding is None):
            cache.drop(old)  # Otherwise a backward pass is still to come, and drops them.
        forget = functools.partial(_forget, weakref.ref(cache), call.number)
        self._alarms = [weakref.ref(seal(), forget) for seal, *_ in seen or ()]
        return call.number

    def _differs_from(self, call: CallState, cache_version: int) -> bool:
        """Whoever has a shard as a plain tensor can write to it without a trace, so only its values can tell."""
        pairs = []
        with _torch.plain_mode():
            for weight, shard in zip(call.spec.weights, call.shards, strict=True):
                if is_exposed(shard) and (unit := self.cache.peek((cache_version, weight.unit))):
                    pairs.append(call.weights.rows_of(weight, unit[weight.index]))
            return any(changes(pairs))


def _forget(reference: Callable[[], UnitCache | None], cache_version: int, _: object) -> None:
    if (cache := reference()) is not None and cache.lasting == cache_version:
        cache.lasting = None
        cache.drop(cache_version)


def _seal_of(shard: Tensor) -> ContentsToken | None:
    storage: Any = shard.untyped_storage()
    if script := jit_trace.script():  # A capture sees every write.
        captured: ContentsToken = script.seals.setdefault(storage, ContentsToken())
        return captured
    if not storage.resizable():  # NumPy has its address.
        return None
    # Most writes clear PyTorch's copy-on-write mark, even those that go around us. An intact one proves nothing.
    if not hasattr(storage, "_seal") or (storage._is_marked and not _torch.still_shared(shard)):
        storage._seal = ContentsToken()
        storage._is_marked = _torch.mark_as_shared(shard)
    seal: ContentsToken = storage._seal
    return seal
