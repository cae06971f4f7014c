"""Everything on the host that a graph takes for granted. A call replays only a graph of an equal signature."""

import dataclasses
import dis
import enum
import functools
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import nn

from functional_fsdp import _torch
from functional_fsdp._call.call import Method
from functional_fsdp._optim import Optimizer
from functional_fsdp._shard.function import ShardFn

from .._grad import Gradient
from .flat import Flat

Signature = dict[str, Any]  # By what a message calls each part.
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
STANDARD = sysconfig.get_path("stdlib")
INSTALLED = ("site-packages", "dist-packages")


class Surroundings:
    """What a step reads beside its arguments: the models that it calls, and the variables that its code names."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step = step
        self.models: dict[int, ShardFn] = {}
        self._variables: list[tuple[str, Callable[[], Any]]] = []

    def learn(self, models: list[ShardFn]) -> None:
        """After the step's Python has run."""
        self.models |= {id(shard_fn): shard_fn for shard_fn in models}
        self._variables = list(_variables_of(self._step, set()))

    def signature(self, arguments: Flat, device: torch.device) -> Signature:
        for value in arguments.values:
            if not (is_constant(value) or callable(value) or isinstance(value, Optimizer)):
                raise TypeError(
                    f"jit cannot see inside an argument of type {type(value).__name__}. Pass tensors and Python "
                    "scalars, in tuples, lists, dicts or registered pytrees."
                )
        kind = device.type
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
        signature = {
            "the arguments' shapes": arguments.shapes,
            "the arguments' structure or Python values": (arguments.forms, arguments.wrappers, arguments.donated),
            "the arguments' scalars on the CPU": _host_scalars(arguments, device),
            "the grad mode or autocast": (modes, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)),
            "a model's modules, attributes or buffers": [_state_of(fn.model, device) for fn in self.models.values()],
        }
        for name, read in self._variables:
            signature.setdefault(f"the variable {name}", []).append(_identity(read()))  # type: ignore[attr-defined]
        return signature


def is_constant(value: object) -> bool:
    """Whether it is compared by value, and cannot change."""
    if type(value) in SCALARS or isinstance(value, enum.Enum | numpy.generic | range):
        return True
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    if (
        isinstance(value, type)
        or not dataclasses.is_dataclass(value)
        or type(value).__hash__ in (None, object.__hash__)
    ):
        return False
    return all(is_constant(getattr(value, field.name)) for field in dataclasses.fields(value))


def _host_scalars(arguments: Flat, device: torch.device) -> list[Any]:
    """A kernel takes such a tensor by value, as it takes a Python number."""
    places = [at for at, shape in enumerate(arguments.shapes) if shape[-1] != device]
    strays = [(at, arguments.tensors[at]) for at in places if at not in arguments.steps]
    for _, tensor in strays:
        if tensor.ndim or not tensor.is_cpu:
            raise ValueError(
                f"jit runs on {device}, and got a tensor of shape {tuple(tensor.shape)} on {tensor.device}. "
                "Move it there before the call."
            )
    return [(at, tensor.item()) for at, tensor in strays]


def _state_of(model: nn.Module, device: torch.device) -> tuple[list[Any], ...]:
    """`training` is one of the attributes. A buffer on another device is read through a copy."""
    modules = [model]
    seen = {id(model), id(None)}
    weights = []
    buffers = []
    for module in modules:
        own_weights, own_buffers = _torch.tables(module)
        if own_weights:
            weights += [weight for weight in own_weights.values() if weight is not None]
        if own_buffers:
            buffers += [buffer for buffer in own_buffers.values() if buffer is not None]
        for child in _torch.children(module).values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    attributes = [value for owner in modules + weights for value in vars(owner).values() if type(value) in SCALARS]
    versions = [(id(buffer), buffer.device != device and _torch.version(buffer)) for buffer in buffers]
    return list(map(id, modules)), attributes, versions


def _identity(value: Any) -> Any:
    if is_constant(value):
        return type(value), value
    try:
        reference = weakref.ref(value)  # The same one for as long as the value lives, and it keeps no memory alive.
    except TypeError:
        return tuple(map(_identity, value)) if type(value) is tuple else id(value)
    return id(reference), reference


def _variables_of(fn: Any, seen: set[int]) -> Iterator[tuple[str, Callable[[], Any]]]:
    """The closed-over and global variables of a user's function, and of the functions that those hold."""
    if id(fn) in seen:
        return
    seen.add(id(fn))
    if isinstance(fn, Method | Gradient):
        yield from _variables_of(fn.fn, seen)
    elif isinstance(fn, functools.partial | types.MethodType):
        yield from _variables_of(fn.func if isinstance(fn, functools.partial) else fn.__func__, seen)
    elif isinstance(fn, types.FunctionType):
        code = fn.__code__
        package = fn.__globals__.get("__name__", "").partition(".")[0]
        is_users = package not in ("torch", "functional_fsdp") and not _is_standard(code.co_filename)
        cells = zip(code.co_freevars, fn.__closure__ or (), strict=True)
        variables = [(name, functools.partial(_contents, cell)) for name, cell in cells]
        if is_users:
            variables += [(name, functools.partial(fn.__globals__.get, name)) for name in _globals_in(code)]
            yield from variables
        if is_users or package == "functional_fsdp":
            for _, read in variables:
                yield from _variables_of(read(), seen)
        yield from _variables_of(getattr(fn, "__wrapped__", None), seen)


def _is_standard(file: str) -> bool:
    """Packages may be installed below the standard library's folder, and any of them may be the user's own."""
    return file.startswith((STANDARD, "<frozen ")) and not any(folder in file for folder in INSTALLED)


@functools.lru_cache(1024)
def _globals_in(code: types.CodeType) -> list[str]:
    names = [line.argval for line in dis.get_instructions(code) if line.opname == "LOAD_GLOBAL"]
    names += [name for inner in code.co_consts if isinstance(inner, types.CodeType) for name in _globals_in(inner)]
    return sorted(set(names))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Not assigned yet.
        return None
