"""Averages the gradient of a shared value that enters each rank's own loss."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from functional_fsdp import _torch
from functional_fsdp._torch.dtypes import wide


def averaging(tensor: Tensor, mesh: DeviceMesh, axes: Sequence[int] | None = None) -> Any:
    """The same values. `tensor` is plain or a replicated `DTensor`, and is shared along `axes` of the mesh, or all."""
    with _torch.no_overrides():
        if not tensor.requires_grad:
            return tensor
        axes = [axis for axis in (range(mesh.ndim) if axes is None else axes) if mesh.size(axis) > 1]
        return _AverageGradient.apply(tensor, mesh, axes) if axes else tensor


class _AverageGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: DeviceMesh, axes: list[int]) -> Tensor:
        ctx.mesh = mesh
        ctx.axes = axes
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        if not isinstance(grad := grads[0], DTensor):
            return _Mean.apply(grad, ctx.mesh, ctx.axes), None, None
        with _torch.no_overrides():
            whole = [Replicate()] * ctx.mesh.ndim
            local = DTensor.to_local(DTensor.redistribute(grad, placements=whole))
            return DTensor.from_local(_Mean.apply(local, ctx.mesh, ctx.axes), ctx.mesh, whole), None, None


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: DeviceMesh, axes: list[int]) -> Tensor:
        ctx.mesh = mesh
        ctx.axes = axes
        total = tensor.to_dense().to(mesh.device_type, wide(tensor.dtype), copy=True).contiguous()
        for axis in reversed(axes):  # The replicas come last, so that one sum gives them all their bits.
            torch.distributed.all_reduce(total, group=mesh.get_group(axis))
        return total.div_(math.prod(map(mesh.size, axes))).to(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _Mean.apply(grads[0], ctx.mesh, ctx.axes), None, None
