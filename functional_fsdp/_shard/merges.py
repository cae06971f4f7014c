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

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from functional_fsdp import _torch
from functional_fsdp._storage.meta_model import meta_copy
from functional_fsdp._torch.arguments import written_by
from functional_fsdp._torch.typedefs import Args, Func, Kwargs, Types

from .tree_changes import memory_of

FLAG = re.compile(r"(^|_)(merged|folded)(_|$)")  # As in loralib's `merged`, and peft's `merged_adapters`.
METHOD = re.compile(r"(^|_)(un)?(merge|fuse|fold)(_|$)")


class MergeDetector:
    """Watches the attributes that a merge changes, and the mode of each module with its own `train` or `eval`."""

    def __init__(self, model: nn.Module) -> None:
        self._watched = [
            (weakref.ref(module), path, name)
            for path, module in model.named_modules()
            for name in _attributes_to_watch(module)
        ]
        self._mode_writes: dict[int, bool] = {}  # Whether switching a module's mode writes, once it has switched.

    def read(self) -> list[object]:
        """The present value of each watched attribute, for a later `merges_since`."""
        return [_comparable(getattr(module(), name, None)) for module, _, name in self._watched]

    def merges_since(self, before: list[object]) -> list[str]:
        """The dotted names of the attributes that have changed in a way that goes with a write to a weight."""
        if (now := self.read()) == before:
            return []
        changed = [index for index, (old, new) in enumerate(zip(before, now, strict=True)) if old != new]
        return [".".join(self._watched[index][1:]).lstrip(".") for index in changed if self._is_merge(index)]

    def _is_merge(self, index: int) -> bool:
        reference, _, name = self._watched[index]
        if name != "training":
            return True
        if index not in self._mode_writes:
            module = reference()
            self._mode_writes[index] = module is not None and _mode_writes_weights(module)
        return self._mode_writes[index]


def _attributes_to_watch(module: nn.Module) -> list[str]:
    """The names of a module's attributes whose change may mean a merge."""
    cls = type(module)
    names = dict.fromkeys([*_flags_of(cls), *filter(_is_flag, vars(module))])  # type: ignore[arg-type]
    flags = [name for name in names if isinstance(inspect.getattr_static(module, name, None), bool | list | set)]
    flags += [name for name in _set_by_merges(cls) if name not in flags]  # type: ignore[arg-type]
    if cls.train is not nn.Module.train or cls.eval is not nn.Module.eval:
        flags.append("training")
    return flags


def _comparable(value: object) -> object:
    """A copy of an attribute to compare later.

    Of a tensor or a child, which a merge may delete, only that it exists.
    """
    if value is None or isinstance(value, int | float | str):
        return value
    return [_comparable(item) for item in value] if isinstance(value, list | set) else True


@functools.lru_cache(256)
def _set_by_merges(cls: type) -> list[str]:
    """The attributes that a method such as `fuse_lora` assigns or deletes, if it names a weight."""
    methods = (inspect.unwrap(inspect.getattr_static(cls, name, None)) for name in dir(cls) if METHOD.search(name))
    codes = [
        method.__code__ for method in methods if inspect.isfunction(method) and "weight" in method.__code__.co_names
    ]
    instructions = (instruction for code in codes for instruction in dis.get_instructions(code))
    return sorted(
        {instruction.argval for instruction in instructions if instruction.opname in ("STORE_ATTR", "DELETE_ATTR")}
    )


@functools.lru_cache(256)
def _flags_of(cls: type) -> list[str]:
    return list(filter(_is_flag, dir(cls)))


@functools.lru_cache(4096)
def _is_flag(name: str) -> bool:
    return FLAG.search(name) is not None


def _mode_writes_weights(module: nn.Module) -> bool:
    """Whether a module's own `train` or `eval` writes to its weights, as loralib's do.

    It switches a copy on the meta device to the other mode and back. The children are watched separately.
    """
    with _torch.plain_mode():
        copy = meta_copy(module)
    for inner in copy.modules():
        vars(inner).pop("eval", None)  # A patch would be bound to the real module.
        vars(inner)["train"] = lambda mode=True: None
    del vars(copy)["train"]
    memories: list[object] = list(map(memory_of, copy.parameters()))
    recorder = _WriteRecorder(memories)
    for switch in (copy.eval, copy.train) if module.training else (copy.train, copy.eval):
        # Code that needs real values fails here, and then only what it did before that is known.
        with contextlib.suppress(Exception), torch.no_grad(), recorder:
            switch()
    return recorder.saw_write or memories != list(map(memory_of, copy.parameters()))


class _WriteRecorder(TorchFunctionMode):
    """Notes whether any operation under it writes to one of these storages."""

    def __init__(self, memories: list[object]) -> None:
        super().__init__()
        self._memories = memories
        self.saw_write = False

    def __torch_function__(self, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> object:
        self.saw_write |= any(memory_of(tensor) in self._memories for tensor in written_by(func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))
