"""Lets whole units outlive a call, for as long as the shards that they came from are untouched."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from . import _internals, _trace
from ._window import Window


class Seal:
    """Stands for the contents of one storage, which holds it until they change."""


class Shelf:
    """One function's kept units. Calls on the same values share an *edition*: the number of the first of them."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self._seen: list[Any] | None = None
        self._latest: Callable[[], Any] = lambda: None  # A weak reference to the last call.

    def look(self, shards: Sequence[Tensor]) -> list[Any] | None:
        """Describes the shards' values. None if a change to them could go unnoticed."""
        with _internals.plain_mode():
            seals = [(_seal_of(shard), shard) for shard in shards if shard.numel()]
        if any(seal is None for seal, _ in seals):
            return None
        return [(weakref.ref(seal), t.storage_offset(), t.stride(), _internals.version(t)) for seal, t in seals]

    def has(self, seen: list[Any] | None) -> bool:
        return seen is not None and seen == self._seen and self.window.lasting is not None

    def edition_for(self, call: Any, seen: list[Any] | None, is_same: bool) -> int:
        """`is_same` if no rank's shards have changed since the last call."""
        window, latest, self._latest = self.window, self._latest(), weakref.ref(call)
        if is_same and window.lasting is not None:
            return window.lasting
        old, window.lasting, self._seen = window.lasting, call.number if seen else None, seen
        if old is not None and (latest is None or latest.passes or latest.binding() is None):
            window.drop(old)  # Otherwise a backward pass is still to come, and drops them.
        forget = functools.partial(_forget, weakref.ref(window), call.number)
        self._alarms = [weakref.ref(seal(), forget) for seal, *_ in seen or ()]
        return int(call.number)


def _forget(reference: Callable[[], Window | None], edition: int, _: object) -> None:
    if (window := reference()) is not None and window.lasting == edition:
        window.lasting = None
        window.drop(edition)


def _seal_of(shard: Tensor) -> Seal | None:
    """A version counter misses a write through `.data`. The mark for copy-on-write does not."""
    storage: Any = shard.untyped_storage()
    if script := _trace.script():  # A capture sees every write, and cannot copy on write.
        captured: Seal = script.seals.setdefault(storage, Seal())
        return captured
    if not storage.resizable():  # NumPy has its address.
        return None
    if not (_internals.still_shared(shard) and hasattr(storage, "_seal")):
        storage._seal = Seal() if _internals.mark_as_shared(shard) else None
    seal: Seal | None = storage._seal
    return seal
