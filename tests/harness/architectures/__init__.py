"""Unmodified models of transformers, diffusers and peft, in tiny random configurations, with inputs and a loss.

The libraries are imported only when a model is built, so that collecting the tests stays cheap.
"""

from . import of_diffusers, of_peft, of_transformers
from .table import ARCHITECTURES

__all__ = ["ARCHITECTURES", "of_diffusers", "of_peft", "of_transformers"]
