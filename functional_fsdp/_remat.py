"""Activation checkpointing of a model's blocks, for the length of a call, without editing the model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from . import _internals
from ._units import find_blocks

Choice = bool | Literal["selective"]
Remat = Choice | Callable[[str, nn.Module], Choice]
COSTLY = ("mm", "addmm", "bmm", "convolution", "_scaled_dot_product")


def rematerializing(model: nn.Module, remat: Remat) -> Callable[[], contextlib.AbstractContextManager[None]]:
    if callable(remat):
        choices = {module: remat(name, module) for name, module in model.named_modules()}
    else:
        choices = dict.fromkeys(find_blocks(model), remat)
    for choice in (*choices.values(), *([] if callable(remat) else [remat])):
        if choice not in (True, False, None, "selective"):
            raise ValueError(f'remat must be True, False, "selective" or a function that returns those, not {choice!r}')
    if not (chosen := {module: choice for module, choice in choices.items() if choice}):
        raise ValueError("remat found no block. Choose modules with a function: remat=lambda name, module: ...")
    return functools.partial(_wrapped, chosen)


@contextlib.contextmanager
def _wrapped(chosen: dict[nn.Module, Any]) -> Iterator[None]:
    """Also runs in backward, since a checkpoint further out must recompute through the same wrappers."""
    with contextlib.ExitStack() as undo:
        for module, choice in chosen.items():
            attributes, call = vars(module), _internals.module_call(module)
            if getattr(call, "func", None) is _checkpointed:
                continue
            if _internals.CALL_SLOT in attributes:
                undo.callback(attributes.__setitem__, _internals.CALL_SLOT, attributes[_internals.CALL_SLOT])
            else:
                undo.callback(attributes.pop, _internals.CALL_SLOT)
            attributes[_internals.CALL_SLOT] = functools.partial(_checkpointed, module, call, choice)
        yield


def _checkpointed(module: nn.Module, call: Callable[..., Any], choice: Choice, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return call(*args, **kwargs)
    tables = [_internals.tables(inner)[1] for inner in module.modules()]
    before = [(table, name, buffer.clone()) for table in tables for name, buffer in table.items() if buffer is not None]

    def contexts() -> tuple[Any, Any]:
        first, again = (contextlib.nullcontext(),) * 2
        if choice == "selective":
            first, again = create_selective_checkpoint_contexts(_keep_costly)
        return first, _Replay(before, again)

    return checkpoint(functools.partial(call, **kwargs), *args, use_reentrant=False, context_fn=contexts)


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
