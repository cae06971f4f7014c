"""What is known of a local tensor's memory. It is kept on the storage, so that all aliases share it."""

import torch
from torch import Tensor

DONATED = "was donated to an optimizer step or to jit, which reused its memory. Use the value that the step returned."


def generation_of(local: Tensor) -> int:
    """How often this memory was donated."""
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
