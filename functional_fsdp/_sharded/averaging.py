"""Averages, over the ranks, the gradient of a value that all ranks share and that enters each rank's own loss."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from functional_fsdp import _torch
from functional_fsdp._torch.dtypes import wide


def with_averaged_gradient(tensor: Tensor, mesh: DeviceMesh, axes: Sequence[int] | None = None) -> Tensor:
    """The same values, with a gradient that is averaged along `axes` of the mesh, or along all of them.

    `tensor` is plain, or a replicated `DTensor`.
    """
    with _torch.no_overrides():
        if not tensor.requires_grad:
            return tensor
        axes = [axis for axis in (range(mesh.ndim) if axes is None else axes) if mesh.size(axis) > 1]
        result: Tensor = _AverageGradient.apply(tensor, mesh, axes) if axes else tensor
        return result


class _AverageGradient(torch.autograd.Function):
    """The identity in forward, and a mean over ranks in backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: DeviceMesh, axes: list[int]) -> Tensor:
        ctx.mesh = mesh
        ctx.axes = axes
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        grad = grads[0]
        if not isinstance(grad, DTensor):
            return _Mean.apply(grad, ctx.mesh, ctx.axes), None, None
        with _torch.no_overrides():
            replicated = [Replicate()] * ctx.mesh.ndim
            local = DTensor.to_local(DTensor.redistribute(grad, placements=replicated))
            return DTensor.from_local(_Mean.apply(local, ctx.mesh, ctx.axes), ctx.mesh, replicated), None, None


class _Mean(torch.autograd.Function):
    """A differentiable mean over some axes of a mesh."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: DeviceMesh, axes: list[int]) -> Tensor:
        ctx.mesh = mesh
        ctx.axes = axes
        total = tensor.to_dense().to(mesh.device_type, wide(tensor.dtype), copy=True).contiguous()
        for axis in reversed(axes):  # Replicas come last, so that they all end with the same bits.
            torch.distributed.all_reduce(total, group=mesh.get_group(axis))
        return total.div_(math.prod(map(mesh.size, axes))).to(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _Mean.apply(grads[0], ctx.mesh, ctx.axes), None, None
