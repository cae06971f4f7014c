"""Under mixed precision, a write to a weight, a buffer or an argument is computed in its stored dtype.

In `ema.copy_(0.999 * ema + 0.001 * w)` the model sees only the compute dtype, in which the update would round away. So
a tensor that is computed from weights or buffers is given an *exact value*: what it would hold without rounding. That
is a lazy expression, which only a write evaluates. A call that only reads computes nothing twice and gathers no more.

- `expressions.py`: the lazy expressions.
- `exact_values.py`: a tensor's exact value, and the table of the tensors that have one.
- `propagation.py`: which results of an operation get one.
- `writes.py`: runs a write on exact values.
- `tracking.py`: sees each operation, and applies the others to it.
"""

from .exact_values import ExactValue, StoredTensor, exact_value_of, tensors_with_exact_values
from .propagation import is_narrowed, propagates
from .tracking import (
    PLAIN_TYPES,
    TrackedTensor,
    for_one_call,
    start_tracking,
    stop_tracking,
    stop_tracking_all,
    track,
    track_results,
    untracked,
)
from .writes import exact_data, exact_operand, for_shards, with_values

__all__ = [
    "PLAIN_TYPES",
    "ExactValue",
    "StoredTensor",
    "TrackedTensor",
    "exact_data",
    "exact_operand",
    "exact_value_of",
    "for_one_call",
    "for_shards",
    "is_narrowed",
    "propagates",
    "start_tracking",
    "stop_tracking",
    "stop_tracking_all",
    "tensors_with_exact_values",
    "track",
    "track_results",
    "untracked",
    "with_values",
]
