"""The node that averages a gradient over ranks, where a shared value enters each rank's own loss."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from . import _internals


def averaging(tensor: Tensor, mesh: DeviceMesh) -> Any:
    """The same values. `tensor` is plain, or a replicated `DTensor`."""
    with _internals.no_overrides():
        return _AverageGradient.apply(tensor, mesh) if tensor.requires_grad and mesh.size() > 1 else tensor


class _AverageGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: DeviceMesh) -> Tensor:
        ctx.mesh = mesh
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        if not isinstance(grad := grads[0], DTensor):
            return _Mean.apply(grad, ctx.mesh), None
        with _internals.no_overrides():
            local = DTensor.to_local(DTensor.redistribute(grad, placements=[Replicate()]))
            return DTensor.from_local(_Mean.apply(local, ctx.mesh), ctx.mesh, [Replicate()]), None


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: DeviceMesh) -> Tensor:
        ctx.mesh = mesh
        total = tensor.to_dense().to(torch.promote_types(tensor.dtype, torch.float32), copy=True).contiguous()
        torch.distributed.all_reduce(total, group=mesh.get_group())
        return total.div_(mesh.size()).to(tensor.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Mean.apply(grads[0], ctx.mesh), None
