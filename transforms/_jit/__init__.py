"""A whole step as a CUDA graph."""

from functional_fsdp.transforms._jit.jitted import jit

__all__ = ["jit"]
