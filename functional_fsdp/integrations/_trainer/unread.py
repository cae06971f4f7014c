"""A CPU tensor whose values are still in a file. Code that sets up a model can use it as it would any other."""

import gc
import weakref
from collections.abc import Iterable
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from functional_fsdp import _torch
from functional_fsdp._storage.stored import DeferredTensor
from functional_fsdp._torch.arguments import among, swapped, written_by
from functional_fsdp._torch.pytree import tree_map_only
from functional_fsdp._torch.typedefs import Args, Func, Kwargs, OpOverload, Types

_CPU = torch.device("cpu")
_TAKE_THE_MEMORY = {Tensor.data_ptr, Tensor.untyped_storage, Tensor.share_memory_, Tensor.__dlpack__}
_alive: "weakref.WeakValueDictionary[int, Unread]" = weakref.WeakValueDictionary()


class _Memory:
    """What an `Unread` and its views share. The values are read anew for each use, until something writes to them."""

    def __init__(self, source: DeferredTensor) -> None:
        self.source = source
        self.held: Tensor | None = None

    def values(self, hold: bool) -> Tensor:
        if self.held is not None:
            return self.held
        values = self.source.read_into(torch.empty(self.source.shape, dtype=self.source.dtype, device=_CPU))
        self.held = values if hold else None
        return values


class _Cast(DeferredTensor):
    def __init__(self, source: DeferredTensor, dtype: torch.dtype) -> None:
        super().__init__(source.shape, dtype)
        self._source = source

    def read(self, rows: slice | None = None) -> Tensor:
        return self._source.read(rows).to(self.dtype)


class Unread(Tensor):
    """A view, a cast or a deep copy of it is unread too. Any other operator reads the values, and drops them after."""

    _memory: _Memory

    @classmethod
    def of(cls, source: DeferredTensor) -> "Unread":
        return cls._over(_Memory(source), source.meta)

    @classmethod
    def _over(cls, memory: _Memory, like: Tensor) -> "Unread":
        tensor = _torch.hollow(cls, like, _CPU)
        tensor._memory = memory
        _alive[id(tensor)] = tensor
        return tensor

    @property
    def source(self) -> DeferredTensor | None:
        """Where its values are. None if they were written to, or if it is a view of another shape."""
        source = self._memory.source
        is_all = self.shape == source.shape and self.is_contiguous()
        return source if is_all and self._memory.held is None else None

    def plain(self, hold: bool = False) -> Tensor:
        return self._memory.values(hold).as_strided(self.shape, self.stride(), self.storage_offset())

    def become(self, values: Tensor) -> None:
        """Turns this object into an ordinary tensor or Parameter with these values."""
        plain = nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values.detach()
        _torch.become(self, plain)
        del self._memory, _alive[id(self)]
        vars(self).pop("_is_param", None)
        self.__class__ = type(plain)  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        source = self.source
        copy = self.detach().clone() if source is None else Unread.of(source)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        plain = nn.Parameter(self.plain(), self.requires_grad) if isinstance(self, nn.Parameter) else self.plain()
        return plain.__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> object:
        """Covers what does not go through an operator."""
        kwargs = kwargs or {}
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            _assign(*args)
            return None
        if func in _TAKE_THE_MEMORY:
            return func(args[0].plain(hold=True), *args[1:], **kwargs)
        if func is Tensor.tolist or func is Tensor.__repr__:
            return func(args[0].plain(), **kwargs)
        if func is Tensor.numpy:
            array = func(args[0].plain(), **kwargs)
            array.flags.writeable = False  # A write to it would be lost.
            return array
        with _torch.no_overrides():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if isinstance(args[0], Unread) and (result := _without_reading(func, args[0], args[1:], kwargs)) is not None:
            return result
        if torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(f"{func} cannot reshape a weight that is still in its file. Assign to its .data.")
        written = written_by(func, args, kwargs)
        for tensor in among(Unread, [written, args[0] if func.is_view else None], None):
            tensor.plain(hold=True)
        plain_args, plain_kwargs = swapped(_plain, args, kwargs)
        result = func(*plain_args, **plain_kwargs)
        return written[0] if written and isinstance(result, Tensor) else result


def _plain(tensor: Tensor) -> Tensor:
    return tensor.plain() if isinstance(tensor, Unread) else tensor


def _without_reading(func: OpOverload, tensor: Unread, args: Args, kwargs: Kwargs) -> object:
    """The result of a view or a cast, or None for any other operator."""
    if func.is_view and func is not torch.ops.aten.view.dtype:
        whole = torch.empty(tensor._memory.source.shape, dtype=tensor.dtype, device="meta")
        views = func(whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), *args, **kwargs)
        return tree_map_only(Tensor, lambda like: Unread._over(tensor._memory, like), views)
    is_cast = func is torch.ops.aten._to_copy.default and kwargs.get("device", _CPU) == _CPU
    if is_cast and "memory_format" not in kwargs and not kwargs.get("pin_memory") and tensor.source is not None:
        return Unread.of(_Cast(tensor.source, kwargs.get("dtype", tensor.dtype)))
    return None


def _assign(tensor: Tensor, values: Tensor) -> None:
    """`tensor.data = values`, where at least one of them is unread."""
    if not isinstance(tensor, Unread):
        tensor.data = values.plain(hold=True)  # type: ignore[attr-defined]
    elif not isinstance(values, Unread):
        tensor.become(values.detach())
    else:
        _torch.become(tensor, _torch.hollow(Unread, values, _CPU).requires_grad_(tensor.requires_grad))
        tensor._memory = values._memory


def read(tensors: Iterable[Tensor]) -> None:
    """Makes ordinary tensors of those that are unread."""
    for tensor in list(tensors):
        if isinstance(tensor, Unread):
            tensor.become(tensor.plain(hold=True))


def read_the_rest() -> None:
    """Reads every Parameter that is still unread."""
    if _alive:
        gc.collect()  # A model that was dropped is not worth reading.
    read(tensor for tensor in _alive.values() if isinstance(tensor, nn.Parameter))
