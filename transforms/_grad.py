"""`grad` and `value_and_grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from functional_fsdp import _tape
from functional_fsdp._internals import pytree
from functional_fsdp._params import Params, is_params
from functional_fsdp._sharded import claim
from functional_fsdp._world import is_inside_a_call
from functional_fsdp.transforms._pull import pull
from functional_fsdp.transforms._variables import Variables

Argnums = int | Sequence[int]


def value_and_grad(fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """As in JAX: returns a function that gives `(value, grads)`, or `((value, aux), grads)` with `has_aux`.

    The value, and the gradient of a plain tensor, are this rank's. The gradient of Params has their trainable keys,
    is sharded as they are, and is the mean over ranks. An exception on one rank is raised on all.

    >>> import torch, functional_fsdp as ff
    >>> shard_fn = ff.shard(torch.nn.Linear(2, 1), device="cpu")
    >>> value, grads = ff.value_and_grad(lambda params, x: shard_fn(params, x).sum())(shard_fn.init(), torch.ones(2))
    >>> grads["weight"].full_tensor()
    tensor([[1., 1.]])
    """
    if not callable(fn):
        raise TypeError(f"grad takes a function, not {type(fn).__name__}")
    numbers = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @functools.wraps(fn, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        is_nested = is_under_a_derivative()
        with _tape.record() as tape, torch.inference_mode(False):
            join_ranks_of((args, kwargs))
            places = places_of(numbers, len(args))
            with torch.enable_grad():
                variables = Variables([args[place] for place in places], stay_attached=is_nested)
                fresh = dict(zip(places, variables.tree, strict=True))
                result = fn(*(fresh.get(place, arg) for place, arg in enumerate(args)), **kwargs)
                loss, aux = _split(result, has_aux)
                loss = _scalar(loss, has_aux)
                tape.is_recording = False
                grads = pull([loss], [torch.ones_like(loss)], variables.leaves, tape.engines, tape.calls, is_nested)
        gradients = variables.gradients(grads)
        value = (loss, aux) if has_aux else loss
        has_graph = is_nested or any(grad is not None and grad.requires_grad for grad in grads)
        return value if has_graph else variables.detach(value), gradients[0] if isinstance(argnums, int) else tuple(
            gradients
        )

    return differentiated


def grad(fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """`value_and_grad` without the value: returns a function that gives `grads`, or `(grads, aux)` with `has_aux`."""
    both = value_and_grad(fn, argnums, has_aux)

    @functools.wraps(fn, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return differentiated


def is_under_a_derivative() -> bool:
    """Whether a transform's result must itself be differentiable."""
    return torch.is_grad_enabled() and (bool(_tape.running) or is_inside_a_call())


def join_ranks_of(tree: Any) -> None:
    for node in pytree.tree_leaves(tree, is_leaf=is_params):
        if isinstance(node, Params):
            _tape.join(node._world.engine)


def places_of(numbers: tuple[int, ...], count: int) -> list[int]:
    if not all(isinstance(number, int) and -count <= number < count for number in numbers):
        raise TypeError(f"argnums is {numbers}, but the function got {count} positional arguments")
    places = [number % count for number in numbers]
    if len(set(places)) < len(places):
        raise ValueError(f"argnums names an argument twice: {numbers}")
    return places


def _split(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"with has_aux=True the function must return (loss, aux), not {type(result).__name__}")
    return result[0], result[1]


def _scalar(loss: Any, has_aux: bool) -> Tensor:
    if not isinstance(loss, Tensor):
        hint = " To return more than the loss, pass has_aux=True." if isinstance(loss, tuple) and not has_aux else ""
        raise TypeError(f"the loss must be a scalar tensor, not {type(loss).__name__}.{hint}")
    if loss.numel() != 1:
        raise ValueError(f"the loss must be a scalar, but has shape {tuple(loss.shape)}. Take its mean or its sum.")
    if not loss.is_floating_point():
        raise TypeError(f"the loss must be a real floating scalar, not {loss.dtype}")
    return claim(loss).full_tensor() if isinstance(loss, DTensor) else loss
