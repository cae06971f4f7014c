"""The few whole units that a rank holds. Dropping one is always safe, since the next use gathers it again."""

import collections

from torch import Tensor

Key = tuple[int, int]  # A call and a unit.


class Window:
    def __init__(self) -> None:
        self._units: collections.OrderedDict[Key, tuple[dict[int, Tensor], int]] = collections.OrderedDict()

    def get(self, key: Key) -> dict[int, Tensor] | None:
        if (entry := self._units.get(key)) is None:
            return None
        self._units.move_to_end(key)
        return entry[0]

    def make_room(self, nbytes: int, budget: float) -> None:
        """Whatever the budget, the last unit stays beside the new one: an operation may need both."""
        sizes = [(key, size) for key, (_, size) in list(self._units.items())]
        total = nbytes + sum(size for _, size in sizes)
        for key, size in sizes[:-1]:
            if total <= budget:
                break
            self._units.pop(key, None)
            total -= size

    def put(self, key: Key, weights: dict[int, Tensor], nbytes: int) -> None:
        self._units[key] = weights, nbytes

    def drop(self, call: int) -> None:
        """May run from a destructor, between any two lines of the other methods."""
        for key in list(self._units):
            if key[0] == call:
                self._units.pop(key, None)

    def clear(self) -> None:
        self._units.clear()
