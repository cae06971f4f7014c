"""Where the handles of one weight, or of one cast of it, get their data."""

import zlib

import torch
from torch import Tensor

from functional_fsdp._comm.messages import Weight
from functional_fsdp._gather.call_state import CallState
from functional_fsdp._gather.write_detector import differs
from functional_fsdp._torch.views import View


class Source:
    """The gathered weight, until the call writes to it. From then on it is a copy that belongs to this rank.

    If the compute dtype rounds the weight, a write goes to a second copy in the stored dtype, which the first follows.
    """

    __slots__ = ("call", "cast", "copy", "exact", "is_read_only", "is_weight", "original", "weight")

    def __init__(self, call: CallState, weight: Weight, is_weight: bool = True) -> None:
        self.call = call
        self.weight = weight
        self.is_weight = is_weight
        self.is_read_only = False
        self.copy: Tensor | None = None
        self.exact: Tensor | None = None  # Where it does not round to the copy, the copy's bytes were written since.
        self.cast: tuple[Source, View, Tensor] | None = None  # Of what, and to which dtype and strides.
        self.original: Tensor | None = None  # The copy was only exposed, and had these values.

    def read(self) -> Tensor:
        if self.copy is not None:
            return self._own_copy()
        if self.cast is None:
            return self.call.weights.fetch(self.weight)
        source, view, meta = self.cast
        return laid_out(view.of(source.read()), meta)

    def write(self) -> Tensor:
        self._begin_write()
        return self._own_copy()

    def exact_dtype(self, view: View) -> torch.dtype | None:
        """What the view's dtype would be without mixed precision, if that would make its values more precise."""
        weight = self.weight
        dtype = view.meta.dtype
        if not weight.is_rounded or view.replays or not dtype.is_floating_point:
            return None
        return weight.stored if dtype == weight.meta.dtype else dtype

    def read_exact(self, view: View) -> Tensor:
        if self.exact_dtype(view) is None:
            return view.of(self.read())
        if self.copy is None:
            return view.of(self._unrounded())
        return merged(view.of(self._own_copy()), view.of(self._own_exact()))

    def write_exact(self, view: View) -> Tensor:
        """The caller writes to the result, and then copies that into the same view of `write()`."""
        self._begin_write()
        exact = view.of(self._own_exact())
        if self.copy is not None:
            return exact.copy_(self.read_exact(view))
        with self.call.stream.entered(), torch.inference_mode(False):
            self.copy = laid_out(self._own_exact(), self._meta)
        self.call.stream.give([self.copy])
        return exact

    def _begin_write(self) -> None:
        if self.is_read_only:
            raise RuntimeError(
                f"the call changed the dtype of {self.weight.leaf.name}, and then wrote to it. "
                "Give it that dtype from the start, with a function for shard(..., compute_dtype=...)."
            )
        if self.is_weight and self.copy is None and not self.call.is_running:
            raise RuntimeError(
                f"{self.weight.leaf.name} was written to after its call ended, in a backward pass or through a handle "
                "that was kept. The write would be lost: change the Params instead, or write inside the call."
            )
        self.original = None

    def expose(self) -> Tensor:
        """For NumPy and others that can write unseen. Whether they did is found out at the end of the call."""
        if self.copy is None:
            with self.call.stream.entered():
                self.original = self.read()
        return self._own_copy()

    def lend(self) -> Tensor:
        """For a kernel that takes a pointer."""
        whole = self.read() if self.cast is None else self._own_copy()
        self.call.pointers.keep_alive(whole, self.weight if self.copy is None else None)
        return whole

    def casted(self, view: View, meta: Tensor) -> "Source":
        """A cast is a copy, so it reads through a source of its own, which later writes do not reach."""
        after = Source(self.call, self.weight, is_weight=False)
        after.cast = self.as_it_is_now(), view, meta
        return after

    def as_it_is_now(self) -> "Source":
        """For one that has no copy yet."""
        source = Source(self.call, self.weight)
        source.cast = self.cast
        return source

    def is_lossless_cast_of(self, weight: "Source", view: View) -> bool:
        if self.cast is None or self.copy is not None or weight.copy is not None:
            return False
        before, seen, meta = self.cast
        if torch.promote_types(view.meta.dtype, meta.dtype) != meta.dtype or not seen.is_whole:
            return False
        if before.cast is not None:
            return before.is_lossless_cast_of(weight, view)
        return before.weight is weight.weight and before.call is weight.call

    def _own_copy(self) -> Tensor:
        if self.copy is None:
            with self.call.stream.entered():
                whole = self.read()
                with torch.inference_mode(False):
                    self.copy = laid_out(whole, self._meta)
        self.call.stream.give([self.copy])
        return self.copy

    def _own_exact(self) -> Tensor:
        if self.exact is None:
            with self.call.stream.entered():
                whole = self._unrounded()
                with torch.inference_mode(False):
                    self.exact = laid_out(whole, self._meta, whole.dtype)
        self.call.stream.give([self.exact])
        return self.exact

    def _unrounded(self) -> Tensor:
        if self.cast is None:
            return self.call.weights.fetch_stored(self.weight)
        source, view, meta = self.cast
        return laid_out(source.read_exact(view), meta, self.exact_dtype(View(meta)))

    @property
    def _meta(self) -> Tensor:
        return self.cast[2] if self.cast else self.weight.meta


def laid_out(values: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=dtype or like.dtype, device=values.device).copy_(values)


def merged(rounded: Tensor, exact: Tensor) -> Tensor:
    """The exact values, except where the rounded ones were changed."""
    return torch.where(differs(rounded, exact.to(rounded.dtype)), rounded.to(exact.dtype), exact)


def digest(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy().data)
