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
from functional_fsdp._sharded import DONATED, check_alive, claim, generation_of
from functional_fsdp._torch import pytree

Leaf = LocalShard | Tensor
Form = tuple[Any, ...]  # A tree without its tensors. The first item says what kind of node it is.
PLAIN = (Tensor, torch.nn.Parameter)


class Wrapper(NamedTuple):
    """What stands around a local tensor: a piece, a `DTensor`, or nothing."""

    is_piece: bool = False
    spec: Any = None
    is_unused: bool = False

    def around(self, local: Tensor, stamp: int) -> Leaf:
        if self.is_piece:
            return LocalShard(local, stamp, self.is_unused)
        if self.spec is None:
            return local
        with torch.inference_mode(local.is_inference()):
            sharded = claim(_torch.make_dtensor(local, self.spec))
        sharded._unused = self.is_unused
        return sharded


BARE = Wrapper()
PIECES = (Wrapper(True), Wrapper(True, is_unused=True))


class Flat:
    """The lists have an item for each tensor. Raises if a value was donated before."""

    def __init__(self, trees: Iterable[Any], donated: Sequence[int] = ()) -> None:
        self.tensors: list[Tensor] = []
        self.leaves: list[Leaf] = []  # As the trees hold them.
        self.wrappers: list[Wrapper] = []
        self.names: list[Any] = []  # Within Params or an optimizer's state, else None.
        self.shapes: list[Any] = []  # With strides, dtype and device.
        self._storages: list[int] = []
        self.donated: list[bool] = []
        self.steps: list[int] = []  # The places of optimizers' step counts.
        self.values: list[Any] = []  # The leaves that are not tensors.
        self.states: list[Flat] = []  # Each optimizer's, without its step count.
        self.history: list[int] = []  # The weights' stamps, which are the same on all ranks.
        self.requires_grad = False
        self.forms: list[Form] = []
        with _torch.no_overrides():
            for number, tree in enumerate(trees):
                self.forms.append(self._add(tree, None))
                self.donated += [number in donated] * (len(self.tensors) - len(self.donated))
        if any(self.donated):
            self._spare_shared_memory()

    def stamps(self) -> list[int]:
        return [leaf.stamp if type(leaf) is LocalShard else 0 for leaf in self.leaves]

    def _add(self, node: Any, name: Any) -> Form:
        if type(node) in PLAIN and node.layout is torch.strided:
            return self._add_tensor(node, node, BARE, name)
        if isinstance(node, DTensor):
            check_alive(node)
            wrapper = Wrapper(False, _spec_of(node), getattr(node, "_unused", False))
            return self._add_tensor(node, _torch.local_of(node), wrapper, name)
        if type(node) is Params and all(type(local_shard) is LocalShard for local_shard in node._local_shards.values()):
            return self._add_params(node)
        if type(node) is OptState:
            return self._add_state(node)
        children, structure = pytree.tree_flatten(node, is_leaf=lambda child: child is not node)
        if structure.is_leaf():
            self.values.append(node)
            return "value", type(node), repr(node) if type(node) is float else None, node  # -0.0 == 0.0
        return "branch", structure, [self._add(child, name) for child in children]

    def _add_tensor(self, leaf: Tensor, local: Tensor, wrapper: Wrapper, name: Any) -> Form:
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
        self.wrappers += [PIECES[local_shard.is_unused] for local_shard in local_shards]
        self.names += names
        self.history += [
            local_shard.stamp for name, local_shard in zip(names, local_shards, strict=True) if leaves[name].is_weight
        ]
        return "params", params._world, params._layout, names, params._trainable

    def _add_state(self, state: OptState) -> Form:
        if generation_of(state.step):
            raise RuntimeError(f"this optimizer state {DONATED}")
        self.steps.append(len(self.tensors))
        self._add_tensor(state.step, state.step, BARE, None)
        if (inner := _FLATTENED.get(state)) is None or not inner._holds(state):
            inner = Flat(())
            states = state.leaves.items()
            inner.forms = [(n, [(key, inner._add(v, (n, key))) for key, v in one.items()]) for n, one in states]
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
        values = [value for one in state.leaves.values() for value in one.values()]
        return len(values) == len(self.leaves) and all(map(operator.is_, values, self.leaves))

    def _spare_shared_memory(self) -> None:
        """Memory that is passed twice is not donated, as when two Params share their frozen weights."""
        storages = self._storages
        if len(set(storages)) < len(storages):
            kept = {storage for storage, is_donated in zip(storages, self.donated, strict=True) if not is_donated}
            pairs = zip(storages, self.tensors, strict=True)
            starts = collections.Counter((storage, t.storage_offset()) for storage, t in pairs if t.numel())
            kept |= {storage for (storage, _), count in starts.items() if count > 1}
            self.donated = [storage not in kept for storage in storages]


# Most of a step's tensors are the optimizer's, and a replay returns the very ones that it got.
_FLATTENED: weakref.WeakKeyDictionary[OptState, Flat] = weakref.WeakKeyDictionary()


def built(forms: list[Form], leaves: Iterable[Leaf], states: Sequence[Flat] = ()) -> list[Any]:
    """The reverse of `Flat`. An optimizer's state that has the tensors of one of `states` is not flattened again."""
    remaining = iter(leaves)
    return [_built(form, remaining, states) for form in forms]


def _built(form: Form, leaves: Iterator[Any], states: Sequence[Flat]) -> Any:
    kind = form[0]
    if kind == "tensor":
        return next(leaves)
    if kind == "params":
        _, world, layout, names, trainable = form
        return Params(world, layout, dict(zip(names, leaves, strict=False)), trainable)
    if kind == "state":
        state = OptState(next(leaves), {n: {key: _built(v, leaves, ()) for key, v in one} for n, one in form[1]})
        if same := [inner for inner in states if inner.forms == form[1] and inner._holds(state)]:
            _FLATTENED[state] = same[0]
        return state
    if kind == "branch":
        return pytree.tree_unflatten([_built(child, leaves, states) for child in form[2]], form[1])
    return form[-1]


# ---- Private PyTorch calls


def _spec_of(tensor: DTensor) -> Any:
    """All of a `DTensor` but its values, as `make_dtensor` takes it."""
    return tensor._spec
