"""The slots of a module tree at one time, and a quick way to tell that they are still the same."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence

from torch import nn

from functional_fsdp import _torch

from .lazy_tables import LazyTables, Table

_keys = operator.methodcaller("keys")  # A scripted module's tables cannot be iterated.
_values = operator.methodcaller("values")
_flat = itertools.chain.from_iterable


class FlatModule(nn.Module):
    """What `functional_call` gets: a flat module over the model's tables, whose forward is any function."""

    def forward(self, body: Callable[[], None]) -> None:
        body()


@dataclasses.dataclass
class TreeSnapshot:
    """The slots of the module tree at one time."""

    root: FlatModule
    weights: list[tuple[Table, str, int]]  # The slot, and the weight's index.
    # The name under `root`, the slot, and a leaf's name, or None if it is not in Params.
    buffers: list[tuple[str, Table, str, str | None]]
    rnns: list[nn.RNNBase]
    unknown: list[tuple[Table, str]]  # Parameters that were not there at `shard`.
    tables: LazyTables


class Outline:
    """The very objects that some modules hold. Comparing them costs a tenth of a walk over the tree."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._tables = self._read_tables()
        weights, buffers, children = (self._tables[at::3] for at in range(3))
        self._empty = [table for table in self._tables if not table]
        self._filled = [table for table in (*weights, *children) if table]
        self._buffers = [table for table in buffers if table]
        self._sizes = list(map(len, self._filled))
        self._names = list(_flat(map(_keys, self._filled)))
        self._entries = self._read_entries()

    def is_current(self) -> bool:
        return (
            _are_same(self._read_tables(), self._tables)
            and not any(self._empty)
            and list(map(len, self._filled)) == self._sizes
            and list(_flat(map(_keys, self._filled))) == self._names
            and _are_same(self._read_entries(), self._entries)
        )

    def _read_tables(self) -> list[Table]:
        return list(_flat(map(_torch.all_tables, self._modules)))

    def _read_entries(self) -> list[object]:
        """The weights and the children. Of a buffer, whose tensor may change, only the name."""
        entries: list[object] = list(_flat(map(_values, self._filled)))
        for table in self._buffers:
            entries += [table, *(name for name, buffer in table.items() if buffer is not None)]
        return entries


def _are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
