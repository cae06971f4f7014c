"""The whole units that a rank holds. Dropping one is always safe, since the next use gathers it again."""

import collections
import math
import weakref
from collections.abc import Container

from torch import Tensor

Key = tuple[int, int]  # A version of the weights, and a unit. A version is the number of the first call that used it.


class UnitCache:
    """Each unit is a dict of whole weights by index, in the order of last use. A kept one may lack some."""

    def __init__(self) -> None:
        self._units: collections.OrderedDict[Key, tuple[dict[int, Tensor], int]] = collections.OrderedDict()
        self._children: weakref.WeakSet[UnitCache] = weakref.WeakSet()
        self.kept_version: int | None = None  # The version that is kept from call to call.

    def child(self) -> "UnitCache":
        """A cache with a budget of its own, which is cleared with this one."""
        self._children.add(cache := UnitCache())
        return cache

    def get(self, key: Key) -> dict[int, Tensor] | None:
        if (entry := self._units.get(key)) is None:
            return None
        self._units.move_to_end(key)
        return entry[0]

    def peek(self, key: Key) -> dict[int, Tensor]:
        """Unlike `get`, this does not count as a use."""
        return self._units.get(key, ({},))[0]

    def take(self, key: Key) -> dict[int, Tensor]:
        return self._units.pop(key, ({},))[0]

    def make_room(self, nbytes: int, budget: float, version: int, is_loop: bool, spared: Container[int]) -> None:
        """Whatever the budget, the last unit stays beside the new one: an operation may need both.

        The oldest go first, which suits a backward pass. A loop, as in generation, needs its version's oldest unit
        next, so its newest go first. The units of that version that are `spared` stay.
        """
        if budget == math.inf:
            return
        entries = list(self._units.items())
        total = nbytes + sum(size for _, (_, size) in entries)
        order = entries[:-1]
        if is_loop and total > budget:
            order.sort(key=lambda entry: (entry[0][0] == version, -entry[0][1]))
        for key, (_, size) in order:
            if total <= budget:
                break
            if key[0] != version or key[1] not in spared:
                self._units.pop(key, None)
                total -= size

    def put(self, key: Key, weights: dict[int, Tensor], nbytes: int) -> None:
        self._units[key] = weights, nbytes

    def drop(self, version: int) -> None:
        """May run from a destructor, between any two lines of the other methods."""
        if version == self.kept_version:
            return
        for key in list(self._units):
            if key[0] == version:
                self._units.pop(key, None)

    def drop_kept_weight(self, unit: int, index: int) -> None:
        """May run from a destructor too."""
        if self.kept_version is not None:
            weights = self.peek(key := (self.kept_version, unit))
            weights.pop(index, None)
            if not weights:
                self._units.pop(key, None)

    def tidy(self) -> None:
        """Drops all but the kept version."""
        for cache in (self, *self._children):
            for version in {version for version, _ in list(cache._units)}:
                cache.drop(version)

    def clear(self) -> None:
        """Drops everything."""
        for cache in self._children:
            cache.kept_version = None
        self.tidy()
