"""The tensors among an operator's arguments, which sit at the top or in a list. Faster than a pytree."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .tensors import no_overrides
from .typedefs import Args, Func, Kwargs, OpOverload

T = TypeVar("T")
DIFFERENTIATE = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_IN_PLACE = {f"__i{op}__" for op in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()}
_IN_PLACE.add("__setitem__")


def among(cls: type[T], args: Args, kwargs: Kwargs | None) -> list[T]:
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, cls):
            found.append(value)
        elif type(value) is list or type(value) is tuple:
            found += [item for item in value if isinstance(item, cls)]
    return found


def swapped(swap: Callable[[Any], object], args: Args, kwargs: Kwargs) -> tuple[list[Any], dict[str, Any]]:
    return [_swapped(swap, value) for value in args], {name: _swapped(swap, value) for name, value in kwargs.items()}


def _swapped(swap: Callable[[Any], object], value: object) -> object:
    if type(value) is list or type(value) is tuple:
        return type(value)([swap(item) if isinstance(item, Tensor) else _swapped(swap, item) for item in value])
    return swap(value) if isinstance(value, Tensor) else value


def name_of(func: object) -> str:
    """`mul_` for `Tensor.mul_`, `torch.ops.aten.mul_.Tensor` and the like."""
    return str(getattr(func, "__name__", "")).partition(".")[0]


def overloads_of(name: str) -> list[OpOverload]:
    """PyTorch's own operators of this name, if there are any."""
    packet = getattr(torch.ops.aten, name, None) if name else None
    return (
        [getattr(packet, form) for form in packet.overloads()]
        if packet is not None and hasattr(packet, "overloads")
        else []
    )


def written_by(func: object, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """By PyTorch's naming rule."""
    name = name_of(func)
    if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_"):
        return among(Tensor, args[:1] or [kwargs.get("tensor")], None)
    return among(Tensor, [kwargs["out"]], None) if "out" in kwargs else []


def differentiate(func: Func, whole: Callable[[Tensor], Tensor], args: Args, kwargs: Kwargs) -> Any:
    """Runs one of `DIFFERENTIATE` from inside `__torch_function__`.

    Turning overrides off would turn them off for the whole pass, recomputation included. So the outputs are made
    plain by `whole`, and the inputs are named by their edges.
    """
    args = list(args)
    kwargs = dict(kwargs)
    inputs = args.pop(1) if func is torch.autograd.grad and len(args) > 1 else kwargs.pop("inputs", None)
    args, kwargs = swapped(whole, args, kwargs)
    if inputs is None:
        return func(*args, **kwargs)
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    with no_overrides():
        edges = [
            get_gradient_edge(one) if isinstance(one, Tensor) and type(one) is not Tensor else one for one in inputs
        ]
    if not kwargs.pop("materialize_grads", False):
        return func(*args, inputs=edges, **kwargs)
    grads = func(*args, inputs=edges, **kwargs | {"allow_unused": True})
    return tuple(torch.zeros_like(one) if grad is None else grad for one, grad in zip(inputs, grads, strict=True))
