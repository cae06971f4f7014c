"""What a model's tensors are called, and which rows each rank holds. No process group is needed here."""

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from functional_fsdp import _torch
from functional_fsdp._errors import listed

from .quantised import Quantised, quantised_in


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A weight or a buffer. It has several names if it is tied."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    is_weight: bool
    cut: int | None = None  # The dimension that tensor parallelism splits.
    part_of: str | None = None  # The quantised weight that it holds data or scales of. It is never cast or trained.

    @property
    def name(self) -> str:
        return self.names[0]

    @functools.cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_split(self) -> bool:
        return self.is_weight and bool(self.shape)

    def rows(self, rank: int, ranks: int) -> slice:
        """As `torch.chunk` and `DTensor` split them: the last ranks may get fewer rows, or none."""
        step = -(-self.shape[0] // ranks)
        return slice(min(rank * step, self.shape[0]), min((rank + 1) * step, self.shape[0]))

    def local_shape(self, rank: int, ranks: int) -> tuple[int, ...]:
        if not self.is_split:
            return self.shape
        rows = self.rows(rank, ranks)
        return (rows.stop - rows.start, *self.shape[1:])

    def part(self, whole: Tensor, rank: int, ranks: int) -> Tensor:
        return whole[self.rows(rank, ranks)] if self.is_split else whole


@dataclasses.dataclass(frozen=True)
class Layout:
    """A model's leaves by first name, and the way to make an ordinary state dict of their values."""

    leaves: dict[str, Leaf]
    keys: tuple[str, ...]  # Of `state_dict()`, in its order.
    extras: Callable[..., dict[str, Any]] = dataclasses.field(compare=False)  # Such as `_extra_state`.
    model: Callable[[], nn.Module | None] = dataclasses.field(default=lambda: None, compare=False)  # A weak reference.
    quantised: dict[str, Quantised] = dataclasses.field(default_factory=dict, compare=False)  # Under each name.
    origin: Any = dataclasses.field(default=None, compare=False)  # Knows what the model has become since.

    def __hash__(self) -> int:
        return hash(self.keys)

    @functools.cached_property
    def first_names(self) -> dict[str, str]:
        return {name: leaf.name for leaf in self.leaves.values() for name in leaf.names}

    @functools.cached_property
    def of_gradients(self) -> "Layout":
        """Gradients are no state of the model's, and keep their names whatever becomes of it."""
        return self if self.origin is None else dataclasses.replace(self, origin=None)


def describe(model: nn.Module, known: Mapping[int, Leaf] | None = None) -> tuple[Layout, dict[str, Tensor]]:
    """The layout, and the model's own tensor for each leaf. Of a quantised weight's leaves it has only the likeness.

    For a model that is sharded already, `known` has the leaf of each weight, by the weight's id.
    """
    quantised = quantised_in(model) if known is None else {}
    weights = dict(model.named_parameters())
    if known is None:
        _refuse_unsupported(model, {name: weight for name, weight in weights.items() if id(weight) not in quantised})
    state = model.state_dict(keep_vars=True)
    ours = {id(tensor): tensor for tensor in itertools.chain(weights.values(), model.buffers())}
    names: dict[int, list[str]] = {}
    for name, value in state.items():
        if id(value) in ours:
            names.setdefault(id(value), []).append(name)
    for name, weight in weights.items():  # A state dict hook may hide a weight, or store something else for it.
        names.setdefault(id(weight), [name])
    is_weight = {id(weight) for weight in weights.values()}
    own: dict[Leaf, Tensor] = {}
    for key, tied in names.items():
        if it := quantised.get(key):
            parts = zip(zip(*map(it.names, tied), strict=True), it.likes, strict=True)
            own |= {Leaf(part, tuple(like.shape), True, part_of=tied[0]): like for part, like in parts}
        elif known and key in known:
            own[dataclasses.replace(known[key], names=tuple(tied))] = ours[key]
        else:
            cut = _cut_of(tied[0], ours[key], key in is_weight)
            own[Leaf(tuple(tied), tuple(ours[key].shape), key in is_weight, cut)] = ours[key]
    packed = [(it, name) for key, it in quantised.items() for name in names[key]]
    extra = state.keys() - {name for leaf in own for name in leaf.names}
    extra -= {key for it, name in packed for key in it.entry_names(name)}

    tensors = [name for name in state if name in extra and isinstance(state[name], Tensor)]
    hides_a_weight = any(tied[0] not in state for tied in names.values())
    derived = [name for name in tensors if hides_a_weight or state[name].grad_fn is not None]
    plain = {key: tied[0] for key, tied in names.items() if key not in quantised}

    def extras(wholes: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
        """What a state dict hook computes from weights must come from the `wholes`, not from the model's own."""
        if derived and wholes is None:
            raise ValueError(f"a state dict hook computes {listed(derived)} from whole weights. Use full_state_dict.")
        modules = model.named_modules() if derived else ()
        slots = (slot for path, it in modules for slot in it.named_parameters(path, False, remove_duplicate=False))
        swaps = {path: wholes[plain[id(weight)]] for path, weight in slots if wholes and id(weight) in plain}
        with _torch.reparametrized(model, swaps):
            return {name: value for name, value in model.state_dict().items() if name in extra}

    leaves = {leaf.name: leaf for leaf in own}
    by_name = {name: it for it, name in packed}
    layout = Layout(leaves, tuple(state), extras if extra else _none, weakref.ref(model), by_name)
    return layout, {leaf.name: tensor for leaf, tensor in own.items()}


def _none(wholes: object = None) -> dict[str, Any]:
    return {}


def refuse_differences(what: str, missing: Iterable[str], unexpected: Iterable[str], wrong: Iterable[str]) -> None:
    """One error that lists every key that does not fit."""
    found = {"missing": list(missing), "unexpected": list(unexpected), "wrong shape": list(wrong)}
    if lines := [f"\n  {kind}: {listed(names)}" for kind, names in found.items() if names]:
        raise ValueError(f"{what}:{''.join(lines)}")


def wrong_shape(name: str, got: Iterable[int], want: Iterable[int]) -> str:
    return f"{name} is {tuple(got)}, not {tuple(want)}"


def byte_range(tensor: Tensor) -> tuple[int, int]:
    """The addresses that a tensor spans."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + span * tensor.element_size()


def _cut_of(name: str, tensor: Tensor, is_weight: bool) -> int | None:
    if not isinstance(tensor, DTensor):
        return None
    if not is_weight:
        raise ValueError(f"the buffer {name} is a DTensor. Buffers must be plain tensors.")
    mesh = tensor.device_mesh
    (placement, *others) = tensor.placements
    if others or type(placement) not in (Shard, Replicate):
        raise ValueError(f"{name} is placed as {tensor.placements}. A weight must be Shard(dim) or Replicate().")
    cut = getattr(placement, "dim", None)
    want = list(tensor.shape)
    if cut is not None:
        span = Leaf((), (want[cut],), is_weight=True).rows(mesh.get_local_rank(), mesh.size())
        want[cut] = span.stop - span.start
    if list(got := _torch.local_of(tensor).shape) != want:
        raise ValueError(f"this rank's slice of {wrong_shape(name, got, want)}, as torch.chunk would split it")
    return None if cut is None else cut % tensor.ndim


def _refuse_unsupported(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    if any(base.__name__ == "FSDPModule" for cls in set(map(type, model.modules())) for base in cls.__mro__):
        raise ValueError("fully_shard has sharded this model. Shard the plain model: one that is not already sharded.")
    weights = {name: _torch.local_of(w) if type(w) is DTensor else w for name, w in weights.items()}
    for name, weight in weights.items():
        if hasattr(weight, "_shard_owner"):
            raise ValueError(f"{name} is adopted already. Release its model first.")
        if nn.parameter.is_lazy(weight):
            raise ValueError(f"{name} has no shape yet. Run the model once to fill its lazy modules, then shard it.")
        if weight.layout != torch.strided or weight.is_quantized or weight.is_nested:
            raise ValueError(f"{name} is sparse, nested or quantized. Only dense weights can be split by rows.")
        if type(weight).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise ValueError(
                f"{name} is a {type(weight).__name__}, which keeps its data in a form of its own, and is not a frozen "
                "weight of bitsandbytes or one with __tensor_flatten__. "
                "Shard the plain model: one that is not already sharded, and is not inside a call."
            )
    dense = [(name, weight) for name, weight in weights.items() if weight.numel() and not weight.is_meta]
    spans = sorted((str(weight.device), *byte_range(weight), name) for name, weight in dense)
    for (device, _, end, name), (other_device, start, _, other) in itertools.pairwise(spans):
        if device == other_device and start < end and _overlap(weights[name], weights[other]):
            raise ValueError(
                f"{name} and {other} are two Parameters on the same memory, which shards cannot be. "
                "To tie them, put one Parameter in both places; to untie them, clone one."
            )


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Column slices of one matrix interleave without sharing an element."""
    if first.dtype != second.dtype or first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
        return True
    marks = torch.zeros(first.untyped_storage().nbytes() // first.element_size(), dtype=torch.bool, device="cpu")
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())
