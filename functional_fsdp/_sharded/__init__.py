"""`Sharded`, the `DTensor` that users see as a weight, a gradient or an optimizer's state between calls.

Start with `tensor`, which has the class, and `torch_dispatch`, which says how it computes.
"""

from . import torch_dispatch, torch_function  # noqa: F401  Importing them installs `Sharded`'s two overrides.
from .aliases import DONATED, edits_of, expose, generation_of, is_exposed, note_edit, retire
from .tensor import Sharded, check_alive, claim, leaf_of, placement_of, set_write_hook, wrap

__all__ = [
    "DONATED",
    "Sharded",
    "check_alive",
    "claim",
    "edits_of",
    "expose",
    "generation_of",
    "is_exposed",
    "leaf_of",
    "note_edit",
    "placement_of",
    "retire",
    "set_write_hook",
    "wrap",
]
