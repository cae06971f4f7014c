"""What `prepare` returns where the plain Accelerator's would return DDP."""

import contextlib
from typing import Any

from torch import nn

from functional_fsdp._adopt.adopter import adopter_of

from .._buffers import BufferSync


class Prepared(nn.Module):
    """Has DDP's `module` and `no_sync`, and broadcasts buffers when DDP would. Other attributes are the model's."""

    def __init__(self, module: nn.Module, broadcasts_buffers: bool) -> None:
        super().__init__()
        self.module = module
        self._buffer_sync = BufferSync(broadcasts_buffers)

    def forward(self, *args: object, **kwargs: object) -> object:
        adopter = adopter_of(self.module)
        if adopter is not None and not adopter.is_served:  # There, the other ranks may not come.
            self._buffer_sync.before_forward(self.module, leads_to_update=adopter.accumulation.is_syncing)
        return self.module(*args, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        adopter = adopter_of(self.module)
        return contextlib.nullcontext() if adopter is None else adopter.accumulation.syncing(False)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)


def unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, Prepared) else model
