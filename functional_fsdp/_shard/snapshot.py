"""What the model was like when its Params were made. A later change to it is followed, or refused.

The values of the model's own weights mean nothing after `init`, so a program may train, reload or move them. What is
refused is an edit that was meant for the model that runs: a merge, a new shape, or new data for only some weights.
"""

import copy
import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._call.slots import Slots
from functional_fsdp._errors import listed
from functional_fsdp._gather.write_detector import differs
from functional_fsdp._params.local_shard import LocalShard
from functional_fsdp._params.params import Other, Params

from .merges import Switches
from .tree_changes import LeafMatcher, Seat, memory_of


class Origin:
    """Params carry one in their layout. It keeps neither modules nor tensors alive."""

    def __init__(self, matcher: LeafMatcher, slots: Slots) -> None:
        self.matcher = matcher
        self._slots = weakref.ref(slots)
        self._grown = slots.grown
        self._switches = Switches(slots.model)
        self._positions = self._switches.read()
        seats = matcher.seats(slots.model)
        # Pruning again puts a new mask in the model, and the old one is in the Params.
        self._masks = [(weakref.ref(it.module), it.key[1], it.leaf) for it in seats if it.leaf and _is_mask(it)]
        self._had: dict[str, tuple[Any, ...]] = {}  # By leaf: the memory, the shape, and the form of the model's own.
        self._note(self._watched(seats))

    def given_to(self, params: Params) -> Params:
        layout = dataclasses.replace(self.matcher.layout, origin=self)
        return Params(params._world, layout, params._local_shards, params._trainable)

    def check_call(self, params: Params, slots: Slots) -> None:
        """It reads no values, unless a weight has other memory than at the last call."""
        self._refuse_merges()
        if slots.bound is not None:  # The call around this one has looked.
            return
        masks = [(leaf, getattr(module(), name, None)) for module, name, leaf in self._masks]
        with _torch.no_overrides():
            for leaf, own in (*zip(slots.names, slots.weights, strict=True), *masks):
                had = self._had.get(leaf)
                if had and own is not None and (had[0]() is not _local(own).untyped_storage() or had[1] != own.shape):
                    return self._review(params, self.matcher.seats(slots.model))

    def after_call(self, new: Params, wrote: bool) -> Params:
        """A call's new Params hold any merge that it made, and it made none unless it `wrote` to a weight."""
        later = copy.copy(self) if wrote and self._switches.merges_since(self._positions) else self
        later._positions = self._switches.read()
        return new if later is self else later.given_to(new)

    def require_current(self, params: Params) -> None:
        """A buffer that the model made for itself in a call, such as a cache, it will make again."""
        now = self.present(params, without_grown=True)
        if now is not params and (changed := [n for n in {*now, *params} if not _has_same(n, now, params)]):
            raise RuntimeError(
                f"the model has changed since shard(), in {listed(sorted(changed))}, so these Params would be saved as "
                "the old one. Shard it again:\n"
                "  shard_fn = ff.shard(model); params = shard_fn.init(ff.full_state_dict(params))"
            )

    def present(self, params: Params, without_grown: bool = False) -> Params:
        """The same values under the names that the model has now, with the buffers that it has gained."""
        if (model := self.matcher.layout.model()) is None:
            return params
        seats = self.matcher.seats(model)
        is_whole = len(params) == len(params._layout.leaves)
        now = self.matcher.present(model, seats, is_whole)
        self._refuse_merges()
        self._review(params, seats)
        if now.layout is self.matcher.layout:
            return params
        local_shards: dict[str, LocalShard | Other] = {}
        for name, before in now.before.items():
            if before is not None and before in params:
                local_shards[name] = params._local_shards[before]
            elif before is None and is_whole:
                seat = next(seat for seat in seats if seat.tensor is now.tensors[name])
                table = _torch.tables(seat.module)[1]
                key = seat.key[1]
                if not (without_grown and (id(table), key) in self._grown):
                    # Calls on another device have been updating a copy.
                    value = slots.latest(table, key) if (slots := self._slots()) else seat.tensor
                    local_shards[name] = LocalShard(value.detach().to(params._world.device))
        return Params(
            params._world, now.layout, local_shards, (n for n in local_shards if now.before[n] in params._trainable)
        )

    def _refuse_merges(self) -> None:
        if flipped := self._switches.merges_since(self._positions):
            raise RuntimeError(
                f"{listed(flipped, 3)} changed since these Params were made. That merges an adapter into the model's "
                "own weights, or takes one out, and the Params do not have that write. Undo it, and make the change "
                "in a call:\n  _, params = ff.with_state(shard_fn.method(lambda model: model.eval()))(params)\n"
                "For a merged peft model in a file, use ff.export(params, path, merge=True)."
            )

    def _review(self, params: Params, seats: list[Seat]) -> None:
        watched = self._watched(seats)
        self.matcher.refuse_resized({leaf: seat.tensor for leaf, seat in watched.items() if seat.key[0]})
        with _torch.plain_mode():
            now = {leaf: _describe(seat.tensor) for leaf, seat in watched.items() if leaf in self._had}
            renewed = {leaf for leaf, it in now.items() if it[0] != self._had[leaf][0]}
            swapped = {leaf for leaf in renewed if not _is_conversion(self._had[leaf][2], now[leaf][2])}
            weights = {leaf for leaf in now if watched[leaf].key[0]}
            trained = {leaf for leaf in weights if watched[leaf].tensor.requires_grad}
            if renewed >= (trained or weights):  # A load, a step, or a trip to another device, of the whole model.
                swapped = {leaf for leaf in swapped if self.matcher.has_moved(watched[leaf])}
            odd = [seat.name for leaf, seat in watched.items() if leaf in swapped and not _is_in(params, leaf, seat)]
        if odd:
            raise RuntimeError(
                f"{listed(odd, 3)} got new data in the model after init(), as from prune.remove, a parametrization or "
                "`.data = ...`, and the Params still have the old. Load ff.full_state_dict(params) into the model "
                "before such a change, and call init() again after it. If the model's values are the ones to keep, "
                "call init() now."
            )
        self._note({leaf: watched[leaf] for leaf in renewed if leaf in params or leaf not in swapped})

    def _watched(self, seats: list[Seat]) -> dict[str, Seat]:
        """A tied weight counts by the seat that has changed, if one has."""
        found: dict[str, Seat] = {}
        for seat in seats:
            if seat.leaf and (seat.key[0] or _is_mask(seat)) and not self.matcher.layout.leaves[seat.leaf].part_of:
                had = self._had.get(seat.leaf)
                if seat.leaf not in found or (had and had[0] != _describe(seat.tensor)[0]):
                    found[seat.leaf] = seat
        return found

    def _note(self, seats: Mapping[str, Seat]) -> None:
        for leaf, seat in seats.items():
            memory, _, form = self._had[leaf] = _describe(seat.tensor)
            # cuDNN moves a recurrent layer's weights to new memory whenever it flattens them.
            if memory is None or (isinstance(seat.module, nn.RNNBase) and form[0].type == "cuda"):
                del self._had[leaf]


