"""Routes the methods of an adopted model's modules through the adopter, and takes that away again."""

import functools
import inspect
import operator
import types
from collections.abc import Callable

from torch import nn

from functional_fsdp import _torch
from functional_fsdp._torch.compiler.compiled_modules import options_of
from functional_fsdp._torch.typedefs import Args, Func, Kwargs

from .conversion import convert
from .saving import routes, writer

_OF_EVERY_MODULE = frozenset(dir(nn.Module)) - {"forward"}
# What runs in a method's place. It gets the module, the method's name, the method, and the call's arguments.
Route = Callable[[nn.Module, str, Func, Args, Kwargs], object]


class RoutedMethod:
    """A wrapper that sits in a module's `__dict__` over one of its methods. A copy of the module gets the plain one."""

    def __init__(self, route: Route, module: nn.Module, name: str, method: Func) -> None:
        self._route = route
        self._module = module
        self._name = name
        self.__wrapped__ = method
        self._is_patch = name in vars(module)  # The module had a method of its own, in place of its class's.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Frameworks ask `inspect.ismethod`."""
        return type(self.__wrapped__) if isinstance(self.__wrapped__, types.MethodType) else RoutedMethod

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._route(self._module, self._name, self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> object:
        if name in ("__deepcopy__", "__wrapped__", "__signature__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[object, ...]:
        if self._is_patch:
            return operator.getitem, ([self.__wrapped__], 0)
        return _bound, (type(self._module), self._name, self._module)


def route_methods(model: nn.Module, route: Route, pause: Callable[[], None], copying: Route) -> Callable[[], None]:
    """Sends `forward` and the public methods of each module that has weights to `route`, and returns the undo.

    `pause` ends the open calls, for the methods that must see shards. `copying` is the route of `__reduce_ex__`.
    """
    undo: list[tuple[nn.Module, str, object]] = []

    def install(module: nn.Module, name: str, route: Route) -> None:
        replace(module, name, RoutedMethod(route, module, name, getattr(module, name)))

    def replace(module: nn.Module, name: str, routed: RoutedMethod) -> None:
        undo.append((module, name, vars(module).get(name)))
        vars(module)[name] = routed

    routes.route_libraries()
    for module in model.modules():
        if next(module.parameters(), None) is None:
            continue
        # If the user compiled the module, a call compiles its blocks in its place.
        call = _torch.uncompiled_call(module) if options_of(module) else _torch.module_call(module)
        replace(module, _torch.CALL_SLOT, RoutedMethod(route, module, "forward", call))
        install(module, "_apply", convert)
        install(module, "__getstate__", functools.partial(_plain_state, pause))
        install(module, "__reduce_ex__", copying)
        install(module, "state_dict", functools.partial(writer.state_dict, pause))
        install(module, "_load_from_state_dict", functools.partial(_on_shards, pause))
        for name in _method_names(type(module)):  # type: ignore[arg-type]
            install(module, name, routes.save if routes.is_saving_method(module, name) else route)

    def remove() -> None:
        for module, name, before in undo:
            if isinstance(vars(module).get(name), RoutedMethod):
                del vars(module)[name]
                if before is not None:
                    vars(module)[name] = before

    return remove


def routed_methods(module: nn.Module) -> list[tuple[str, Callable[..., object] | None]]:
    """The names of a module's wrapped methods, each with the patch that the wrapper covers, if the module had one."""
    methods = ((name, vars(module).get(name)) for name in _method_names(type(module)))  # type: ignore[arg-type]
    return [
        (name, method.__wrapped__ if method._is_patch else None)
        for name, method in methods
        if type(method) is RoutedMethod
    ]


@functools.cache
def _method_names(cls: type) -> list[str]:
    """The public methods that a class adds to those of `nn.Module`, and `forward`."""
    names = (name for name in dir(cls) if name not in _OF_EVERY_MODULE and not name.startswith("_"))
    return [name for name in names if isinstance(inspect.getattr_static(cls, name), types.FunctionType)]


def _bound(cls: type, name: str, module: nn.Module) -> types.MethodType:
    return types.MethodType(getattr(cls, name), module)


def _on_shards(
    pause: Callable[[], None], module: nn.Module, _: str, method: Func, args: Args, kwargs: Kwargs
) -> object:
    """The route of loading state, which must see shards and not handles."""
    pause()
    return method(*args, **kwargs)


def _plain_state(
    pause: Callable[[], None], module: nn.Module, _: str, get_state: Func, args: Args, kwargs: Kwargs
) -> object:
    """The route of `__getstate__`. It strips the wrappers, so a pickled or copied module holds nothing of ours."""
    pause()
    state = get_state()
    if not isinstance(state, dict):
        return state
    plain = {}
    for name, value in state.items():
        while isinstance(value, RoutedMethod) and value._is_patch:
            value = value.__wrapped__
        if not isinstance(value, RoutedMethod):
            plain[name] = value
    return plain
