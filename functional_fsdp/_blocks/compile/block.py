"""Runs a module as compiled code where it can, and eagerly on its handles where it cannot.

A module is compiled whole or not at all. So Python only ever sees handles, and what a graph does to the plain weights
that it gets is known before it runs. Each compilation gives a *variant*, which runs for as long as its guards hold.
"""

import dataclasses
import logging
import weakref
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn

from functional_fsdp._gather.call_state import CallState
from functional_fsdp._gather.options import RematChoice
from functional_fsdp._handle.full_precision import TrackedTensor
from functional_fsdp._handle.guards import STALE, before_use
from functional_fsdp._torch.compiler import dynamo
from functional_fsdp._torch.compiler.compiled_modules import CompileOptions
from functional_fsdp._torch.typedefs import Func
from functional_fsdp._tracing import grad_tape

from .plain_weights import PlainWeights
from .trace import MISS, NotCompilable, Variant, compile_and_run

_log = logging.getLogger("functional_fsdp")


@dataclasses.dataclass
class SharedVariants:
    """The variants that all modules of one structure share, for one signature."""

    options: CompileOptions
    name: str = dataclasses.field(default_factory=dynamo.fresh_name)
    variants: list[Variant] = dataclasses.field(default_factory=list)
    is_refused: bool = False  # A trace failed, or showed something that compiled code would get wrong.
    is_full: bool = False  # It reached the limit on recompilations.


@dataclasses.dataclass
class ModuleVariants:
    """Those that one module has used. The list only grows at the end, so a checkpoint recomputes with the same code."""

    variants: list[Variant] = dataclasses.field(default_factory=list)
    compilations: int = 0
    is_closed: bool = False  # It gets no more.


class CompileCache:
    """What the compiled blocks of one model share."""

    def __init__(self) -> None:
        self._variants: dict[Hashable, list[SharedVariants]] = {}
        self._higher_order_calls: weakref.WeakSet[CallState] = weakref.WeakSet()

    def variants_for(self, key: Hashable, options: CompileOptions) -> SharedVariants:
        candidates = self._variants.setdefault(key, [])  # Options cannot be hashed.
        for shared in candidates:
            if shared.options == options:
                return shared
        candidates.append(SharedVariants(options))
        return candidates[-1]

    def is_higher_order(self, call: CallState) -> bool:
        """Whether the call runs, or ran, under a derivative of a derivative, which compiled code does not have."""
        tapes = grad_tape.running
        if call.is_running and tapes and (len(tapes) > 1 or tapes[0].name == "jvp"):
            self._higher_order_calls.add(call)  # Its recomputations must be eager too.
        return call in self._higher_order_calls


class CompiledBlock:
    """The wrapper around one module that finds or compiles a variant for each run."""

    def __init__(
        self,
        module: nn.Module,
        remat: RematChoice,
        options: CompileOptions,
        cache: CompileCache,
        compile_parts: Callable[[], None] | None,
    ) -> None:
        """`compile_parts` is for a module that cannot be compiled whole. Without it, another block is next in line."""
        self._module = module
        self._remat = remat
        self._options = options
        self._cache = cache
        self._compile_parts = compile_parts
        self._variants: dict[Hashable, ModuleVariants] = {}  # By signature.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, eager: Func, /, *args: object, **kwargs: object) -> object:
        is_grad_enabled = torch.is_grad_enabled()
        if dynamo.needs_eager() or (self._remat and not is_grad_enabled):
            return eager(*args, **kwargs)
        weights = PlainWeights(self._module, args, kwargs)
        if not weights.handle_slots:
            return eager(*args, **kwargs)
        call = weights.first_handle._source.call
        if not self._may_compile(call, weights):
            return eager(*args, **kwargs)
        types = (Tensor if type(arg) is TrackedTensor else type(arg) for arg in (*args, *kwargs.values()))
        signature = (is_grad_enabled, self._module.training, weights.hooks, weights.buffer_signature(), *types)
        own = self._variants.get(signature) or self._variants.setdefault(signature, ModuleVariants())
        if own.is_closed and not own.variants:
            return eager(*args, **kwargs)
        shared = None
        try:
            weights.install(call)
            for variant in own.variants:
                result = variant(self._module, weights.args, weights.kwargs)
                if result is not MISS:
                    return result
            if not own.is_closed:
                shared = self._shared_variants(weights, signature)
                result = self._find_or_compile(shared, own, weights, call.is_mixed)
                if result is not MISS:
                    return result
        finally:
            weights.restore()
        if shared and shared.is_refused and self._compile_parts:
            self._compile_parts()
        try:
            return eager(*args, **kwargs)
        except Exception:
            if shared:  # The trace may have failed for the same reason, which the next call need not have.
                shared.is_refused = False
                own.is_closed = False
            raise

    def _may_compile(self, call: CallState, weights: PlainWeights) -> bool:
        # One handle is enough to ask, since `can_install` makes sure that all are of this call.
        if before_use(weights.first_handle) is STALE or self._cache.is_higher_order(call):
            return False
        bound = call.model.bound
        if bound is None or bound.call is not call or not weights.can_install(call):
            return False
        if call.model.owner is None:
            return True
        if call.is_running:  # Where these two are False, the owner starts a new call.
            return bool(call.may_differentiate or not torch.is_grad_enabled())
        return bool(bound.is_recomputing())

    def _shared_variants(self, weights: PlainWeights, signature: Hashable) -> SharedVariants:
        shapes = (handle._view.geometry for holder, _, handle in weights.handle_slots if holder is not weights.args)
        key = (*map(type, weights.modules), *shapes, self._remat, signature)
        return self._cache.variants_for(key, self._options)

    def _find_or_compile(
        self, shared: SharedVariants, own: ModuleVariants, weights: PlainWeights, is_mixed: bool
    ) -> object:
        """Runs another module's variant, or else a new one. Returns `MISS` if the module must run eagerly."""
        for variant in [variant for variant in shared.variants if variant not in own.variants]:
            own.variants.append(variant)  # First, since a checkpoint may stop the run early.
            result = variant(self._module, weights.args, weights.kwargs)
            if result is not MISS:
                return result
            own.variants.pop()
        name = type(self._module).__name__
        limit = self._options.get("recompile_limit") or dynamo.recompile_limit()
        if own.compilations >= limit and not shared.is_full:
            shared.is_full = True
            _log.warning(f"{name} was compiled {limit} times, and runs eagerly where it would need more.")
        if shared.is_full or shared.is_refused:
            own.is_closed = True
            return MISS

        def keep(variant: Variant) -> None:
            shared.variants.append(variant)
            own.variants.append(variant)
            own.compilations += 1

        try:
            return compile_and_run(self._module, weights, self._remat, is_mixed, shared.name, self._options, keep)
        except NotCompilable as refusal:
            if self._compile_parts and self._options.get("fullgraph"):
                raise RuntimeError(f"{name} cannot be compiled whole, as fullgraph asks: {refusal}") from refusal
            if self._compile_parts:
                _log.warning(f"{name} runs eagerly, and the modules in it are compiled if they can be: {refusal}")
            shared.is_refused = True
            own.is_closed = True
            return MISS
