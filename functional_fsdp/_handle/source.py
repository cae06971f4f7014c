"""Where the handles of one weight, or of one cast of it, get their data."""

import zlib

import torch
from torch import Tensor

from functional_fsdp._comm.messages import Weight
from functional_fsdp._gather.call_state import CallState
from functional_fsdp._gather.write_detector import differs
from functional_fsdp._torch.views import View


class Source:
    """The data behind a handle and all its views: the gathered weight, or after a write, this rank's private copy.

    If the compute dtype rounds the weight, there are two copies. A write goes to `exact`, which has the stored dtype,
    and is then rounded into `copy`, which the model reads.
    """

    __slots__ = ("call", "cast", "copy", "exact", "is_read_only", "is_weight", "original", "weight")

    def __init__(self, call: CallState, weight: Weight, is_weight: bool = True) -> None:
        self.call = call
        self.weight = weight
        self.is_weight = is_weight  # False for a cast, a write to which does not reach the weight.
        self.is_read_only = False
        self.copy: Tensor | None = None  # The private copy, in the handle's dtype.
        self.exact: Tensor | None = None  # The one in the stored dtype. Where the two disagree, `copy` is newer.
        self.cast: tuple[Source, View, Tensor] | None = None  # What it is a cast of, and its own dtype and strides.
        self.original: Tensor | None = None  # What `copy` began as, while only `expose` has asked for it.

    def read(self) -> Tensor:
        """The whole tensor as it is now, which must not be written to. This is what starts a gather."""
        if self.copy is not None:
            return self._own_copy()
        if self.cast is None:
            return self.call.weights.fetch(self.weight)
        source, view, meta = self.cast
        return laid_out(view.of(source.read()), meta)

    def write(self) -> Tensor:
        """The whole private copy, to write to."""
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
        """A view's values as they would be without mixed precision."""
        if self.exact_dtype(view) is None:
            return view.of(self.read())
        if self.copy is None:
            return view.of(self._unwritten_exact())
        return merged(view.of(self._own_copy()), view.of(self._own_exact()))

    def write_exact(self, view: View) -> Tensor:
        """A view of the exact copy. The caller writes to it, and copies it into the same view of `write()`."""
        self._begin_write()
        exact = view.of(self._own_exact())
        if self.copy is not None:
            return exact.copy_(self.read_exact(view))
        with self.call.stream.entered(), torch.inference_mode(False):
            self.copy = laid_out(self._own_exact(), self._meta)
        self.call.stream.give([self.copy])
        return exact

    def set_copies(self, copy: Tensor, exact: Tensor | None) -> None:
        """Gives a new source its values, for `handle.data = ...`."""
        self.copy = copy
        self.exact = exact

    def forbid_writes(self) -> None:
        """For the cast that stands for a weight whose dtype the model changed. A write would not reach the weight."""
        self.is_read_only = True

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
        """The private copy, for NumPy and others that can write unseen. The end of the call checks whether they did."""
        if self.copy is None:
            with self.call.stream.entered():
                self.original = self.read()
        return self._own_copy()

    def end_exposure(self, was_written: bool) -> None:
        """Drops the copy that `expose` made, unless it was written to."""
        self.original = None
        if not was_written:
            self.copy = None

    def read_for_pointer(self) -> Tensor:
        """As `read`, and keeps the memory alive for a kernel that takes its `data_ptr()`."""
        whole = self.read() if self.cast is None else self._own_copy()
        self.call.pointers.keep_alive(whole, self.weight if self.copy is None else None)
        return whole

    def for_cast(self, view: View, meta: Tensor) -> "Source":
        """The source for a cast of a view. A cast is a copy, so later writes to the weight must not reach it."""
        source = Source(self.call, self.weight, is_weight=False)
        source.cast = self.snapshot(), view, meta
        return source

    def snapshot(self) -> "Source":
        """A source with the same values, which later writes do not reach. This one must have no copy yet."""
        source = Source(self.call, self.weight)
        source.cast = self.cast
        return source

    def is_lossless_cast_of(self, weight: "Source", view: View) -> bool:
        """Whether this is the whole unwritten weight, after casts to dtypes that hold all values of the view's."""
        if self.cast is None or self.copy is not None or weight.copy is not None:
            return False
        before, before_view, meta = self.cast
        if torch.promote_types(view.meta.dtype, meta.dtype) != meta.dtype or not before_view.is_whole:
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
                whole = self._unwritten_exact()
                with torch.inference_mode(False):
                    self.exact = laid_out(whole, self._meta, whole.dtype)
        self.call.stream.give([self.exact])
        return self.exact

    def _unwritten_exact(self) -> Tensor:
        """The whole tensor in the stored dtype, as it was before any write."""
        if self.cast is None:
            return self.call.weights.fetch_stored(self.weight)
        source, view, meta = self.cast
        return laid_out(source.read_exact(view), meta, self.exact_dtype(View(meta)))

    @property
    def _meta(self) -> Tensor:
        return self.cast[2] if self.cast else self.weight.meta


def laid_out(values: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy of the values with the strides of `like`, and with its dtype unless another is given."""
    return torch.empty_strided(like.shape, like.stride(), dtype=dtype or like.dtype, device=values.device).copy_(values)


def merged(rounded: Tensor, exact: Tensor) -> Tensor:
    """The exact values, except where the rounded tensor has been changed since it was made from them."""
    return torch.where(differs(rounded, exact.to(rounded.dtype)), rounded.to(exact.dtype), exact)


def checksum_of(tensor: Tensor) -> int:
    """A CRC of the tensor's bytes. It waits for the device."""
    return zlib.crc32(tensor.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy().data)
