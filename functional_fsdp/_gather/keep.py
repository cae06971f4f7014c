"""The `keep` option: gathered units stay cached between calls, until a shard that they came from changes."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._schedule.unit_cache import UnitCache
from functional_fsdp._sharded import edits_of, is_exposed
from functional_fsdp._tracing import jit_trace

from .call_state import CallState
from .write_detector import changes


class ContentsToken:
    """Stands for the contents of one storage, which holds it until they change."""


class ShardIdentity(NamedTuple):
    """Equal for two calls only if the shard has not changed in between."""

    token: weakref.ref[ContentsToken]
    offset: int | torch.SymInt
    strides: tuple[int, ...]
    version: int  # PyTorch's count of in-place writes.
    edits: int  # The library's own, which includes those through `.data` and fused kernels.
    stream: torch.cuda.Stream | None  # Kept units are safe to use only on the stream that made them.


class KeptUnits:
    """The units that one `ShardFn` keeps. Calls on the same values share a version in the cache, and so its units."""

    def __init__(self, cache: UnitCache) -> None:
        self.cache = cache
        self._identities: list[ShardIdentity] | None = None
        self._latest: Callable[[], CallState | None] = lambda: None  # A weak reference to the last call.

    def identify_shards(self, call: CallState) -> list[ShardIdentity] | None:
        """Identifies the shards' present values. None if a change to them could go unnoticed."""
        with _torch.plain_mode():
            tokens = [(_token_of(shard), shard) for shard in call.shards if shard.numel()]
        identities = []
        for token, shard in tokens:
            if token is None:
                return None
            history = _torch.version(shard), edits_of(shard)
            place = shard.storage_offset(), shard.stride()
            identities.append(ShardIdentity(weakref.ref(token), *place, *history, call.stream.own))
        return identities

    def matches(self, identities: list[ShardIdentity] | None, call: CallState) -> bool:
        """Whether the kept units came from the shards with these identities."""
        if identities is None or identities != self._identities or self.cache.kept_version is None:
            return False
        return jit_trace.is_capturing() or not self._differs_from(call, self.cache.kept_version)

    def attach(self, call: CallState, identities: list[ShardIdentity] | None, is_same: bool) -> None:
        """Makes a call use these units. `is_same` if no rank's shards have changed since the last call."""
        call.weights.use_cache(self.cache, self._version_for(call, identities, is_same), is_warm=is_same)

    def _version_for(self, call: CallState, identities: list[ShardIdentity] | None, is_same: bool) -> int:
        cache = self.cache
        latest = self._latest()
        self._latest = weakref.ref(call)
        if is_same and cache.kept_version is not None:
            return cache.kept_version
        old = cache.kept_version
        cache.kept_version = call.number if identities else None
        self._identities = identities
        if old is not None and (latest is None or latest.passes or latest.binding is None):
            cache.drop(old)  # Otherwise a backward pass is still to come, and drops them.
        forget = functools.partial(_forget, weakref.ref(cache), call.number)
        # The units are dropped as soon as a shard is freed or changed.
        self._on_free = [weakref.ref(token(), forget) for token, *_ in identities or ()]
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
    if (cache := reference()) is not None and cache.kept_version == cache_version:
        cache.kept_version = None
        cache.drop(cache_version)


def _token_of(shard: Tensor) -> ContentsToken | None:
    storage: Any = shard.untyped_storage()
    if prologue := jit_trace.prologue():  # A capture sees every write.
        captured: ContentsToken = prologue.contents_tokens.setdefault(storage, ContentsToken())
        return captured
    if not storage.resizable():  # NumPy has its address.
        return None
    # Most writes clear PyTorch's copy-on-write mark, even those that go around us. An intact one proves nothing.
    if not hasattr(storage, "_contents_token") or (storage._is_marked and not _torch.still_shared(shard)):
        storage._contents_token = ContentsToken()
        storage._is_marked = _torch.mark_as_shared(shard)
    token: ContentsToken = storage._contents_token
    return token
