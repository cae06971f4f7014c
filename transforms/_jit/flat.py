"""Arguments and results as lists of plain local tensors. It makes no `DTensor`, since that is slow."""

import collections
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._optim import OptState
from functional_fsdp._params.local_shard import LocalShard
from functional_fsdp._params.params import Params
from functional_fsdp._sharded import DONATED, as_sharded, check_alive, generation_of
from functional_fsdp._torch import pytree
from functional_fsdp._torch.graph_capture import DTensorSpec, spec_of
from functional_fsdp._torch.pytree import PyTree

FlatLeaf = LocalShard | Tensor
Form = tuple[Any, ...]  # A tree without its tensors. The first item says what kind of node it is.
Name = str | tuple[str, str] | None  # A key of Params, or that with a key of an optimizer's state.
Geometry = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]  # With the strides.
PLAIN = (Tensor, torch.nn.Parameter)


class LeafWrapper(NamedTuple):
    """What a tree has around a local tensor: a `LocalShard`, a `DTensor`, or nothing."""

    is_local_shard: bool = False
    spec: DTensorSpec | None = None
    is_unused: bool = False

    def wrap(self, local: Tensor, revision: int) -> FlatLeaf:
        if self.is_local_shard:
            return LocalShard(local, revision, self.is_unused)
        if self.spec is None:
            return local
        with torch.inference_mode(local.is_inference()):
            sharded = as_sharded(_torch.make_dtensor(local, self.spec))
        sharded._unused = self.is_unused
        return sharded


BARE = LeafWrapper()
LOCAL_SHARDS = (LeafWrapper(True), LeafWrapper(True, is_unused=True))  # By `is_unused`.


