"""Puts a call's weights into their slots when the model first looks there, so that a call pays for the units it uses.

Until then a module has a `LazyTable` in place of its table of parameters. Afterwards it has its own table again.
"""

import collections
import threading
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, SupportsIndex

from torch import Tensor, nn

from functional_fsdp import _torch

Table = dict[str, Any]  # A module's parameters, or its buffers.


class LazyTable(MutableMapping[str, Any]):
    """Passes for a table of parameters. Any use has its group of tables filled first."""

    __slots__ = ("_fillings", "_group", "_table")

    def __init__(self, table: Table, group: int, fillings: list["Filling"]) -> None:
        self._table = table
        self._group = group
        self._fillings = fillings

    @_torch.never_compiled
    def filled(self) -> Table:
        for filling in self._fillings[-1:]:
            filling.fill(self._group)
        return self._table

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The compiler asks this first, and would go on to find no weight in anything but a `dict`."""
        _torch.leave_frame_uncompiled("it uses a sharded weight")
        return type(self._table)

    def __contains__(self, name: object) -> bool:
        return name in self.filled()

    def __getitem__(self, name: str) -> Any:
        return self.filled()[name]

    def __setitem__(self, name: str, value: object) -> None:
        self.filled()[name] = value

    def __delitem__(self, name: str) -> None:
        del self.filled()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.filled())

    def __reversed__(self) -> Iterator[str]:
        return reversed(self.filled())

    def __len__(self) -> int:
        return len(self._table)

    def __or__(self, other: Table) -> Table:
        return self.filled() | other

    def __ror__(self, other: Table) -> Table:
        return other | self.filled()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.filled(), name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return type(self._table), (list(self.filled().items()),)

    def __repr__(self) -> str:
        return repr(self.filled())


def real_table(table: Any) -> Table:
    real: Table = table.filled() if type(table) is LazyTable else table
    return real


class LazyTables:
    """The tables of parameters in one module tree, in groups that are filled together."""

    def __init__(
        self, modules: Iterable[nn.Module], slots: Iterable[tuple[Table, str, int]], unit_of: Sequence[int]
    ) -> None:
        """`slots` come with their weight's index. A table is in the group of its first weight's unit."""
        self.fillings: list[Filling] = []  # Those that are in force, innermost last.
        self.slots: dict[int, list[tuple[Table, str, int]]] = collections.defaultdict(list)  # By group.
        groups: dict[int, int] = {}  # By a table's id.
        for table, name, index in slots:
            self.slots[groups.setdefault(id(table), unit_of[index])].append((table, name, index))
        # By group: the attributes of each module that has one of its tables, that table, and its stand-in.
        self.holders: dict[int, list[tuple[dict[str, Any], Table, LazyTable]]] = collections.defaultdict(list)
        self.eager: set[int] = set()  # The groups with a table that is read unseen, as a scripted module's is.
        for module in modules:
            if table := real_table(_torch.tables(module)[0]):
                group = groups.get(id(table), -1)
                if isinstance(table, dict) and vars(module).get(_torch.WEIGHTS) is table:
                    self.holders[group].append((vars(module), table, LazyTable(table, group, self.fillings)))
                else:
                    self.eager.add(group)
        self.all_holders = [holder for holders in self.holders.values() for holder in holders]


class Filling:
    """A context in which the tables hold these weights, given by index. Fillings of the same modules nest."""

    def __init__(self, tables: LazyTables, weights: Mapping[int, Tensor]) -> None:
        self._tables = tables
        self._weights = weights
        self._groups: set[int] = set()  # Those that are filled.
        self._replaced: list[tuple[Table, str, Tensor, Tensor]] = []  # A slot, what it had, and what it was given.
        self._before: list[object] | None = None  # Each holder's table. None unless this is in force.
        self._lock = threading.RLock()  # Another thread may look at the model, if only to log its size.

    def __enter__(self) -> "Filling":
        tables = self._tables
        key = _torch.WEIGHTS
        self._before = [attributes[key] for attributes, _, _ in tables.all_holders]
        tables.fillings.append(self)
        for attributes, _, lazy in tables.all_holders:
            attributes[key] = lazy
        for group in tables.eager:
            self.fill(group)
        return self

    def __exit__(self, *error: object) -> None:
        self.withdraw()
        for table, name, old, _ in self._replaced:
            table[name] = old

    def fill(self, group: int) -> None:
        with self._lock:
            if group in self._groups or self._before is None:
                return
            weights = self._weights
            slots = self._tables.slots[group]
            replaced = [(table, name, table[name], weights[index]) for table, name, index in slots if name in table]
            self._groups.add(group)
            self._replaced += replaced
            for table, name, _, new in replaced:
                table[name] = new
            key = _torch.WEIGHTS
            for attributes, table, lazy in self._tables.holders[group]:
                if attributes[key] is lazy:
                    attributes[key] = table

    def withdraw(self) -> None:
        """Puts back all but the slots that the model has changed since. Those follow when the context ends."""
        with self._lock:
            if (before := self._before) is None:
                return
            self._before = None
            self._tables.fillings.remove(self)
            changed = []
            for entry in self._replaced:
                table, name, old, new = entry
                if name in table and table[name] is new:
                    table[name] = old
                else:
                    changed.append(entry)
            self._replaced = changed
            key = _torch.WEIGHTS
            for (attributes, table, lazy), outer in zip(self._tables.all_holders, before, strict=True):
                if (now := attributes[key]) is lazy or now is table:
                    attributes[key] = outer
