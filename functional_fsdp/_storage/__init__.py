"""Weights in and out: sources for `init`, exports, and checkpoints."""

from .export import export
from .load import load
from .save import PendingSave, save
from .torch_optim import from_torch_state, to_torch_state
from .tree import PerRank

__all__ = ["PendingSave", "PerRank", "export", "from_torch_state", "load", "save", "to_torch_state"]
