"""Names for what PyTorch leaves without types."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

__all__ = ["_C", "Args", "Func", "Kwargs", "OpOverload", "Types"]

_C: Any = torch._C  # Its stubs leave out much of what is private.
# What `__torch_function__` and `__torch_dispatch__` are given.
Func = Callable[..., Any]
Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Types = Sequence[type]
