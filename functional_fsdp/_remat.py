"""Activation checkpointing of a model's blocks, for the length of a call, without editing the model."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from . import _internals
from ._units import find_blocks

Choice = bool | Literal["selective"]
Remat = Choice | Callable[[str, nn.Module], Choice]
COSTLY = ("mm", "addmm", "bmm", "convolution", "_scaled_dot_product")


def choose(model: nn.Module, remat: Remat) -> dict[nn.Module, Choice]:
    """The modules to checkpoint, and how."""
    if remat is False:
        return {}
    if callable(remat):
        choices = {module: remat(name, module) for name, module in model.named_modules()}
    else:
        choices = dict.fromkeys(find_blocks(model), remat)
    for choice in (*choices.values(), *([] if callable(remat) else [remat])):
        if choice not in (True, False, None, "selective"):
            raise ValueError(f'remat must be True, False, "selective" or a function that returns those, not {choice!r}')
    chosen: dict[nn.Module, Choice] = {module: choice for module, choice in choices.items() if choice}
    if not chosen:
        raise ValueError("remat found no block. Choose modules with a function: remat=lambda name, module: ...")
    return chosen


def selective_contexts() -> tuple[Any, Any]:
    contexts: tuple[Any, Any] = create_selective_checkpoint_contexts(_keep_costly)
    return contexts


def checkpointed(module: nn.Module, choice: Choice, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return call(*args, **kwargs)
    tables = [_internals.tables(inner)[1] for inner in module.modules()]
    before = [(table, name, buffer.clone()) for table in tables for name, buffer in table.items() if buffer is not None]

    def contexts() -> tuple[Any, Any]:
        first, again = (contextlib.nullcontext(),) * 2
        if choice == "selective":
            first, again = selective_contexts()
        return first, _Replay(before, again)

    count = len(args)  # The closure must not keep the arguments, which an outer checkpoint may drop.

    def run(*given: Any) -> Any:
        return call(*given[:count], **kwargs)

    return checkpoint(run, *args, *on_the_gpu(), use_reentrant=False, context_fn=contexts)


def on_the_gpu() -> list[torch.Tensor]:
    """An extra argument for `checkpoint`, which restores the generator only of a device that an argument is on."""
    return [torch.empty(0, device="cuda")] if torch.cuda.is_initialized() else []


class _Replay:
    """The block recomputes with its buffers as they were, and its writes to them count once."""

    def __init__(self, buffers: list[tuple[Any, str, torch.Tensor]], inner: Any) -> None:
        self._buffers, self._inner, self._undo = buffers, inner, contextlib.ExitStack()

    def __enter__(self) -> None:
        for table, name, buffer in self._buffers:
            self._undo.callback(table.__setitem__, name, table[name])
            table[name] = buffer.clone()
        self._undo.enter_context(self._inner)

    def __exit__(self, *error: Any) -> None:
        self._undo.__exit__(*error)


def _keep_costly(ctx: object, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if op.__name__.startswith(COSTLY) else CheckpointPolicy.PREFER_RECOMPUTE
