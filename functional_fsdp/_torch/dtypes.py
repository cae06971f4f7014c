"""Small rules about dtypes."""

import torch


def wide(dtype: torch.dtype) -> torch.dtype:
    """What a floating dtype is summed in."""
    return torch.float32 if dtype.itemsize < 4 else torch.promote_types(dtype, torch.float32)
