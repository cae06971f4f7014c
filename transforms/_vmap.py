"""`vmap` over a function's inputs, with its Params shared by all examples."""

import functools
from collections.abc import Callable

import torch

from functional_fsdp._params.params import is_params
from functional_fsdp._torch import pytree
from functional_fsdp._torch.pytree import PyTree

from ._scope import params_in, require_function


def vmap(
    fn: Callable[..., PyTree], in_dims: PyTree = 0, out_dims: PyTree = 0, randomness: str = "error"
) -> Callable[..., PyTree]:
    """Is `torch.func.vmap`, with the same arguments, for a function that takes `Params`. Experimental.

    `Params` are never mapped: all examples share them, and each weight is gathered once. Ranks may have different
    numbers of examples.

    A derivative under `vmap` raises, since averaging over ranks would mix different ranks' examples. For the
    gradient of each example's input, differentiate the sum of the outputs.

    Examples:
        >>> import torch, functional_fsdp as ff
        >>> shard_fn = ff.shard(torch.nn.Linear(4, 3), device="cpu")
        >>> ff.vmap(shard_fn)(shard_fn.init(), torch.ones(5, 4)).shape
        torch.Size([5, 3])
    """
    require_function(fn, "vmap")

    @functools.wraps(fn, updated=())
    def mapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        dims = in_dims if isinstance(in_dims, tuple | list) else [in_dims] * len(args)
        if len(dims) != len(args):
            raise ValueError(f"in_dims has {len(dims)} entries, but the function got {len(args)} positional arguments")
        leaves, structure = pytree.tree_flatten(args, is_leaf=is_params)
        leaf_dims = [dim for arg, given in zip(args, dims, strict=True) for dim in _dims_of(arg, given)]
        if dims is in_dims and any(is_params(arg) and dim is not None for arg, dim in zip(args, dims, strict=True)):
            raise ValueError("vmap cannot map over Params. Give them None in in_dims.")
        mapped_indices = [
            index for index, dim in enumerate(leaf_dims) if dim is not None and not is_params(leaves[index])
        ]

        def of_example(*example: PyTree) -> PyTree:
            by_index = dict(zip(mapped_indices, example, strict=True))
            given = pytree.tree_unflatten([by_index.get(index, leaf) for index, leaf in enumerate(leaves)], structure)
            result = fn(*given, **kwargs)
            if params_in(result):
                raise ValueError("a function under vmap cannot return Params, since all examples share them")
            return result

        batched = torch.func.vmap(of_example, tuple(leaf_dims[index] for index in mapped_indices), out_dims, randomness)
        return batched(*(leaves[index] for index in mapped_indices))

    return mapped


def _dims_of(arg: PyTree, dims: PyTree) -> list[int | None]:
    """A dimension for each leaf of an argument, from a tree of dimensions that may stop short of its leaves."""
    flat, structure = pytree.tree_flatten(dims)
    parts = zip(flat, structure.flatten_up_to(arg), strict=True)
    return [dim for dim, part in parts for _ in pytree.tree_leaves(part, is_leaf=is_params)]
