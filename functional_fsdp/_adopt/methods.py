"""Routes the methods of an adopted model's modules through the adopter, and takes that away again."""

import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from functional_fsdp import _torch
from functional_fsdp._blocks.compile.options import options_of

_OF_EVERY_MODULE = frozenset(dir(nn.Module)) - {"forward"}


class Routed:
    """Stands in a module's `__dict__` for one of its methods. A copy of the module gets the plain method."""

    def __init__(self, route: Callable[..., Any], module: nn.Module, name: str, method: Callable[..., Any]) -> None:
        self._route = route
        self._module = module
        self._name = name
        self.__wrapped__ = method
        self._is_patch = name in vars(module)  # The module had a method of its own, in place of its class's.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Frameworks ask `inspect.ismethod`."""
        return type(self.__wrapped__) if isinstance(self.__wrapped__, types.MethodType) else Routed

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._route(self._module, self._name, self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("__deepcopy__", "__wrapped__", "__signature__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        if self._is_patch:
            return operator.getitem, ([self.__wrapped__], 0)
        return _bound, (type(self._module), self._name, self._module)


def route_methods(model: nn.Module, route: Callable[..., Any], pause: Callable[[], None]) -> Callable[[], None]:
    """Returns the function that undoes it. `pause` ends the open calls, for the methods that must see shards."""
    undo: list[tuple[nn.Module, str, Any]] = []

    def put(module: nn.Module, name: str, routed: Routed) -> None:
        undo.append((module, name, vars(module).get(name)))
        vars(module)[name] = routed

    for module in model.modules():
        if next(module.parameters(), None) is None:
            continue
        # If the user compiled the module, a call compiles its blocks in its place.
        call = _torch.uncompiled_call(module) if options_of(module) else _torch.module_call(module)
        put(module, _torch.CALL_SLOT, Routed(route, module, "forward", call))
        put(module, "_apply", Routed(_convert_buffers, module, "_apply", module._apply))
        put(
            module,
            "__getstate__",
            Routed(functools.partial(_plain_state, pause), module, "__getstate__", module.__getstate__),
        )
        for name in ("state_dict", "_load_from_state_dict"):
            put(module, name, Routed(functools.partial(_on_shards, pause), module, name, getattr(module, name)))
        for name in _method_names(type(module)):  # type: ignore[arg-type]
            put(module, name, Routed(route, module, name, getattr(module, name)))

    def remove() -> None:
        for module, name, before in undo:
            if isinstance(vars(module).get(name), Routed):
                del vars(module)[name]
                vars(module).update({} if before is None else {name: before})

    return remove


def routed_methods(module: nn.Module) -> list[tuple[str, Callable[..., object] | None]]:
    """Each with the patch that it covers, if the module had one."""
    found = ((name, vars(module).get(name)) for name in _method_names(type(module)))  # type: ignore[arg-type]
    return [(name, it.__wrapped__ if it._is_patch else None) for name, it in found if type(it) is Routed]


@functools.cache
def _method_names(cls: type) -> list[str]:
    names = (name for name in dir(cls) if name not in _OF_EVERY_MODULE and not name.startswith("_"))
    return [name for name in names if isinstance(inspect.getattr_static(cls, name), types.FunctionType)]


def _bound(cls: type, name: str, module: nn.Module) -> Any:
    return types.MethodType(getattr(cls, name), module)


def _on_shards(
    pause: Callable[[], None], module: nn.Module, _: str, method: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    pause()
    return method(*args, **kwargs)


def _plain_state(
    pause: Callable[[], None], module: nn.Module, _: str, get_state: Callable[[], Any], args: Any, kwargs: Any
) -> Any:
    """A pickled or copied module holds nothing of this package's."""
    pause()
    if not isinstance(state := get_state(), dict):
        return state
    plain = {}
    for name, value in state.items():
        while isinstance(value, Routed) and value._is_patch:
            value = value.__wrapped__
        if not isinstance(value, Routed):
            plain[name] = value
    return plain


def _device_of_calls(weight: torch.Tensor) -> torch.device:
    """Under offload the shards are elsewhere, and the buffers must stay here."""
    adopter = vars(weight).get("_shard_owner")
    return weight.device if adopter is None else adopter.shard_fn.device


def _convert_buffers(module: nn.Module, _: str, convert: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`model.to(...)` is welcome where it leaves the weights as they are."""
    table = _torch.tables(module)[0]
    change = args[0] if args else kwargs["fn"]
    for dtype, device in {(weight.dtype, _device_of_calls(weight)) for weight in module.parameters()}:
        probe = change(torch.empty(0, dtype=dtype, device=device))
        if (probe.dtype, probe.device) != (dtype, device):
            raise RuntimeError(
                f"an adopted model's weights stay {dtype} on {device}, and cannot become {probe.dtype} on "
                f"{probe.device}. Convert the model before adopt(), or pass adopt a device or a compute_dtype."
            )
    weights = dict(table)
    table.clear()
    try:
        return convert(*args, **kwargs)
    finally:
        table.update(weights)
