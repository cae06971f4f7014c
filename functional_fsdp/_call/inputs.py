"""Casts a call's floating arguments to the compute dtype, and passes the model's writes to them back to the caller.

The model gets the caller's own containers, which hold the casts for as long as it runs.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._handle import full_precision
from functional_fsdp._handle.source import merged
from functional_fsdp._layout.leaves import byte_range, share_an_element
from functional_fsdp._torch.typedefs import Args, Kwargs

from .containers import Replacement, TensorReplacer, entries_of
from .slots import BoundCall


class CastArgument:
    """The tensor that the caller has `given`, and the cast of it that is `seen` by the model."""

    def __init__(self, given: Tensor, dtype: torch.dtype) -> None:
        is_grad_enabled = torch.is_grad_enabled()
        # An inference tensor would not count the writes to it.
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            self.seen = given.to(dtype)
        self.given = given
        self._version = _torch.version(self.seen)
        self._node = self.seen.grad_fn
        self.exact = None
        if given.layout is torch.strided and not given.is_nested and not _torch.is_transformed(self.seen):
            self.exact = full_precision.ExactValue(self.seen, dtype, None, argument=given)
            full_precision.start_tracking(self.seen, self.exact)

    def is_written(self) -> bool:
        return self._has_new_version() or (self.exact is not None and self.exact.is_written)

    def may_be_written(self) -> bool:
        return self.is_written() or (self.exact is not None and self.exact.is_exposed)

    def write_back(self) -> None:
        """Copies what the model wrote into the caller's tensor, whose other elements keep their precision."""
        given = self.given
        seen = self.seen
        exact = self.exact
        if exact is None:
            given.copy_(seen)
        elif not seen.is_set_to(exact.rounded):  # Its data was replaced, or its shape was changed.
            is_alike = seen.shape == given.shape
            given.data = merged(seen.detach(), given.detach()) if is_alike else seen.detach().to(given.dtype)
        else:
            values = merged(seen.detach(), exact.stored_view(seen))
            if seen.grad_fn is not self._node and not (given.is_leaf and given.requires_grad):  # Autograd saw it.
                with torch.enable_grad():
                    given.copy_(full_precision.with_values(seen, values))
            elif self._has_new_version():
                given.detach().copy_(values)
            elif 0 not in given.stride():  # A kernel that had its pointer may only have read it.
                given.data.copy_(values)

    def _has_new_version(self) -> bool:
        return _torch.version(self.seen) != self._version


@contextlib.contextmanager
def cast_inputs(
    args: Args, kwargs: Kwargs, dtype: torch.dtype | None, binding: BoundCall | None
) -> Iterator[tuple[Args, Kwargs]]:
    """Yields the arguments that the model gets. If it returns without an error, its writes reach the caller's."""
    if dtype is None:
        yield args, kwargs
        return
    casts: list[CastArgument] = []

    def cast(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or not tensor.is_floating_point() or tensor.dtype == dtype:
            return tensor
        casts.append(CastArgument(tensor, dtype))
        return casts[-1].seen

    replacer = TensorReplacer(cast)
    try:
        yield [replacer.visit(arg) for arg in args], {name: replacer.visit(arg) for name, arg in kwargs.items()}
    finally:
        if casts:
            full_precision.stop_tracking_all({argument.exact for argument in casts})
        if replacer.replacements:
            inverse = replacer.inverse()
            containers = [replacement.container for replacement in replacer.replacements]
            for value in (*args, *kwargs.values(), *containers):
                inverse.visit(value)
            if binding is not None and binding.call.may_differentiate:
                binding.enter_when_rebound(functools.partial(_casts_put_back, inverse.replacements))
    written = [argument for argument in casts if argument.may_be_written()]
    _refuse_overlaps(written, casts)
    for argument in written:
        with torch.inference_mode(argument.given.is_inference()):
            argument.write_back()


@contextlib.contextmanager
def _casts_put_back(removals: list[Replacement]) -> Iterator[None]:
    """Puts the casts into the caller's containers again, where a checkpoint that recomputes must find them."""
    with contextlib.ExitStack() as undo:
        contents = {
            id(removal.container): {setter: dict(entries) for entries, setter in entries_of(removal.container)}
            for removal in removals
        }
        for container, setter, key, cast in removals:
            current = contents[id(container)][setter]
            if key in current:
                undo.callback(setter, container, key, current[key])
                setter(container, key, cast)
        yield


def _refuse_overlaps(written: list[CastArgument], casts: list[CastArgument]) -> None:
    for first, second in itertools.product(written, casts):
        if first is second or not (first.exact and second.exact):
            continue
        if first.is_written() and _overlap(first.given, second.given):
            raise RuntimeError(
                f"the call wrote to an argument of shape {tuple(first.given.shape)} that shares its memory with "
                "another one, and compute_dtype cast each on its own. Pass the tensor once, or cast it before the call."
            )


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have an element in common."""
    if first.untyped_storage() is not second.untyped_storage() or not (first.numel() and second.numel()):
        return False
    start, end = byte_range(first)
    low, high = byte_range(second)
    if end <= low or high <= start:
        return False
    return share_an_element(first, second)  # Keys and values that are slices of one tensor may be interleaved.
