"""Batch norm and instance norm write to their running statistics without saying so.

Neither their names nor their schemas declare the write, and it raises no version. So all code that looks for writes
must ask here too.
"""

from torch import Tensor
from torch.nn import functional

from .arguments import among, name_of
from .typedefs import Args, Kwargs

# The operators that make the write, below autograd. They have these arguments in the same positions.
BATCH_NORM_KERNELS = frozenset({"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"})
STATISTICS_ARGUMENTS = ((3, "running_mean"), (4, "running_var"))
TRAINING_ARGUMENT = 5


def may_update_statistics(name: str) -> bool:
    """Whether a function or an operator of this name is any form of the two norms."""
    return "batch_norm" in name or "instance_norm" in name


def updated_statistics(func: object, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The running statistics that this call of a Python function writes to, if it is one of the norms."""
    if name_of(func) not in ("batch_norm", "instance_norm", "native_batch_norm"):
        return []
    if len(args) > TRAINING_ARGUMENT:
        is_training = args[TRAINING_ARGUMENT]
    else:
        is_training = kwargs.get("training", kwargs.get("use_input_stats", True))
    if not is_training:
        return []
    first = 1 if func in (functional.batch_norm, functional.instance_norm) else STATISTICS_ARGUMENTS[0][0]
    named = [kwargs.get(name) for _, name in STATISTICS_ARGUMENTS]
    return among(Tensor, [*args[first : first + 2], *named], None)
