"""PyTorch's C extension, whose stubs leave out much of what is private."""

from typing import Any

import torch

_C: Any = torch._C
