"""A whole step as a CUDA graph."""

from .jitted import jit

__all__ = ["jit"]
