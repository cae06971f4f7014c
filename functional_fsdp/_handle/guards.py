"""What must happen before a weight is used, on whichever route it then reaches a kernel.

The routes are the general one in `parameter.py`, the shortcuts, tensor parallelism's `DTensor`, and a compiled block.
"""

import enum

from functional_fsdp import _torch

from . import recompute
from .handle import Handle, WeightHandle


class Standing(enum.Enum):
    ORDINARY = enum.auto()
    ALTERED = enum.auto()  # The model has frozen or cast some weight during this call, which its handle cannot show.
    STALE = enum.auto()  # The model kept the handle from an earlier call, and means the weight as it is now.


def before_use(handle: Handle) -> Standing:
    """Prepares for a recomputation of this use. A route must decline a standing that it does not deal with."""
    call = handle._source.call
    if not call.is_running:
        if is_stale(handle):
            return Standing.STALE
    elif call.may_differentiate:
        recompute.prepare(call)
    return Standing.ALTERED if call.edits.frozen or call.edits.widened else Standing.ORDINARY


def is_stale(handle: Handle) -> bool:
    """A model that keeps a weight, or a view of one, expects it to follow the Parameter from step to step."""
    source = handle._source
    call = source.call
    now = call.model.bound
    if now is None and call.model.owner and isinstance(handle, WeightHandle):
        return not call.is_running and _torch.backward_id() == -1
    if now is None or now.call is call or call.is_running or not source.is_weight:
        return False
    handle._is_alias |= now.call.is_running and now.task == _torch.backward_id()
    return handle._is_alias
