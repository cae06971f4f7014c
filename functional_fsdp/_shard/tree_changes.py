"""Which leaf each of the live model's tensors is, once the model's tree has changed, as by pruning."""

import dataclasses
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from functional_fsdp import _torch
from functional_fsdp._errors import listed
from functional_fsdp._layout.leaves import Layout, describe, wrong_shape
from functional_fsdp._storage.sources.naming import unwrapped

SHARD_AGAIN = "Shard the changed model again. Its init takes the old Params as a source, with `missing` for the rest."
_LeafByKey = dict[tuple[bool, str], str | None]  # The leaves of one module, by `TensorEntry.key`.


class TensorEntry(NamedTuple):
    """One place in the module tree that holds a weight or a buffer. A tied weight has several."""

    name: str
    module: nn.Module
    is_weight: bool
    attribute: str  # Its name in that module.
    tensor: Tensor
    leaf: str | None  # None if the model did not have it at `shard`, or it is not in the state dict.

    @property
    def key(self) -> tuple[bool, str]:
        return self.is_weight, self.attribute


@dataclasses.dataclass
class CurrentState:
    """The model's state dict as it is now, and how it maps to the one that `shard` found."""

    layout: Layout
    tensors: dict[str, Tensor]  # Each leaf's tensor in the model.
    old_names: dict[str, str | None]  # Each leaf's name at `shard`, or None if it is new.


class LeafMatcher:
    """Matches the live model's tensors to the leaves that `shard` found.

    Params refer to this, so it keeps neither modules nor tensors alive.
    """

    def __init__(self, model: nn.Module, layout: Layout, own: Mapping[str, Tensor]) -> None:
        self.layout = layout
        self._leaves_by_id = {id(own[name]): name for name, leaf in layout.leaves.items() if not leaf.part_of}
        self._leaves_by_id |= {
            id(weight.own): weight.names(name)[0] for name, weight in reversed(layout.quantised.items())
        }
        # A model drops its buffers freely, and a new tensor may then get the same id.
        self._buffer_memory = {name: memory_of(own[name]) for name, leaf in layout.leaves.items() if not leaf.is_weight}
        self._leaves_by_module: weakref.WeakKeyDictionary[nn.Module, _LeafByKey] = weakref.WeakKeyDictionary()
        entries = self.entries(model)
        for entry in entries:
            self._leaves_by_module.setdefault(entry.module, {})[entry.key] = entry.leaf
        self._first_outline = _outline(entries)

    def entries(self, model: nn.Module) -> list[TensorEntry]:
        """All of the model's weights and buffers, each with its leaf."""
        entries = []
        for path, module in model.named_modules(remove_duplicate=False):
            known = self._leaves_by_module.get(module, {})
            for is_weight, table in zip((True, False), _torch.tables(module), strict=True):
                for name, tensor in ((name, tensor) for name, tensor in table.items() if tensor is not None):
                    key = is_weight, name
                    leaf = known[key] if key in known else self._leaf_of_moved(tensor, is_weight)
                    entries.append(TensorEntry(f"{path}.{name}".lstrip("."), module, is_weight, name, tensor, leaf))
        return entries

    def has_moved(self, entry: TensorEntry) -> bool:
        """Whether the module had no such attribute at `shard`, as with the `weight_orig` that pruning adds."""
        return entry.key not in self._leaves_by_module.get(entry.module, {})

    def current_state(self, model: nn.Module, entries: list[TensorEntry], is_whole: bool = True) -> CurrentState:
        """The model's leaves as they are now. The layout is the very one of `shard`, unless the state dict has changed.

        A new weight raises if `is_whole`, since Params that should have all of the model then lack it.
        """
        layout = self.layout
        if _outline(entries) != self._first_outline:
            joined = [entry.name for entry in entries if entry.is_weight and entry.leaf is None]
            if is_whole and joined:
                raise RuntimeError(
                    f"{listed(joined)} joined the model after shard(), so no Params holds it. {SHARD_AGAIN}"
                )
            known = {id(entry.tensor): layout.leaves[entry.leaf] for entry in entries if entry.leaf}
            if layout.quantised:
                self._refuse_quantised(model, entries, is_whole)
            else:
                now, tensors = describe(model, known)
                old_names = {name: getattr(known.get(id(tensor)), "name", None) for name, tensor in tensors.items()}
                if now != layout or any(name != old for name, old in old_names.items()):
                    return CurrentState(now, tensors, old_names)
        tensors = {entry.leaf: entry.tensor for entry in entries if entry.leaf}
        return CurrentState(layout, tensors, {name: name for name in layout.leaves})

    def refuse_resized(self, weights: Mapping[str, Tensor]) -> None:
        """Raises if any of the model's own weights, given by leaf, has another shape than at `shard`."""
        leaves = self.layout.leaves
        names = [name for name in weights if leaves[name].is_weight and not leaves[name].part_of]
        with _torch.no_overrides():
            shapes = {name: weights[name].shape for name in names}
        resized = [name for name in names if shapes[name] != leaves[name].shape]
        if problems := [wrong_shape(name, shapes[name], leaves[name].shape) for name in resized]:
            raise RuntimeError(
                f"the model was resized after shard(), and its Params were not: {listed(problems, 3)}. "
                "Load ff.full_state_dict(params) into the model, then resize it, then shard it again."
            )

    def _leaf_of_moved(self, tensor: Tensor, is_weight: bool) -> str | None:
        """The leaf of a tensor that is in a new place, if it is one that `shard` saw elsewhere."""
        leaf = self._leaves_by_id.get(id(tensor))
        if leaf is None or self.layout.leaves[leaf].is_weight != is_weight:
            return None
        return leaf if is_weight or self._buffer_memory[leaf] == memory_of(tensor) else None

    def _refuse_quantised(self, model: nn.Module, entries: list[TensorEntry], is_whole: bool) -> None:
        """Raises if a quantised model's state dict has changed. Only its library can name the new entries."""
        changed = {name for name, leaf in _outline(entries) ^ self._first_outline if leaf}
        if is_whole:
            changed |= set(map(unwrapped, model.state_dict())) - set(map(unwrapped, self.layout.keys))
        if changed:
            raise RuntimeError(f"the model has changed since shard(), in {listed(sorted(changed))}. {SHARD_AGAIN}")


def _outline(entries: list[TensorEntry]) -> set[tuple[str, str | None]]:
    """A summary that is equal for two trees with the same state dict. Checkpoint and compile wrappers do not count."""
    return {(unwrapped(entry.name), entry.leaf) for entry in entries}


def memory_of(tensor: Tensor) -> weakref.ref[torch.UntypedStorage] | None:
    """A weak reference to a tensor's storage, which tells storages apart even on the meta device.

    It is None for a tensor that has no plain storage.
    """
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return weakref.ref(tensor.untyped_storage()) if is_plain and tensor.layout == torch.strided else None
