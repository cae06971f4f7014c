"""One leaf of Params on one rank. `DTensor` operations are slow, so the local tensor is what the library keeps."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from functional_fsdp import _torch
from functional_fsdp._layout.grid import Axis
from functional_fsdp._layout.leaves import Leaf, wrong_shape
from functional_fsdp._sharded import Sharded, check_alive, claim, expose, generation_of, placement_of, wrap

if TYPE_CHECKING:
    from functional_fsdp._comm.world import World


class LocalShard:
    """Params that are made from one another share their pieces, and so show the same `DTensor` objects."""

    __slots__ = ("_generation", "_shown", "_unused", "local", "stamp")

    def __init__(self, local: Tensor, stamp: int = 0, unused: bool = False, shown: Sharded | None = None) -> None:
        self.local = local
        self._unused = unused
        self._shown = shown
        self.stamp = stamp  # Follows the value's history, so that ranks can compare their Params cheaply.
        self._generation = generation_of(local)

    @property
    def is_donated(self) -> bool:
        return (self if self._shown is None else self._shown)._generation != generation_of(self.local)

    def check_shown(self) -> None:
        if self._shown is not None and self._shown._copy_of:
            check_alive(self._shown)

    @property
    def is_unused(self) -> bool:
        """A gradient of zeros that no rank contributed to."""
        return self._unused if self._shown is None else self._shown._unused

    def shown(self, leaf: Leaf, world: "World") -> Tensor:
        if not leaf.is_weight:
            return self.local
        if self._shown is None:
            self._shown = wrap(self.local, leaf, world)
            self._shown._unused = self._unused
            self._shown._name = leaf.name
        return self._shown

    def source(self) -> Tensor:
        """What autograd differentiates: the `DTensor`, if the user asked for its gradient."""
        if self._shown is None or self.local.requires_grad:
            return self.local
        with _torch.no_overrides():
            return self._shown if self._shown.requires_grad else self.local

    def tracked(self) -> Tensor:
        """The local tensor, with its place in the graph."""
        source = self.source()
        return DTensor.to_local(source) if isinstance(source, DTensor) else source


def fits(value: object, leaf: Leaf, world: "World") -> bool:
    """Whether a value can be a piece just as it is."""
    if not leaf.is_weight:
        return type(value) is Tensor and value.device == world.device and not _torch.is_transformed(value)
    if not isinstance(value, DTensor):
        return False
    with _torch.no_overrides():
        return value.shape == leaf.shape and value.placements == placement_of(leaf, world) and _same_mesh(value, world)


def adopted(value: Any, leaf: Leaf) -> LocalShard:
    """For a value that `fits`."""
    if not leaf.is_weight:
        return LocalShard(value)
    local = _torch.local_of(value)
    if type(value) is DTensor:  # It was made from a tensor that the user may still have.
        expose(local)
    claim(value)._name = leaf.name
    # `from_local` keeps a view that says it requires a gradient, but is not in the graph. The DTensor is.
    return LocalShard(local.detach() if local.requires_grad else local, shown=value)


def converted(value: object, leaf: Leaf, world: "World") -> LocalShard:
    """From any tensor of the whole weight's shape. Of a plain one, each rank takes its own rows."""
    if fits(value, leaf, world):
        return adopted(value, leaf)
    if not isinstance(value, Tensor):
        raise TypeError(f"{leaf.name} must be a tensor, not {type(value).__name__}")
    if _torch.is_transformed(value):
        raise TypeError(
            f"{leaf.name} is under a torch.func transform, which cannot see through sharded weights. "
            "Use ff.grad, ff.vjp or ff.jvp."
        )
    if not leaf.is_weight:
        return LocalShard((claim(value).full_tensor() if isinstance(value, DTensor) else value.data).to(world.device))
    if value.shape != leaf.shape:
        raise ValueError(wrong_shape(leaf.name, value.shape, leaf.shape))
    if isinstance(value, DTensor) and _is_on_slices(value, world):  # As in the model's own state dict.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not isinstance(value, torch.nn.Parameter)):
            value = DTensor.full_tensor(value)
    if isinstance(value, DTensor):
        check_alive(value)
        if not _same_mesh(value, world):
            raise ValueError(f"{leaf.name} is on {value.device_mesh}, and these Params are on {world.mesh}")
    elif value.requires_grad and torch.is_grad_enabled() and not isinstance(value, torch.nn.Parameter):
        value = DTensor.from_local(value.to(world.device), world.mesh, [Replicate()] * world.mesh.ndim)
    else:
        rows = world.place.part(leaf, value.detach())
        return LocalShard(rows.to(world.device, copy=True, memory_format=torch.contiguous_format))
    return adopted(value.redistribute(placements=placement_of(leaf, world)), leaf)


def _is_on_slices(value: DTensor, world: "World") -> bool:
    if Axis.SLICE not in world.axes or value.device_mesh.ndim != 1:
        return False
    return tuple(value.device_mesh.mesh.tolist()) in world.grid.teams(Axis.SLICE)


def _same_mesh(value: DTensor, world: "World") -> bool:
    mesh = value.device_mesh
    return mesh is world.mesh or (mesh.device_type, mesh.mesh.tolist()) == (world.device.type, world.mesh.mesh.tolist())
