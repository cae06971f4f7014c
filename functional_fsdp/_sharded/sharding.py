"""Which part of a tensor each rank has, and the ways between the part and the whole."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from functional_fsdp import _torch
from functional_fsdp._layout.grid import share

# What both gloo and NCCL take.
SENDABLE = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.uint8, torch.int32, torch.int64}


class Sharding:
    """A mesh, placements and a whole shape, with what follows from them for this rank.

    `sharding_of` makes one of each, so that two tensors are aligned if they have the very same object.
    """

    def __init__(self, mesh: DeviceMesh, placements: tuple[Placement, ...], shape: tuple[int, ...]) -> None:
        self.mesh = mesh
        self.placements = placements
        self.shape = torch.Size(shape)
        self.is_replicated = all(placement.is_replicate() for placement in placements)
        # False for a partial sum, and for whatever else only `DTensor` can put together.
        self.is_regular = all(type(placement) in (Shard, Replicate) for placement in placements)
        self.is_split = self.is_regular and not self.is_replicated
        self.dims = {axis: p.dim for axis, p in enumerate(placements) if type(p) is Shard}  # By the mesh's axis.
        # The mesh's axes along which ranks hold different parts, and those along which they hold copies.
        self.split_axes = tuple(
            axis for axis, p in enumerate(placements) if not p.is_replicate() and mesh.size(axis) > 1
        )
        self.copied_axes = [axis for axis, p in enumerate(placements) if p.is_replicate() and mesh.size(axis) > 1]
        self.spans = {dim: slice(0, shape[dim]) for dim in self.dims.values()}  # This rank's range, by dimension.
        dims_to_split = self.dims if self.split_axes else {}
        for axis, dim in dims_to_split.items():
            start = self.spans[dim].start
            stop = self.spans[dim].stop
            span = share(stop - start, mesh.get_local_rank(axis) if mesh.size(axis) > 1 else 0, mesh.size(axis))
            self.spans[dim] = slice(start + span.start, start + span.stop)
        self.strides = _contiguous_strides(self.shape)
        self._specs: dict[tuple[torch.dtype, tuple[int, ...] | None], object] = {}

    def spec(self, dtype: torch.dtype, strides: tuple[int, ...] | None = None) -> Any:
        """`DTensor`'s private description of such a tensor. It is slow to make, so each is kept."""
        if (spec := self._specs.get((dtype, strides))) is None:
            with _torch.no_dispatch():
                like = torch.empty_strided(self.shape, strides or self.strides, dtype=dtype, device="meta")
            spec = self._specs[dtype, strides] = _torch.tensor_spec(self.mesh, self.placements, like)
        return spec

    def replicated(self, shape: tuple[int, ...]) -> "Sharding":
        return sharding_of(self.mesh, (Replicate(),) * len(self.placements), shape)

    def moved(self, dims: dict[int, int], shape: tuple[int, ...]) -> "Sharding":
        """The sharding of a result of this shape, in which each split dimension has moved to `dims[dimension]`."""
        placements = (Shard(dims[self.dims[at]]) if at in self.dims else p for at, p in enumerate(self.placements))
        return sharding_of(self.mesh, tuple(placements), shape)

    def part(self, whole: Tensor) -> Tensor:
        """This rank's part of a whole tensor, which may be smaller than `shape` if it broadcasts."""
        if not self.is_regular:
            shared = _torch.make_dtensor(whole, self.replicated(whole.shape).spec(whole.dtype, whole.stride()))
            return _torch.local_of(shared.redistribute(placements=self.placements))
        for dim, span in self.spans.items():
            whole_dim = dim + whole.ndim - len(self.shape)
            if whole_dim >= 0 and whole.shape[whole_dim] == self.shape[dim]:
                whole = whole.narrow(whole_dim, span.start, span.stop - span.start)
        return whole

    def gather(self, local: Tensor) -> Tensor:
        """The whole tensor. Collective. It is `local` itself if that is the whole."""
        if not self.split_axes:
            return local
        if local.is_meta or not self.shape.numel():
            return local.new_empty(self.shape)
        if self.is_regular and local.dtype not in SENDABLE:
            as_bytes = sharding_of(self.mesh, self.placements, (*self.shape, local.element_size()))
            flat = local.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
            rows = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).view(*local.shape, local.element_size())
            return as_bytes.gather(rows).view(-1).view(local.dtype).view(self.shape)
        with _torch.outside_transforms():
            parts = _torch.make_dtensor(local.detach().resolve_neg().contiguous(), self.spec(local.dtype))
            return DTensor.full_tensor(parts).contiguous()  # 2.11 leaves the padding of uneven columns in it.

    def equalize(self, local: Tensor) -> None:
        """Overwrites each copy of a part with the first copy.

        Those that were computed apart may differ in their bits.
        """
        for axis in self.copied_axes:  # A rank without rows takes part too, since all ranks meet before a collective.
            first = local.clone(memory_format=torch.contiguous_format)
            flat = first.as_strided((first.numel(),), (1,)).view(torch.uint8)
            torch.distributed.broadcast(flat, group=self.mesh.get_group(axis), group_src=0)
            local.copy_(first)


sharding_of = functools.lru_cache(2**16)(Sharding)


def _contiguous_strides(shape: torch.Size) -> tuple[int, ...]:
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))
