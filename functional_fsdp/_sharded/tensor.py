"""The class, and how values get into it and out of it.

A plain `DTensor` assumes that all ranks compute the same loss. Here each rank has its own, and the objective is
their mean. So wherever a value leaves the sharded world, its gradient is averaged.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch

from .aliases import Base, Mirror
from .averaging import averaging
from .memory import DONATED, expose, generation_of, note_edit
from .sharding import Sharding, sharding_of


class Sharded(DTensor):
    __slots__ = ()
    _sharding: Sharding
    _generation = 0
    _name: str | None = None  # Of a leaf, whose shape and placements must stay.
    _is_own = False  # Replicated, with the averaging of its gradient behind it, so each rank may go its own way.
    _viewed: Base | None = None
    _mirror: Mirror | None = None  # What its local tensor is a view of.
    _copy_of: tuple[Tensor, int] | None = None  # A tensor with the version of the last value of `.data`, and that one.
    _unrounded: Any = staticmethod(lambda func, args, kwargs: (args, kwargs))  # Swaps the operands of a write.

    @property
    def _unused(self) -> bool:
        """A gradient of zeros that no rank contributed to."""
        return self._viewed is not None and self._viewed.constant == 0

    @_unused.setter
    def _unused(self, is_unused: bool) -> None:
        if is_unused or self._viewed is not None:
            base_of(self).constant = 0 if is_unused else None

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        expose(current(self))
        local = DTensor.to_local(self, grad_placements=grad_placements)
        is_shared = grad_placements is None and local.requires_grad and not self._is_own
        return averaging(local, self.device_mesh, self._sharding.copied_axes) if is_shared else local

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        local = current(self)
        if not (torch.is_grad_enabled() and self.requires_grad):
            whole = self._sharding.gather(local).detach()
        elif grad_placements is None and not self._is_own:
            whole = averaging(DTensor.full_tensor(self), self.device_mesh)
        else:
            whole = DTensor.full_tensor(self, grad_placements=grad_placements)
        if not self._sharding.cut_axes:  # Then it is the local tensor.
            expose(local)
        return whole

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        current(self)
        moved = claim(DTensor.redistribute(self, *args, **kwargs))
        moved._is_own = self._is_own and moved._sharding.is_replicated
        return moved

    def __tensor_flatten__(self) -> Any:
        """The compiler would take this for a plain `DTensor`, and use the rules of that."""
        _torch.leave_frame_uncompiled("it uses a sharded tensor")
        return DTensor.__tensor_flatten__(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else format(str(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Collective, so that `torch.save` writes whole weights and never one rank's rows."""
        return self.detach().full_tensor().cpu().clone().__reduce_ex__(protocol)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self.detach().clone().requires_grad_(self.requires_grad))


_torch.allow_foreach(Sharded)


def make(local: Tensor, sharding: Sharding, like: Tensor | None = None) -> Sharded:
    """`like` has the whole's geometry. Without it a split tensor is contiguous, and a replicated one as `local` is."""
    if like is None and sharding.is_replicated:
        like = local
    spec = sharding.spec(local.dtype, None if like is None else like.stride())
    tensor: Sharded = _torch.make_dtensor(local, spec, Sharded)
    tensor._sharding = sharding
    if generation := generation_of(local):
        tensor._generation = generation
    if local.storage_offset() != (offset := 0 if like is None else int(like.storage_offset())):
        _torch.start_at(tensor, offset)  # It took the local tensor's, which differs by rank.
    return tensor


def claim(tensor: DTensor) -> Sharded:
    """Changes the class of a plain `DTensor`."""
    if type(tensor) is DTensor:
        sharding = sharding_of(tensor.device_mesh, tuple(tensor.placements), tensor.shape)
        vars(tensor).update(_sharding=sharding, _generation=generation_of(_torch.local_of(tensor)))
        if not sharding.is_replicated and tensor.storage_offset():
            _torch.start_at(tensor, 0)
        tensor.__class__ = Sharded
    return cast(Sharded, tensor)


def base_of(tensor: Sharded) -> Base:
    if tensor._viewed is None:
        with _torch.no_overrides():
            tensor._viewed = Base(_torch.local_of(tensor), tensor._sharding, tensor.stride(), tensor._generation)
    return tensor._viewed


def check_alive(tensor: DTensor) -> None:
    if not isinstance(tensor, Sharded):
        return
    if tensor._generation != generation_of(_torch.local_of(tensor)):
        raise RuntimeError(f"this tensor {DONATED}")
    if tensor._copy_of and _torch.version(tensor._copy_of[0]) != tensor._copy_of[1]:
        raise RuntimeError(
            f"the whole tensor that was assigned to the `.data` of {tensor._name} was written to afterwards. A sharded "
            "weight holds a copy of its rows, and cannot follow. Assign it again after each change, or assign a clone."
        )


def current(tensor: Sharded) -> Tensor:
    """The local tensor. Collective for a view of a mirror that is out of date."""
    check_alive(tensor)
    if tensor._mirror:
        tensor._mirror.refresh()
    return _torch.local_of(tensor)


def gathered(tensor: Tensor) -> Tensor:
    """To read, and outside any graph. Collective for a split tensor."""
    return tensor._sharding.gather(current(tensor)) if isinstance(tensor, Sharded) else tensor


def note_write(tensor: Sharded) -> None:
    """After one to the local tensor."""
    note_edit(_torch.local_of(tensor))
    if tensor._mirror:
        tensor._mirror.write_back()
