"""Transforms of functions of Params. Import them from `functional_fsdp`, or from `functional_fsdp.transforms`."""

from functional_fsdp._clip import global_norm
from functional_fsdp.transforms._accumulate import accumulate
from functional_fsdp.transforms._grad import grad, value_and_grad
from functional_fsdp.transforms._jit import jit
from functional_fsdp.transforms._remat import remat
from functional_fsdp.transforms._tree import moving_average, tree_cast, tree_dot, tree_map
from functional_fsdp.transforms._vjp import jvp, vjp
from functional_fsdp.transforms._vmap import vmap

__all__ = [
    "accumulate",
    "global_norm",
    "grad",
    "jit",
    "jvp",
    "moving_average",
    "remat",
    "tree_cast",
    "tree_dot",
    "tree_map",
    "value_and_grad",
    "vjp",
    "vmap",
]