def _describe(own: Tensor) -> tuple[Any, ...]:
    with _torch.no_overrides():
        return memory_of(_local(own)), own.shape, (own.device, own.dtype, own.stride())


def _is_conversion(old: tuple[Any, ...], new: tuple[Any, ...]) -> bool:
    """Whether `model.to(...)` explains a weight's new form. It cannot bring one back from the meta device."""
    return old != new and (old[0].type != "meta" or new[0].type == "meta")


def _local(own: Tensor) -> Tensor:
    return own if type(own) is nn.Parameter or not isinstance(own, DTensor) else _torch.local_of(own)


def _is_mask(seat: Seat) -> bool:
    is_weight, name = seat.key
    return not is_weight and name.endswith("_mask") and f"{name[:-5]}_orig" in _torch.tables(seat.module)[0]


def _has_same(name: str, first: Params, second: Params) -> bool:
    return name in first and name in second and first._local_shards[name] is second._local_shards[name]


def _is_in(params: Params, name: str, seat: Seat) -> bool:
    """Whether the model's values are those of the Params, as after loading them back."""
    if name not in params:
        return True
    own = seat.tensor
    shard = params._local_shard(name).local
    leaf = params._layout.leaves[name]
    if own.is_meta or isinstance(own, DTensor):
        return False
    mine = params._world.place.part(leaf, own) if leaf.is_weight else own
    return mine.shape == shard.shape and not differs(mine, shard.to(mine)).any()
