"""The whole units that a rank holds. Dropping one is always safe, since the next use gathers it again."""

import collections
import weakref

from torch import Tensor

Key = tuple[int, int]  # A version of the weights, and a unit. A version is the number of the first call that used it.


class UnitCache:
    """Each unit is a dict of whole weights by index, in the order of last use."""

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

    def peek(self, key: Key) -> dict[int, Tensor] | None:
        """Unlike `get`, this does not count as a use."""
        return self._units.get(key, (None,))[0]

    def make_room(self, nbytes: int, budget: float, looping: int | None = None) -> None:
        """Whatever the budget, the last unit stays beside the new one: an operation may need both.

        The oldest go first, which suits a backward pass. The version that is `looping`, as in generation, needs
        its oldest unit next, so its newest go first.
        """
        entries = list(self._units.items())
        total = nbytes + sum(size for _, (_, size) in entries)
        order = entries[:-1]
        if looping is not None and total > budget:
            order.sort(key=lambda entry: (entry[0][0] == looping, -entry[0][1]))
        for key, (_, size) in order:
            if total <= budget:
                break
            self._units.pop(key, None)
            total -= size

    def put(self, key: Key, weights: dict[int, Tensor], nbytes: int) -> None:
        self._units[key] = weights, nbytes

    def pop(self, key: Key) -> None:
        self._units.pop(key, None)

    def drop(self, version: int) -> None:
        """May run from a destructor, between any two lines of the other methods."""
        for key in list(self._units):
            if key[0] == version != self.kept_version:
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
