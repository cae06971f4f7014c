"""Makes `torch.save` ask for a tensor's values only when it comes to write them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def reduce_lazily(like: Tensor, read: Callable[[], Tensor]) -> tuple[object, ...]:
    """What pickles a contiguous CPU tensor of this shape and dtype, whose memory is that of `read()`.

    `torch.save` pickles everything first. Then it writes the storages in the order in which it met them, and calls
    `cpu()` on each that is not on the CPU. `_fake_device` is where the file says that a storage was.
    """
    on_meta: Any = torch.UntypedStorage(like.numel() * like.element_size(), device="meta")
    on_meta.cpu = lambda: read().untyped_storage()
    reduced: Any = torch.empty(0, dtype=like.dtype, device="cpu").__reduce_ex__(2)
    rebuild, (storage, offset, _, _, *rest) = reduced
    if isinstance(storage, torch.UntypedStorage):  # The newer dtypes have no typed storage.
        storage = on_meta
    else:
        storage._untyped_storage = on_meta
    storage._fake_device = "cpu"
    strides = torch.empty(like.shape, device="meta").stride()
    return rebuild, (storage, offset, tuple(like.shape), strides, *rest)
