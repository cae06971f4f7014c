"""Runs a module as compiled code where it can, and on its handles where it cannot.

A module is compiled whole or not at all. So Python only ever sees handles, and what a graph does to the plain weights
that it gets is known before it runs.
"""

import dataclasses
import logging
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from functional_fsdp._gather.call_state import CallState
from functional_fsdp._gather.options import RematChoice
from functional_fsdp._handle.full_precision import Followed
from functional_fsdp._handle.guards import Standing, before_use
from functional_fsdp._torch import dynamo
from functional_fsdp._tracing import grad_tape

from .options import CompileOptions
from .plain_weights import Loan
from .trace import MISS, Refused, Variant, compile_and_run

_log = logging.getLogger("functional_fsdp")
_nested: weakref.WeakSet[CallState] = weakref.WeakSet()  # Calls under a derivative of a derivative.


@dataclasses.dataclass
class Kind:
    """What the modules of one structure share, in one situation."""

    options: CompileOptions
    name: str = dataclasses.field(default_factory=dynamo.fresh_name)
    variants: list[Variant] = dataclasses.field(default_factory=list)
    is_refused: bool = False
    is_full: bool = False  # It kept recompiling.


@dataclasses.dataclass
class History:
    """One module's, in one situation. It only grows at the end, so a checkpoint recomputes with the same code."""

    variants: list[Variant] = dataclasses.field(default_factory=list)
    compilations: int = 0
    is_closed: bool = False


class Block:
    def __init__(
        self,
        module: nn.Module,
        remat: RematChoice,
        options: CompileOptions,
        kinds: dict[Hashable, list[Kind]],
        split: Callable[[], None] | None,
    ) -> None:
        """`split` has the module's parts compiled in its place. Without it, another `Block` is next in line."""
        self._module = module
        self._remat = remat
        self._options = options
        self._kinds = kinds
        self._split = split
        self._histories: dict[Hashable, History] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, eager: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_enabled = torch.is_grad_enabled()
        if dynamo.needs_eager() or (self._remat and not is_enabled):
            return eager(*args, **kwargs)
        loan = Loan(self._module, args, kwargs)
        if not loan.slots or not _may_compile(call := loan.slots[0][2]._source.call, loan):
            return eager(*args, **kwargs)
        given = (Tensor if type(it) is Followed else type(it) for it in (*args, *kwargs.values()))
        situation: Any = is_enabled, self._module.training, loan.hooks, loan.looseness(), *given
        history = self._histories.get(situation) or self._histories.setdefault(situation, History())
        if history.is_closed and not history.variants:
            return eager(*args, **kwargs)
        try:
            loan.open(call)
            for variant in history.variants:
                if (result := variant(self._module, loan.args, loan.kwargs)) is not MISS:
                    return result
            kind = None if history.is_closed else self._kind(loan, situation)
            if kind and (result := self._find_or_compile(kind, history, loan, call.is_mixed)) is not MISS:
                return result
        finally:
            loan.close()
        if kind and kind.is_refused and self._split:
            self._split()
        try:
            return eager(*args, **kwargs)
        except Exception:
            if kind:  # The trace may have failed for the same reason, which the next call need not have.
                kind.is_refused = history.is_closed = False
            raise

    def _find_or_compile(self, kind: Kind, history: History, loan: Loan, is_mixed: bool) -> Any:
        for variant in [variant for variant in kind.variants if variant not in history.variants]:
            history.variants.append(variant)  # First, since a checkpoint may stop the run early.
            if (result := variant(self._module, loan.args, loan.kwargs)) is not MISS:
                return result
            history.variants.pop()
        name = type(self._module).__name__
        limit = self._options.get("recompile_limit") or dynamo.recompile_limit()
        if history.compilations >= limit and not kind.is_full:
            kind.is_full = True
            _log.warning(f"{name} was compiled {limit} times, and runs eagerly where it would need more.")
        if kind.is_full or kind.is_refused:
            history.is_closed = True
            return MISS

        def keep(variant: Variant) -> None:
            kind.variants.append(variant)
            history.variants.append(variant)
            history.compilations += 1

        try:
            return compile_and_run(self._module, loan, self._remat, is_mixed, kind.name, self._options, keep)
        except Refused as refusal:
            if self._split and self._options.get("fullgraph"):
                raise RuntimeError(f"{name} cannot be compiled whole, as fullgraph asks: {refusal}") from refusal
            if self._split:
                _log.warning(f"{name} runs eagerly, and the modules in it are compiled if they can be: {refusal}")
            kind.is_refused = history.is_closed = True
            return MISS

    def _kind(self, loan: Loan, situation: Hashable) -> Kind:
        shapes = (handle._view.geometry for container, _, handle in loan.slots if container is not loan.args)
        kinds = self._kinds.setdefault((*map(type, loan.modules), *shapes, self._remat, situation), [])
        if (kind := next((kind for kind in kinds if kind.options == self._options), None)) is None:
            kinds.append(kind := Kind(self._options))
        return kind


def _may_compile(call: CallState, loan: Loan) -> bool:
    if before_use(loan.slots[0][2]) is Standing.STALE:  # `can_be_made` makes sure that all are of this call.
        return False
    tapes = grad_tape.running
    if call.is_running and tapes and (len(tapes) > 1 or tapes[0].name == "jvp"):
        _nested.add(call)
    bound = call.model.bound
    if bound is None or bound.call is not call or call in _nested or not loan.can_be_made(call):
        return False
    if call.model.owner is None:
        return True
    if call.is_running:  # In the other cases the owner starts a new call.
        return bool(call.may_differentiate or not torch.is_grad_enabled())
    return bool(bound.is_recomputing())
