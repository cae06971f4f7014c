"""Reads what `torch.compile` has done to a module, which has no public record, without loading the compiler."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..modules import CALL_SLOT, children

CompileOptions = dict[str, Any]  # Keyword arguments of `torch.compile`.


def options_of(module: nn.Module) -> CompileOptions | None:
    """The options that `module.compile()` or `torch.compile(module)` was given, or None if it is not compiled."""
    call = vars(module).get(CALL_SLOT)
    if inspect.isfunction(call) and hasattr(call, "_torchdynamo_orig_callable"):
        return options_in(inspect.getclosurevars(call).nonlocals.get("self"))
    return options_in(vars(module).get("dynamo_ctx"))


def options_in(context: object) -> CompileOptions | None:
    """The same from the compiler's context, which `torch.compile(module)` keeps as `dynamo_ctx`."""
    return options_for(getattr(context, "callback", None))


def options_for(compiler: object) -> CompileOptions | None:
    """The same from the callback that the compiler runs on each frame."""
    backend: Any = compiler
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return {"options": dict(backend.config), "dynamic": backend.dynamic}
    if isinstance(backend, torch._TorchCompileWrapper):
        return {"backend": backend.compiler_fn, "dynamic": backend.dynamic, **backend.kwargs}
    return None


compiler_in_force: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback  # None if there is none.


def unwrapped(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` was given. A trace of the wrapper would skip the wrapper's own hooks."""
    inner: nn.Module | None = children(module).get("_orig_mod")
    return module if inner is None or is_excluded(module) else inner


def has_own_forward(wrapper: nn.Module) -> bool:
    """Whether what `torch.compile(module)` returned still has the compiler's `forward`. A patch copies all but code."""
    code = getattr(wrapper.forward, "__code__", None)
    return code is not None and code.co_filename.startswith(os.path.dirname(torch._dynamo.__file__))


def is_excluded(module: nn.Module) -> bool:
    """Whether `torch.compiler.disable` was applied to the module or its `forward`."""
    return bool(getattr(type(module).forward, "_torchdynamo_disable", False)) or (
        "dynamo_ctx" in vars(module) and options_of(module) is None
    )


def mode_settings(mode: str) -> dict[str, object]:
    """Inductor's settings for a mode such as "max-autotune". This one loads the compiler."""
    from torch._inductor import list_mode_options

    return list_mode_options(mode)
