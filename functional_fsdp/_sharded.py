"""The `DTensor` that users see as a weight of Params.

A plain `DTensor` assumes that all ranks compute the same loss. Here each rank has its own, and the objective is
their mean. This subclass makes that hold wherever a value leaves the sharded world.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from . import _edits, _internals
from ._arguments import DIFFERENTIATE, among, differentiate, name_of, swapped, written_by
from ._averaging import averaging, copied_along, equalize
from ._grid import Axis
from ._layout import Leaf

if TYPE_CHECKING:
    from ._world import World

DONATED = "was donated to an optimizer step or to jit, which reused its memory. Use the value that the step returned."
# What reads a tensor into Python, and would see one rank's rows or partial sum.
_READS = frozenset(
    "item tolist numpy __array__ __float__ __int__ __bool__ __complex__ __index__ equal allclose".split()
)
# What takes only metadata from its other operand.
_UNMIXED = frozenset("to type_as expand_as view_as __set__ is_set_to _has_compatible_shallow_copy_type".split())
# What maps zeros to zeros, and so keeps a gradient marked as unused.
_SCALINGS = frozenset("mul div true_divide neg clone detach to float double half bfloat16 contiguous".split())
# What acts on the very object that it is given.
_UNTRACKED = frozenset(
    "__set__ __delete__ requires_grad_ retain_grad register_hook register_post_accumulate_grad_hook detach".split()
)
_QUERIES = frozenset("__get__ size dim numel stride is_floating_point is_complex".split())
_VIEW_PROPERTIES = Tensor.data.__get__, Tensor.T.__get__  # type: ignore[attr-defined]
_SUMS = frozenset({"add", "sub"})


class Sharded(DTensor):
    __slots__ = ()
    _unused = False
    _generation = 0
    _is_own = False  # Replicated, with the averaging of its gradient behind it, so each rank may go its own way.

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        check_alive(self)
        local = DTensor.to_local(self, grad_placements=grad_placements)
        expose(_internals.local_of(self))
        is_shared = grad_placements is None and local.requires_grad and not self._is_own
        return averaging(local, self.device_mesh, copied_along(self)) if is_shared else local

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        check_alive(self)
        whole = DTensor.full_tensor(self, grad_placements=grad_placements)
        if self.device_mesh.size() == 1 or _is_replicated(self):  # Then it is the local tensor.
            expose(_internals.local_of(self))
        is_shared = grad_placements is None and not self._is_own
        return averaging(whole, self.device_mesh) if is_shared else whole

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        moved = claim(DTensor.redistribute(self, *args, **kwargs))
        if self._is_own and _is_replicated(moved):
            moved._is_own = True  # type: ignore[attr-defined]
        return moved

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else format(str(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Collective, so that `torch.save` writes whole weights and never one rank's rows."""
        return self.detach().full_tensor().cpu().clone().__reduce_ex__(protocol)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self.detach().clone().requires_grad_(self.requires_grad))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if func in DIFFERENTIATE:
            return _claim_all(differentiate(func, _whole, args, kwargs))
        with _internals.no_overrides():
            if name in _QUERIES:  # An optimizer makes several for each weight, so they take the short way.
                result = _edits.view(func, args, kwargs) if func in _VIEW_PROPERTIES else func(*args, **kwargs)
                return claim(result) if isinstance(result, DTensor) else result
            tensors = among(Tensor, args, kwargs)
            ours = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
            for tensor in ours:
                check_alive(tensor)
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                func, name, args = Tensor.copy_, "copy_", (claim(args[0].detach()), args[1])
            written = args[:1] if kwargs.get("inplace") else written_by(func, args, kwargs)
            targets = [tensor for tensor in written if isinstance(tensor, DTensor)]
            others = [] if name in _UNMIXED else [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
            is_scaling = any(t.ndim for t in ours) and not any(t.ndim or t.requires_grad for t in others)
            if targets and name.startswith(("_foreach_", "_fused_")) and _are_aligned(args, ours, others):
                local_args, local_kwargs = swapped(_local, args, kwargs)
                func(*local_args, **local_kwargs)
                _mark(name, args, ours, targets, None)
                return args[0] if name.startswith("_foreach_") else None
            if name not in _READS and (targets or not others or is_scaling):
                if targets:
                    result = _edits.edit(func, name, args, kwargs, targets)
                else:
                    result = _computed(func, args, kwargs, ours)
                if not _has_left_its_mesh(result):
                    _mark(name, args, ours, targets, _claim_all(result))
                    return result
        # The other operands are this rank's own, so the result is too. So is one on another kind of device.
        args, kwargs = swapped(_whole, args, kwargs)
        return func(*args, **kwargs)


_internals.allow_foreach(Sharded)


def claim(tensor: DTensor) -> DTensor:
    if type(tensor) is DTensor:
        tensor.__class__ = Sharded
        tensor._generation = generation_of(_internals.local_of(tensor))  # type: ignore[attr-defined]
    return tensor


def placement_of(leaf: Leaf, world: "World") -> tuple[Placement, ...]:
    return _placements(leaf.is_split, leaf.cut, world.axes)


@functools.cache
def _placements(is_split: bool, cut: int | None, axes: tuple[Axis, ...]) -> tuple[Placement, ...]:
    dims = {Axis.REPLICA: None, Axis.SLICE: cut, Axis.SHARD: 0 if is_split else None}
    return tuple(Replicate() if (dim := dims[axis]) is None else Shard(dim) for axis in axes)


def leaf_of(tensor: DTensor, name: str, world: "World") -> Leaf:
    """The weight that is sharded most like a `DTensor` on the world's mesh."""
    placement = dict(zip(world.axes, tensor.placements, strict=True)).get(Axis.SLICE)
    cut = placement.dim if isinstance(placement, Shard) else None
    return Leaf((name,), tuple(tensor.shape), is_weight=True, cut=cut)


def wrap(local: Tensor, leaf: Leaf, world: "World") -> DTensor:
    spec = _spec(world.mesh, placement_of(leaf, world), leaf.shape, local.dtype)
    if local.requires_grad:
        with torch.inference_mode(False), torch.enable_grad():
            return claim(DTensor.from_local(local, world.mesh, spec.placements, shape=spec.shape, stride=spec.stride))
    with torch.inference_mode(local.is_inference()):
        return claim(_internals.make_dtensor(local, spec))


def generation_of(local: Tensor) -> int:
    """How often this memory was donated. Aliases share the count, so none of them can outlive a donation unnoticed."""
    return getattr(local.untyped_storage(), "_donations", 0) if local.layout == torch.strided else 0


def retire(local: Tensor) -> None:
    local.untyped_storage()._donations = generation_of(local) + 1  # type: ignore[attr-defined]
    note_edit(local)


def note_edit(local: Tensor) -> None:
    """The storage has a count of its own, since an alias from `.data` does not share the tensor's version."""
    if local.layout == torch.strided:
        local.untyped_storage()._edits = edits_of(local) + 1  # type: ignore[attr-defined]
    if not local.is_inference():
        torch.autograd.graph.increment_version(local)


def edits_of(local: Tensor) -> int:
    return getattr(local.untyped_storage(), "_edits", 0)


def expose(local: Tensor) -> None:
    """Notes that the user has this memory as a plain tensor, whose edits nobody counts."""
    if local.layout == torch.strided:
        local.untyped_storage()._is_exposed = True  # type: ignore[attr-defined]


def is_exposed(local: Tensor) -> bool:
    return hasattr(local.untyped_storage(), "_is_exposed")


def check_alive(tensor: DTensor) -> None:
    if isinstance(tensor, Sharded) and tensor._generation != generation_of(_internals.local_of(tensor)):
        raise RuntimeError(f"this tensor {DONATED}")


@functools.lru_cache(2**16)
def _spec(mesh: DeviceMesh, placements: tuple[Placement, ...], shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    return _internals.tensor_spec(mesh, placements, torch.empty(shape, dtype=dtype, device="meta"))


def _whole(tensor: Tensor) -> Tensor:
    return claim(tensor).full_tensor() if isinstance(tensor, DTensor) else tensor


def _has_left_its_mesh(result: Any) -> bool:
    """As the result of `.cpu()` has. The mesh's group could not gather its rows."""
    return isinstance(result, DTensor) and result.device.type not in (result.device_mesh.device_type, "meta")


def _are_aligned(args: Any, ours: list[DTensor], others: list[Tensor]) -> bool:
    """Whether an element-wise update of lists can run on the local tensors, as an optimizer's can."""
    if any(tensor.ndim for tensor in others) or (torch.is_grad_enabled() and any(t.requires_grad for t in ours)):
        return False
    lists = [arg for arg in args if type(arg) in (list, tuple) and arg and isinstance(arg[0], DTensor)]
    layouts = [[(getattr(tensor, "placements", None), tensor.shape) for tensor in tensors] for tensors in lists]
    if sum(map(len, lists)) != len(ours) or any(layout != layouts[0] for layout in layouts):
        return False
    return not any(placement.is_partial() for placements, _ in layouts[0] for placement in placements or ())


def _computed(func: Any, args: Any, kwargs: Any, ours: list[DTensor]) -> Any:
    """A replicated result may be multiplied by a number that differs by rank, so its averaging goes before that."""
    is_tracked = torch.is_grad_enabled() and name_of(func) not in _UNTRACKED and any(t.requires_grad for t in ours)
    if _edits.is_random(name := name_of(func)):
        if not is_tracked or name.endswith("_like"):
            return _edits.draw(func, name, args, kwargs, ours[0])
        args, kwargs = swapped(_whole, args, kwargs)  # Noise in a loss, such as dropout, is each rank's own.
        return func(*args, **kwargs)
    is_replicated = is_tracked and all(map(_is_replicated, ours))
    if is_replicated:
        args, kwargs = swapped(_as_own, args, kwargs)
    result = _edits.view(func, args, kwargs) if name in _edits.VIEWS else func(*args, **kwargs)
    if isinstance(result, DTensor):
        result = _summed(result)
        if is_tracked and not is_replicated and _is_replicated(result):
            return _as_own(result)
    for tensor in among(DTensor, [result], None) if is_replicated else ():
        claim(tensor)._is_own = True  # type: ignore[attr-defined]
    return result


def _as_own(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor) or getattr(tensor, "_is_own", False) or not tensor.requires_grad:
        return tensor
    own = claim(averaging(tensor, tensor.device_mesh))
    own._is_own = True  # type: ignore[attr-defined]
    return own


def _is_replicated(tensor: DTensor) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def _summed(tensor: DTensor) -> DTensor:
    """Finishes a partial sum while all ranks are here, so that one of them can go on to print it."""
    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    total = DTensor.redistribute(tensor, placements=[Replicate() if p.is_partial() else p for p in tensor.placements])
    equalize(total, copied_along(tensor))  # Each replica has its own communicator, which may add in its own order.
    return total


def _local(tensor: Tensor) -> Tensor:
    return _internals.local_of(tensor) if isinstance(tensor, DTensor) else tensor


def _claim_all(result: Any) -> Any:
    for tensor in among(DTensor, [result], None):
        claim(tensor)
    return result


def _mark(name: str, args: Any, ours: list[DTensor], targets: list[DTensor], result: Any) -> None:
    for target in targets:  # `_foreach_` operations skip a subclass's version, and the rest skip its local tensor's.
        note_edit(_internals.local_of(target))
    unused = [getattr(tensor, "_unused", False) for tensor in ours]
    if any(unused):
        kind = name.removeprefix("_foreach_").removesuffix("_")
        is_sum = kind in _SUMS and all(unused) and len(among(DTensor, args[:2], None)) == 2
        keeps = is_sum or (kind in _SCALINGS and (len(ours) == 1 or len(ours) == len(targets)))
        for target in targets:
            target._unused = keeps and getattr(target, "_unused", False)  # type: ignore[attr-defined]
        if keeps and isinstance(result, Sharded):
            result._unused = True
