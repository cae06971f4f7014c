"""Python's frames, and keeping `torch.compile` out of them without loading the compiler."""

import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..typedefs import _C, Func

F = TypeVar("F", bound=Func)


def never_compiled(function: F, nor_its_callees: bool = True) -> F:
    """Keeps `torch.compile` out of a function. `torch.compiler.disable` takes seconds to load."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    callees = skip if nor_its_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, callees))
    return function


def leave_frame_uncompiled(reason: str) -> None:
    """If `torch.compile` is tracing, makes it run the function as it is."""
    if torch._guards.TracingContext.try_get() is not None:
        raise importlib.import_module("torch._dynamo.exc").SkipFrame(reason)


def let_compiled_code_take(cls: type[Tensor]) -> bool:
    """A compiled function's first run checks its operators under a mode that refuses all but a few exact types."""
    wrappers: Any = importlib.import_module("torch._functorch._aot_autograd.runtime_wrappers")
    if cls not in getattr(wrappers, "HANDLED_TYPES", (cls,)):
        wrappers.HANDLED_TYPES = (*wrappers.HANDLED_TYPES, cls)
    return True


# A trace then runs it, and leaves it out of the graph. `assume_constant_result` takes seconds to load.
let_compiled_code_take._dynamo_marked_constant = True  # type: ignore[attr-defined]


def callers() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def frame_of(thread: int) -> types.FrameType | None:
    return sys._current_frames().get(thread)
