"""`remat`: activation checkpointing as a transform."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from functional_fsdp import _torch
from functional_fsdp._blocks.remat import on_the_gpu, replaying
from functional_fsdp._call.slots import all_slots
from functional_fsdp._comm.world import is_inside_a_call
from functional_fsdp._params.params import is_params
from functional_fsdp._torch import pytree
from functional_fsdp._tracing import grad_tape

from ._scope import params_in, require_function


def remat(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fn`, made to keep only its arguments, and to run again in the backward pass for the rest.

    Inside a call, around a block, it recomputes with the weights that the backward pass gathers anyway. Around a
    call it repeats that call, gathers included, and all ranks must use it alike. Buffers are updated once.

    >>> import torch, functional_fsdp as ff
    >>> def loss(model, x):
    ...     for block in model:
    ...         x = ff.remat(block)(x)
    ...     return x.sum()
    >>> shard_fn = ff.shard(torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1)), device="cpu")
    >>> ff.grad(shard_fn.method(loss))(shard_fn.init(), torch.ones(2))["1.bias"].full_tensor()
    tensor([1.])
    """
    require_function(fn, "remat")

    @functools.wraps(fn, updated=())
    def rematerialized(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return fn(*args, **kwargs)
        leaves, structure = pytree.tree_flatten((args, kwargs), is_leaf=is_params)
        # As arguments of `checkpoint`, tensors are checked for changes, and an outer checkpoint can drop them.
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        tensors = [leaves[place] for place in places]
        others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if _torch.under_transforms():
            raise NotImplementedError("remat cannot run under vmap. Put it outside: remat(vmap(fn)).")
        shards = [params._local_shard(name).local for params in params_in(others) for name in params]
        versions = list(map(_torch.version, shards))
        is_outside = not is_inside_a_call()
        tapes = grad_tape.recording() if is_outside else []
        anchors = [tape.anchor for tape in tapes]

        def run(*given: Tensor) -> Any:
            if versions != list(map(_torch.version, shards)):
                raise RuntimeError("the Params given to remat were changed in place, or donated, before it recomputed")
            found = dict(zip(places, given, strict=False))
            args, kwargs = pytree.tree_unflatten([found.get(at, leaf) for at, leaf in enumerate(others)], structure)
            return fn(*args, **kwargs), _Recompute.apply(*anchors) if anchors else None

        modules = [leaf for leaf in leaves if isinstance(leaf, nn.Module)]
        if (owner := _module_of(fn)) is None:  # A function may reach any model that has its buffers in place.
            modules += [slots.model for slots in all_slots if slots.bound or slots.owner]
        contexts = replaying(modules if owner is None else [owner, *modules], is_lazy=owner is None)
        # Around calls, ranks would stop at different points, and a rank that stops early leaves out calls.
        with set_checkpoint_early_stop(not is_outside):
            result, token = checkpoint(run, *tensors, *on_the_gpu(), use_reentrant=False, context_fn=contexts)
        for tape in tapes:
            tape.calls.append((None, token))
        return result

    return rematerialized


def _module_of(fn: Callable[..., Any]) -> nn.Module | None:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return next((it for it in (fn, getattr(fn, "__self__", None)) if isinstance(it, nn.Module)), None)


class _Recompute(torch.autograd.Function):
    """Starts the recomputation at one point on all ranks, even on one whose loss has no use for it."""

    @staticmethod
    def forward(ctx: Any, *anchors: Tensor) -> Tensor:
        ctx.save_for_backward(torch.empty(0, device="cpu"))
        return torch.empty((), device="cpu")

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        (_saved,) = ctx.saved_tensors
        return (None,) * len(ctx.needs_input_grad)
