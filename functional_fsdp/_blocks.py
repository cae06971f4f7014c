"""What a call puts around the model's blocks, and takes off again."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

from ._remat import Remat, rematerializing


def wrapping(model: nn.Module, remat: Remat, compile: Any) -> Callable[[], contextlib.AbstractContextManager[None]]:
    return contextlib.nullcontext if remat is False else rematerializing(model, remat)
