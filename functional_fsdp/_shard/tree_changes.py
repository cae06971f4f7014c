"""Which leaf each of the live model's tensors is, once the model's tree has changed, as by pruning."""

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from functional_fsdp import _torch
from functional_fsdp._errors import listed
from functional_fsdp._layout.leaves import Layout, describe, wrong_shape
from functional_fsdp._storage.sources.naming import unwrapped

SHARD_AGAIN = "Shard the changed model again. Its init takes the old Params as a source, with `missing` for the rest."


class Seat(NamedTuple):
    """One name of one of the model's tensors."""

    name: str
    module: nn.Module
    key: tuple[bool, str]  # Whether it is a weight, and its name in the module.
    tensor: Tensor
    leaf: str | None


@dataclasses.dataclass
class Present:
    """The model's state dict as it is now. Each leaf has its tensor in the model, and the leaf that it was, if any."""

    layout: Layout
    tensors: dict[str, Tensor]
    before: dict[str, str | None]


class LeafMatcher:
    """The model as `shard` found it. Params refer to this, so it keeps neither modules nor tensors alive."""

    def __init__(self, model: nn.Module, layout: Layout, own: Mapping[str, Tensor]) -> None:
        self.layout = layout
        self._ids = {id(own[name]): name for name, leaf in layout.leaves.items() if not leaf.part_of}
        self._ids |= {id(it.own): it.names(name)[0] for name, it in reversed(layout.quantised.items())}
        # A model drops its buffers freely, and a new tensor may then get the same id.
        self._buffers = {name: memory_of(own[name]) for name, leaf in layout.leaves.items() if not leaf.is_weight}
        self._places: weakref.WeakKeyDictionary[nn.Module, dict[Any, str | None]] = weakref.WeakKeyDictionary()
        seats = self.seats(model)
        for seat in seats:
            self._places.setdefault(seat.module, {})[seat.key] = seat.leaf
        self._first = _outline(seats)

    def seats(self, model: nn.Module) -> list[Seat]:
        found = []
        for path, module in model.named_modules(remove_duplicate=False):
            known = self._places.get(module, {})
            for is_weight, table in zip((True, False), _torch.tables(module), strict=True):
                for name, tensor in ((name, tensor) for name, tensor in table.items() if tensor is not None):
                    key = is_weight, name
                    leaf = known[key] if key in known else self._moved(tensor, is_weight)
                    found.append(Seat(f"{path}.{name}".lstrip("."), module, key, tensor, leaf))
        return found

    def has_moved(self, seat: Seat) -> bool:
        return seat.key not in self._places.get(seat.module, {})

    def present(self, model: nn.Module, seats: list[Seat], is_whole: bool = True) -> Present:
        """Its layout is the first one, unless the state dict has changed. A part may lack the weights that are new."""
        layout = self.layout
        if _outline(seats) != self._first:
            if is_whole and (joined := [seat.name for seat in seats if seat.key[0] and seat.leaf is None]):
                raise RuntimeError(
                    f"{listed(joined)} joined the model after shard(), so no Params holds it. {SHARD_AGAIN}"
                )
            known = {id(seat.tensor): layout.leaves[seat.leaf] for seat in seats if seat.leaf}
            if layout.quantised:
                self._refuse_quantised(model, seats, is_whole)
            else:
                now, tensors = describe(model, known)
                before = {name: getattr(known.get(id(it)), "name", None) for name, it in tensors.items()}
                if now != layout or any(name != old for name, old in before.items()):
                    return Present(now, tensors, before)
        return Present(layout, {seat.leaf: seat.tensor for seat in seats if seat.leaf}, {n: n for n in layout.leaves})

    def refuse_resized(self, weights: Mapping[str, Tensor]) -> None:
        leaves = self.layout.leaves
        with _torch.no_overrides():
            shapes = {
                name: it.shape for name, it in weights.items() if leaves[name].is_weight and not leaves[name].part_of
            }
        if odd := [
            wrong_shape(name, it, leaves[name].shape) for name, it in shapes.items() if it != leaves[name].shape
        ]:
            raise RuntimeError(
                f"the model was resized after shard(), and its Params were not: {listed(odd, 3)}. "
                "Load ff.full_state_dict(params) into the model, then resize it, then shard it again."
            )

    def _moved(self, tensor: Tensor, is_weight: bool) -> str | None:
        leaf = self._ids.get(id(tensor))
        if leaf is None or self.layout.leaves[leaf].is_weight != is_weight:
            return None
        return leaf if is_weight or self._buffers[leaf] == memory_of(tensor) else None

    def _refuse_quantised(self, model: nn.Module, seats: list[Seat], is_whole: bool) -> None:
        """Their entries in a state dict are their library's business, so these models are not followed."""
        changed = {name for name, leaf in _outline(seats) ^ self._first if leaf}
        if is_whole:
            changed |= set(map(unwrapped, model.state_dict())) - set(map(unwrapped, self.layout.keys))
        if changed:
            raise RuntimeError(f"the model has changed since shard(), in {listed(sorted(changed))}. {SHARD_AGAIN}")


def _outline(seats: list[Seat]) -> set[tuple[str, str | None]]:
    """The same for two trees with the same state dict. A checkpoint wrapper or `torch.compile` does not count."""
    return {(unwrapped(seat.name), seat.leaf) for seat in seats}


def memory_of(tensor: Tensor) -> Any:
    """Equal for as long as the tensor keeps its storage, even on the meta device. None if it has no plain one."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return weakref.ref(tensor.untyped_storage()) if is_plain and tensor.layout == torch.strided else None