class Flat:
    """Pytrees taken apart into their local tensors, and the forms that `unflatten` puts them back into.

    `tensors`, `leaves`, `wrappers`, `names`, `shapes` and `donated` have an item for each tensor. The constructor gets
    the numbers of the trees that are donated, and raises if a value was donated before.
    """

    def __init__(self, trees: Iterable[PyTree], donated: Sequence[int] = ()) -> None:
        self.tensors: list[Tensor] = []
        self.leaves: list[FlatLeaf] = []  # As the trees hold them.
        self.wrappers: list[LeafWrapper] = []
        self.names: list[Name] = []
        self.shapes: list[Geometry] = []
        self._storages: list[int] = []
        self.donated: list[bool] = []
        self.steps: list[int] = []  # The indices of optimizers' step counts.
        self.values: list[object] = []  # The leaves that are not tensors.
        self.states: list[Flat] = []  # Each optimizer's, without its step count.
        self.history: list[int] = []  # The weights' revisions, which are the same on all ranks.
        self.requires_grad = False
        self.forms: list[Form] = []
        with _torch.no_overrides():
            for number, tree in enumerate(trees):
                self.forms.append(self._add(tree, None))
                self.donated += [number in donated] * (len(self.tensors) - len(self.donated))
        if any(self.donated):
            self._spare_shared_memory()

    def revisions(self) -> list[int]:
        """For each tensor, the revision of its `LocalShard`, or 0."""
        return [leaf.revision if isinstance(leaf, LocalShard) else 0 for leaf in self.leaves]

    def _add(self, node: PyTree, name: Name) -> Form:
        if type(node) in PLAIN and node.layout is torch.strided:
            return self._add_tensor(node, node, BARE, name)
        if isinstance(node, DTensor):
            check_alive(node)
            wrapper = LeafWrapper(False, spec_of(node), getattr(node, "_unused", False))
            return self._add_tensor(node, _torch.local_of(node), wrapper, name)
        if type(node) is Params and all(isinstance(shard, LocalShard) for shard in node._local_shards.values()):
            return self._add_params(node)
        if type(node) is OptState:
            return self._add_state(node)
        children, structure = pytree.tree_flatten(node, is_leaf=lambda child: child is not node)
        if structure.is_leaf():
            self.values.append(node)
            return "value", type(node), repr(node) if type(node) is float else None, node  # -0.0 == 0.0
        return "branch", structure, [self._add(child, name) for child in children]

    def _add_tensor(self, leaf: Tensor, local: Tensor, wrapper: LeafWrapper, name: Name) -> Form:
        self.requires_grad |= leaf.requires_grad
        self.leaves.append(leaf)
        self._add_locals([local])
        self.wrappers.append(wrapper)
        self.names.append(name)
        return ("tensor",)

    def _add_locals(self, tensors: list[Tensor]) -> None:
        self.tensors += tensors
        self.shapes += [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]
        self._storages += [id(tensor.untyped_storage()) for tensor in tensors]

    def _add_params(self, params: Params) -> Form:
        names = list(params)
        leaves = params._layout.leaves
        local_shards = list(map(params._local_shard, names))
        self.requires_grad |= any(local_shard.source().requires_grad for local_shard in local_shards)
        self.leaves += local_shards
        self._add_locals([local_shard.local for local_shard in local_shards])
        self.wrappers += [LOCAL_SHARDS[local_shard.is_unused] for local_shard in local_shards]
        self.names += names
        self.history += [
            local_shard.revision
            for name, local_shard in zip(names, local_shards, strict=True)
            if leaves[name].is_weight
        ]
        return "params", params._world, params._layout, names, params._trainable

    def _add_state(self, state: OptState) -> Form:
        if generation_of(state.step):
            raise RuntimeError(f"this optimizer state {DONATED}")
        self.steps.append(len(self.tensors))
        self._add_tensor(state.step, state.step, BARE, None)
        inner = _FLATTENED.get(state)
        if inner is None or not inner._holds(state):
            inner = Flat(())
            for name, entries in state.leaves.items():
                forms = [(key, inner._add(value, (name, key))) for key, value in entries.items()]
                inner.forms.append((name, forms))
        self.states.append(inner)
        self.tensors += inner.tensors
        self.leaves += inner.leaves
        self.wrappers += inner.wrappers
        self.names += inner.names
        self.values += inner.values
        self.shapes += inner.shapes
        self._storages += inner._storages
        return "state", inner.forms

    def _holds(self, state: OptState) -> bool:
        """Whether this is the flattening of that very state."""
        values = [value for entries in state.leaves.values() for value in entries.values()]
        return len(values) == len(self.leaves) and all(map(operator.is_, values, self.leaves))

    def _spare_shared_memory(self) -> None:
        """Unmarks as donated any memory that is passed twice, as when two Params share their frozen weights."""
        storages = self._storages
        if len(set(storages)) < len(storages):
            kept = {storage for storage, is_donated in zip(storages, self.donated, strict=True) if not is_donated}
            pairs = zip(storages, self.tensors, strict=True)
            starts = collections.Counter((storage, t.storage_offset()) for storage, t in pairs if t.numel())
            kept |= {storage for (storage, _), count in starts.items() if count > 1}
            self.donated = [storage not in kept for storage in storages]


# A cache of flattened optimizer states. They are most of a step's tensors, and a replay returns the ones that it got.
_FLATTENED: weakref.WeakKeyDictionary[OptState, Flat] = weakref.WeakKeyDictionary()


def unflatten(forms: list[Form], leaves: Iterable[FlatLeaf], states: Sequence[Flat] = ()) -> list[PyTree]:
    """The reverse of `Flat`. An optimizer's state that has the tensors of one of `states` is not flattened again."""
    remaining = iter(leaves)
    return [_unflatten(form, remaining, states) for form in forms]


def _unflatten(form: Form, leaves: Iterator[Any], states: Sequence[Flat]) -> PyTree:
    kind = form[0]
    if kind == "tensor":
        return next(leaves)
    if kind == "params":
        _, world, layout, names, trainable = form
        return Params(world, layout, dict(zip(names, leaves, strict=False)), trainable)
    if kind == "state":
        step = next(leaves)
        by_name = {name: {key: _unflatten(inner, leaves, ()) for key, inner in forms} for name, forms in form[1]}
        state = OptState(step, by_name)
        if same := [inner for inner in states if inner.forms == form[1] and inner._holds(state)]:
            _FLATTENED[state] = same[0]
        return state
    if kind == "branch":
        return pytree.tree_unflatten([_unflatten(child, leaves, states) for child in form[2]], form[1])
    return form[-1]
