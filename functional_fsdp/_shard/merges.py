"""Tells when a module has merged an adapter into its own weight, or has taken one out again.

The weight cannot tell. It may be on the meta device, the model's own adapter is often still zero, and a program is
free to train or to reload the model's own weights. So this looks at what makes the module run in another way.
"""

import contextlib
import dis
import functools
import inspect
import re
import weakref
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from functional_fsdp import _torch
from functional_fsdp._storage._internals import stand_in
from functional_fsdp._torch.arguments import written_by

from .tree_changes import memory_of

FLAG = re.compile(r"(^|_)(merged|folded)(_|$)")  # As in loralib's `merged`, and peft's `merged_adapters`.
METHOD = re.compile(r"(^|_)(un)?(merge|fuse|fold)(_|$)")


class Switches:
    """The attributes that a merge changes, and the mode of each module that has a `train` or an `eval` of its own."""

    def __init__(self, model: nn.Module) -> None:
        self._watched = [
            (weakref.ref(module), path, name) for path, module in model.named_modules() for name in _switches_of(module)
        ]
        self._writes: dict[int, bool] = {}  # For each mode that has changed so far.

    def read(self) -> list[Any]:
        return [_position(getattr(module(), name, None)) for module, _, name in self._watched]

    def merges_since(self, before: list[Any]) -> list[str]:
        """The switches that have been flipped together with a write to a weight."""
        if (now := self.read()) == before:
            return []
        flipped = [at for at, (old, new) in enumerate(zip(before, now, strict=True)) if old != new]
        return [".".join(self._watched[at][1:]).lstrip(".") for at in flipped if self._merges(at)]

    def _merges(self, at: int) -> bool:
        reference, _, name = self._watched[at]
        if name != "training":
            return True
        if at not in self._writes:
            self._writes[at] = (module := reference()) is not None and _mode_writes_weights(module)
        return self._writes[at]


def _switches_of(module: nn.Module) -> list[str]:
    cls = type(module)
    names = dict.fromkeys([*_flags_of(cls), *filter(_is_flag, vars(module))])  # type: ignore[arg-type]
    flags = [name for name in names if isinstance(inspect.getattr_static(module, name, None), bool | list | set)]
    flags += [name for name in _set_by_merges(cls) if name not in flags]  # type: ignore[arg-type]
    return flags + ["training"] * (cls.train is not nn.Module.train or cls.eval is not nn.Module.eval)


def _position(value: object) -> object:
    """Of a tensor or a child, which a merge may delete, only the presence counts."""
    if value is None or isinstance(value, int | float | str):
        return value
    return [_position(item) for item in value] if isinstance(value, list | set) else True


@functools.lru_cache(256)
def _set_by_merges(cls: type) -> list[str]:
    """The attributes that a method such as `fuse_lora` assigns or deletes, if it names a weight."""
    methods = (inspect.unwrap(inspect.getattr_static(cls, name, None)) for name in dir(cls) if METHOD.search(name))
    codes = [it.__code__ for it in methods if inspect.isfunction(it) and "weight" in it.__code__.co_names]
    lines = (line for code in codes for line in dis.get_instructions(code))
    return sorted({line.argval for line in lines if line.opname in ("STORE_ATTR", "DELETE_ATTR")})


@functools.lru_cache(256)
def _flags_of(cls: type) -> list[str]:
    return list(filter(_is_flag, dir(cls)))


@functools.lru_cache(4096)
def _is_flag(name: str) -> bool:
    return FLAG.search(name) is not None


def _mode_writes_weights(module: nn.Module) -> bool:
    """Switches a twin on the meta device to the other mode and back. Its children answer for themselves."""
    with _torch.plain_mode():
        twin = stand_in(module)
    for inner in twin.modules():
        vars(inner).pop("eval", None)  # A patch would be bound to the real module.
        vars(inner)["train"] = lambda mode=True: None
    del vars(twin)["train"]
    memories = list(map(memory_of, twin.parameters()))
    watchdog = _Writes(memories)
    for switch in (twin.eval, twin.train) if module.training else (twin.train, twin.eval):
        # Code that needs real values fails here, and then only what it did before that is known.
        with contextlib.suppress(Exception), torch.no_grad(), watchdog:
            switch()
    return watchdog.saw_one or memories != list(map(memory_of, twin.parameters()))


class _Writes(TorchFunctionMode):
    def __init__(self, memories: list[Any]) -> None:
        super().__init__()
        self._memories = memories
        self.saw_one = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_one |= any(memory_of(tensor) in self._memories for tensor in written_by(func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))
