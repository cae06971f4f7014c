"""Broadcasts buffers from rank 0 whenever DDP would, since the frameworks' users rely on that."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from functional_fsdp._handle.precision import without_uncast_class


class BufferSync:
    """Gives all ranks rank 0's buffers before the first forward pass, and after each one that led to an update."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._is_due = True

    def before_forward(self, model: nn.Module, leads_to_update: bool) -> None:
        is_due = self._is_due
        self._is_due = leads_to_update and torch.is_grad_enabled()
        if not (is_due and self._is_enabled and dist.is_initialized() and dist.get_world_size() > 1):
            return
        by_type: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
        for buffer in model.buffers():
            if buffer.layout == torch.strided and buffer.numel():
                # `.data` spares the version counter: an earlier pass may have saved the buffer for its backward.
                by_type.setdefault((buffer.dtype, buffer.device), []).append(without_uncast_class(buffer).data)
        with torch.inference_mode():  # A buffer may have been made under it.
            for buffers in by_type.values():
                flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
                dist.broadcast(flat.view(torch.uint8), 0)
                parts = flat.split_with_sizes([buffer.numel() for buffer in buffers])
                for buffer, part in zip(buffers, parts, strict=True):
                    buffer.copy_(part.view(buffer.shape))
