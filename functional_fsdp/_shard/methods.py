"""Turns the argument of `ShardFn.method` into a function of the model, with a name that all ranks agree on."""

import functools
import operator
from collections.abc import Callable

from torch import nn


def resolve_method(model: nn.Module, method: str | Callable[..., object]) -> tuple[Callable[..., object], str]:
    """The function `fn(model, *args)` that a dotted name, a bound method or a function stands for, and its name."""
    module = getattr(method, "__self__", None)
    if isinstance(module, nn.Module) and not isinstance(method, str):  # A bound method, such as `model.generate`.
        paths = {id(inner): path for path, inner in model.named_modules()}
        if id(module) in paths:
            method = f"{paths[id(module)]}.{method.__name__}".lstrip(".")
    if isinstance(method, str):
        attribute = operator.attrgetter(method)(model)
        if not callable(attribute):
            raise TypeError(f"{method} of the model is a {type(attribute).__name__}, which cannot be called")
        return functools.partial(_call_attribute, method), f"{type(model).__name__}.{method}"
    if not callable(method):
        raise TypeError(f"method takes a name or a function of the model, not {type(method).__name__}")
    return method, name_of_function(method)


def name_of_function(fn: object) -> str:
    """A name for a function that is the same on every rank, and for a fresh lambda on each step."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    line = getattr(getattr(fn, "__code__", None), "co_firstlineno", None)
    name = getattr(fn, "__qualname__", type(fn).__qualname__)
    return f"{name} (line {line})" if line and name.endswith("<lambda>") else name


def _call_attribute(path: str, model: nn.Module, /, *args: object, **kwargs: object) -> object:
    return operator.attrgetter(path)(model)(*args, **kwargs)
