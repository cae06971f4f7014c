"""Activation checkpointing of a model's blocks, for the length of a call, without editing the model."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from functional_fsdp import _torch
from functional_fsdp._gather.options import Remat, RematChoice
from functional_fsdp._layout.units import find_blocks

# By words of an operator's name, which covers grouped, scaled and quantised products, and other libraries' too.
COSTLY = re.compile(r"(^|_)((add|badd)?b?mm|matmul|convolution|scaled_dot_product|attention_forward)(_|\.|$)")
# Under saved-tensor hooks, PyTorch 2.16 must be told whether they see what a selective checkpoint keeps.
AS_BEFORE: Any = dict.fromkeys({"respect_saved_tensors_hooks"} & inspect.signature(checkpoint).parameters.keys(), False)
LAZY_BYTES = 2**16


def choose(model: nn.Module, remat: Remat) -> dict[nn.Module, RematChoice]:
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
    chosen: dict[nn.Module, RematChoice] = {module: choice for module, choice in choices.items() if choice}
    if not chosen:
        raise ValueError("remat found no block. Choose modules with a function: remat=lambda name, module: ...")
    return chosen


def selective_contexts() -> tuple[Any, Any]:
    contexts: tuple[Any, Any] = create_selective_checkpoint_contexts(_keep_costly)
    return contexts


def checkpointed(module: nn.Module, choice: RematChoice, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return call(*args, **kwargs)
    contexts = replaying([module], choice)
    count = len(args)  # The closure must not keep the arguments, which an outer checkpoint may drop.

    def run(*given: Any) -> Any:
        return call(*given[:count], **kwargs)

    return checkpoint(run, *args, *on_the_gpu(), use_reentrant=False, context_fn=contexts, **AS_BEFORE)


def replaying(modules: Iterable[nn.Module], choice: RematChoice = True, is_lazy: bool = False) -> Callable[[], Any]:
    """A `context_fn` for a region that is about to run, and may use the buffers of these modules.

    If it probably leaves most of them alone, `is_lazy` spares the large ones a copy until they are written to.
    """
    tables = {id(table): table for module in modules for it in module.modules() if (table := _torch.tables(it)[1])}
    slots = [(table, name) for table in tables.values() for name, buffer in table.items() if buffer is not None]
    copies = _copies([table[name] for table, name in slots], is_lazy)

    def contexts() -> tuple[Any, Any]:
        first, again = selective_contexts() if choice == "selective" else (contextlib.nullcontext(),) * 2
        return first, _Replay(slots, copies, again)

    return contexts


def on_the_gpu() -> list[torch.Tensor]:
    """An extra argument for `checkpoint`, which restores the generator only of a device that an argument is on."""
    return [torch.empty(0, device="cuda")] if torch.cuda.is_initialized() else []


class _Replay:
    """The block recomputes with its buffers as they were, and its writes to them count once."""

    def __init__(self, slots: list[tuple[Any, str]], buffers: list[torch.Tensor], inner: Any) -> None:
        self._slots = slots
        self._buffers = buffers
        self._inner = inner
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        for (table, name), copy in zip(self._slots, _copies(self._buffers), strict=True):
            self._undo.callback(table.__setitem__, name, table[name])
            table[name] = copy
        self._undo.enter_context(self._inner)

    def __exit__(self, *error: Any) -> None:
        self._undo.__exit__(*error)


def _copies(buffers: list[torch.Tensor], is_lazy: bool = False) -> list[torch.Tensor]:
    """A buffer that several modules share stays one."""
    distinct = {id(buffer): buffer for buffer in buffers}
    copies = {
        key: _torch.lazy_clone(it) if is_lazy and it.numel() * it.element_size() >= LAZY_BYTES else it.clone()
        for key, it in distinct.items()
    }
    return [copies[id(buffer)] for buffer in buffers]


def _keep_costly(ctx: object, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """An operator that writes, such as `addmm_`, must run again: the kept result would not reach its argument."""
    is_kept = COSTLY.search(op.__name__) and not (hasattr(op, "overloadpacket") and _torch.written_arguments(op))
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE
