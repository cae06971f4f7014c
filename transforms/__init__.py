"""Transforms of functions of Params. Import them from `functional_fsdp`, or from `functional_fsdp.transforms`."""

from functional_fsdp.transforms._grad import grad, value_and_grad

__all__ = ["grad", "value_and_grad"]
