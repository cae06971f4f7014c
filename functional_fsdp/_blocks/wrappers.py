"""What a call puts around the model's blocks, and takes off again: checkpoints, and compiled code."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from functional_fsdp import _releases, _torch
from functional_fsdp._gather.options import Compile, Remat, RematChoice

from .compile.options import CompileOptions, choose, compiled_by_user, parts_of, unwrapped
from .remat import checkpointed
from .remat import choose as choose_remat

_ABSENT = object()


def wrapping(model: nn.Module, remat: Remat, compile: Compile) -> Callable[[], contextlib.AbstractContextManager[None]]:
    remats = choose_remat(model, remat)
    users = compiled_by_user(model)
    compiled = choose(model, compile, users)
    return Wrappers(remats, compiled, list(users)).installed if remats or compiled else contextlib.nullcontext


class Wrappers:
    def __init__(
        self, remats: dict[nn.Module, RematChoice], compiled: dict[nn.Module, CompileOptions], users: list[nn.Module]
    ) -> None:
        """`users` are the modules that the user compiled. That code would meet handles, so it is set aside."""
        self._remats = remats
        self._users = users
        self._layers: dict[nn.Module, list[Callable[..., Any]]] = {  # Innermost first. Each takes the one inside it.
            module: [functools.partial(checkpointed, module, choice)] for module, choice in remats.items()
        }
        self._compiled: set[nn.Module] = set()
        self._kinds: dict[Any, Any] = {}
        self._depth = 0
        self._undo: list[tuple[dict[str, Any], str, Any]] = []
        for module, options in compiled.items():
            self._compile(module, options)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Also runs in backward, since a checkpoint further out must recompute through the same wrappers."""
        self._depth += 1
        try:
            if self._depth == 1:
                for module in self._users:
                    self._put(module, *_uncompiled(module))
                for module, layers in self._layers.items():
                    self._wrap(module, layers)
            yield
        finally:
            self._depth -= 1
            while self._undo and not self._depth:
                attributes, name, before = self._undo.pop()
                if before is _ABSENT:
                    attributes.pop(name, None)
                else:
                    attributes[name] = before

    def _compile(self, module: nn.Module, options: CompileOptions) -> None:
        _releases.require(compiler=True)
        from .compile.block import Block  # It imports the compiler, which takes seconds.

        if module in self._compiled:
            return
        self._compiled.add(module)
        split = functools.partial(self._split, module, options)
        if any(inner in self._remats for inner in module.modules() if inner is not module):
            return split()
        layers = [Block(module, False, options, self._kinds, split).run]
        if choice := self._remats.get(module):  # The checkpoint is compiled too if it can be, else it stays outside.
            layers += [*self._layers[module], Block(module, choice, options, self._kinds, None).run]
        self._layers[module] = layers
        if self._depth:
            self._wrap(module, layers)

    def _split(self, module: nn.Module, options: CompileOptions) -> None:
        for part in parts_of(module):
            self._compile(part, options)

    def _wrap(self, module: nn.Module, layers: list[Callable[..., Any]]) -> None:
        call = _torch.module_call(module)
        for layer in layers:
            call = functools.partial(layer, call)
        self._put(module, _torch.CALL_SLOT, call)

    def _put(self, module: nn.Module, name: str, value: Any) -> None:
        attributes = vars(module)
        self._undo.append((attributes, name, attributes.get(name, _ABSENT)))
        attributes[name] = value


def _uncompiled(module: nn.Module) -> tuple[str, Any]:
    inner = unwrapped(module)
    return (_torch.CALL_SLOT, None) if inner is module else ("forward", inner.__call__)
