"""Groups a model's weights into units, which are gathered together. Units affect speed and memory, never results."""

import collections
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from .leaves import Leaf

LARGEST = 2**29  # Elements. A larger block is split into its children.
SMALL = 2**15  # The message for a smaller unit costs more than its bytes do, so it shares one with its neighbours.


class _SmallWeights(list[Tensor]):
    """A unit of the norms, biases and the like of a block that was split into several units.

    They are used all through the block, so they stay apart from its large parts.
    """


def find_units(model: nn.Module) -> list[list[Tensor]]:
    """The weights of each unit, in module order. A tied weight belongs to the first unit that has it."""
    seen: set[int] = set()
    units = []
    for group in _split(model, size_of(model), in_list=False, is_root=True):
        fresh = type(group)({id(weight): weight for weight in group if id(weight) not in seen}.values())
        seen.update(map(id, fresh))
        if fresh:
            units.append(fresh)
    return _merge_small(_merge_tiny(units))


def find_blocks(module: nn.Module, total: int | None = None) -> Iterator[nn.Module]:
    """The repeated members of the model's lists, such as a transformer's layers."""
    total = size_of(module) if total is None else total
    for name, child in module.named_children():
        if name.isdigit() and size_of(child) and _is_block(child, total):
            yield child
        else:
            yield from find_blocks(child, total)


def name_of_unit(leaves: Sequence[Leaf]) -> str:
    """A unit's name in messages: the module that holds its weights, or else the first and the last that do."""
    paths = [leaf.name.split(".")[: -1 if "." in leaf.name else None] for leaf in leaves]
    common = [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))]
    if common and (paths[0] == common or not paths[0][len(common)].isdigit()):
        return ".".join(common)
    first, last = (re.sub(r"(?<!\w)(\d+)\..*", r"\1", ".".join(path)) for path in (paths[0], paths[-1]))
    return first if first == last else f"{first} to {last}"


def _split(module: nn.Module, total: int, in_list: bool, is_root: bool = False) -> Iterator[list[Tensor]]:
    """The candidates for units under a module. `total` is the size of the whole model."""
    if not is_root and _is_unit(module, total, in_list):
        yield list(module.parameters())
        return
    if in_list and size_of(module) > LARGEST and _is_block(module, total):
        parts = list(_split(module, total, in_list=False, is_root=True))
        yield _SmallWeights(weight for part in parts if _count(part) < LARGEST // 512 for weight in part)
        yield from (part for part in parts if _count(part) >= LARGEST // 512)
        return
    own: list[Tensor] = list(module.parameters(recurse=False))
    if isinstance(module, nn.ParameterList | nn.ParameterDict) or _count(own) > LARGEST:
        yield from ([weight] for weight in own)
    else:
        yield own
    for name, child in module.named_children():
        yield from _split(child, total, in_list=name.isdigit())


def _is_unit(module: nn.Module, total: int, in_list: bool) -> bool:
    if (size := size_of(module)) > LARGEST:
        return False
    return (in_list or size <= total / 8) and _is_block(module, total)


def _is_block(member: nn.Module, total: int) -> bool:
    """Whether a member of a list is one block, and not a stage or a tower that is made of blocks."""
    lists = (_members(inner) for inner in member.modules())
    return not any(_is_stack(members) or (len(members) > 3 and size_of(member) > total / 8) for members in lists)


def _members(module: nn.Module) -> list[nn.Module]:
    return [child for name, child in module.named_children() if name.isdigit() and size_of(child)]


def _is_stack(members: list[nn.Module]) -> bool:
    """Whether a list repeats a class of module that has several children with weights."""
    kinds = collections.Counter(type(m) for m in members if sum(bool(size_of(child)) for child in m.children()) > 1)
    return any(count > 1 for count in kinds.values())


def _merge_tiny(units: list[list[Tensor]]) -> list[list[Tensor]]:
    """Joins a unit that is tiny beside the others, such as a final norm, to a neighbour. It is not worth a message."""
    if not units:
        return units
    tiny = statistics.median_high(map(_count, units)) / 16
    merged = [units[0]]
    for unit in units[1:]:
        if isinstance(merged[-1], _SmallWeights):
            merged.append(unit)
        elif _count(merged[-1]) < tiny or (unit is units[-1] and _count(unit) < tiny):
            merged[-1] = merged[-1] + unit
        else:
            merged.append(unit)
    return merged


def _merge_small(units: list[list[Tensor]]) -> list[list[Tensor]]:
    """Merges runs of small units.

    Even the smallest model keeps several, so that it is sharded as a large one would be.
    """
    limit = min(2 * SMALL, sum(map(_count, units)) // 4)
    merged: list[list[Tensor]] = []
    room = 0
    for unit in units:
        size = _count(unit)
        if size < SMALL and size <= room and merged:
            merged[-1] = merged[-1] + unit
        else:
            merged.append(unit)
            room = limit if size < SMALL else 0
        room -= size
    return merged


def size_of(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _count(weights: list[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)
