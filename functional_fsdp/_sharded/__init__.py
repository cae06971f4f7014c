"""The `DTensor` that users see as a weight, a gradient or an optimizer's state. `rule` says how it computes."""

from . import functions, rule  # noqa: F401  Importing them completes `Sharded`.
from .leaves import leaf_of, placement_of, wrap
from .memory import DONATED, edits_of, expose, generation_of, is_exposed, note_edit, retire
from .tensor import Sharded, check_alive, claim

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
    "wrap",
]
