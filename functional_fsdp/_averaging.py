"""Keeps equal what ranks share: it averages the gradient of a shared value that enters each rank's own loss."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from . import _internals
from ._dtypes import wide


def averaging(tensor: Tensor, mesh: DeviceMesh, axes: Sequence[int] | None = None) -> Any:
    """The same values. `tensor` is plain or a replicated `DTensor`, and is shared along `axes` of the mesh, or all."""
    with _internals.no_overrides():
        if not tensor.requires_grad:
            return tensor
        axes = [axis for axis in (range(mesh.ndim) if axes is None else axes) if mesh.size(axis) > 1]
        return _AverageGradient.apply(tensor, mesh, axes) if axes else tensor


def copied_along(tensor: DTensor) -> list[int]:
    """The dimensions of the mesh along which several ranks hold the same part."""
    mesh = tensor.device_mesh
    return [
        axis for axis, placement in enumerate(tensor.placements) if placement.is_replicate() and mesh.size(axis) > 1
    ]


def equalize(tensor: DTensor, axes: Sequence[int]) -> None:
    """In place. For copies that were computed apart, and may differ: all take the first one's bits."""
    local = _internals.local_of(tensor).detach()
    for axis in axes:  # A rank without rows takes part too, since all ranks meet before a collective.
        first = local.clone(memory_format=torch.contiguous_format)
        group = tensor.device_mesh.get_group(axis)
        torch.distributed.broadcast(
            first.as_strided((first.numel(),), (1,)).view(torch.uint8), group=group, group_src=0
        )
        local.copy_(first)


class _AverageGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: DeviceMesh, axes: list[int]) -> Tensor:
        ctx.mesh, ctx.axes = mesh, axes
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        if not isinstance(grad := grads[0], DTensor):
            return _Mean.apply(grad, ctx.mesh, ctx.axes), None, None
        with _internals.no_overrides():
            whole = [Replicate()] * ctx.mesh.ndim
            local = DTensor.to_local(DTensor.redistribute(grad, placements=whole))
            return DTensor.from_local(_Mean.apply(local, ctx.mesh, ctx.axes), ctx.mesh, whole), None, None


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: DeviceMesh, axes: list[int]) -> Tensor:
        ctx.mesh, ctx.axes = mesh, axes
        total = tensor.to_dense().to(wide(tensor.dtype), copy=True).contiguous()
        for axis in reversed(axes):  # The replicas come last, so that one sum gives them all their bits.
            torch.distributed.all_reduce(total, group=mesh.get_group(axis))
        return total.div_(math.prod(map(mesh.size, axes))).to(tensor.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _Mean.apply(grads[0], ctx.mesh, ctx.axes), None, None
