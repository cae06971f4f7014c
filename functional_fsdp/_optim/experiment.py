"""Tools for trial steps of an optimizer: keeping them from the program around them, and watching what they do."""

import contextlib
import random
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from functional_fsdp import _torch
from functional_fsdp._torch.arguments import among, name_of
from functional_fsdp._torch.typedefs import Args, Func, Kwargs, OpOverload, Types
from functional_fsdp._tracing import jit_trace

from .nested import find_in_state, is_wrapper

_T: Any = Tensor
_SIZES = {_T.numel, _T.nelement, _T.size, _T.__len__, _T.shape.__get__, _T.nbytes.__get__, torch.numel}


class OptimizerClass(Protocol):
    """An optimizer's class, or anything that is called like one, with weights and options."""

    __name__: str

    def __call__(self, weights: list[nn.Parameter], /, **options: object) -> torch.optim.Optimizer: ...


def is_from_torch(cls: object) -> bool:
    return cls.__module__.startswith("torch.optim.")


def reraise_if_out_of_memory(error: Exception) -> None:
    """For a trial step that raised. Lack of memory says nothing of the optimizer, and the other ranks may have some."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        raise error


def switches_of(options: dict[str, object]) -> object:
    """The options, reduced to what can switch a feature of an optimizer on or off.

    A float may follow a schedule, so only whether it is zero counts. The rate is left out, since a trial picks its own.
    """
    return _switch(options | {"lr": None})


def _switch(value: object) -> object:
    if isinstance(value, dict):
        return {name: _switch(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_switch, value))
    if isinstance(value, Tensor):
        return "a tensor"
    return bool(value) if isinstance(value, float) else value


@contextlib.contextmanager
def isolated(cls: OptimizerClass, device: torch.device, may_compile: bool = False) -> Iterator[None]:
    """A context for trial steps, which leave the random generators alone, warn of nothing, and stay out of a `jit`
    capture.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(jit_trace.tracing(jit_trace.Trace(is_graphed=False)))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if not may_compile and not is_from_torch(cls):  # Compiling takes seconds for each shape, and hides operations.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


class WholeTensorUseMode(TorchFunctionMode):
    """Notices a step that looks beyond single elements of a tensor with at least `elements` of them.

    It does so even where that does not yet change the result, as with a norm that is under a threshold.
    """

    def __init__(self, elements: int) -> None:
        super().__init__()
        self._elements = elements
        self.reduces = False  # It takes a norm, a maximum or the like.
        self.measures = False  # It asks for a size.

    def __torch_function__(self, func: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> object:
        result = func(*args, **(kwargs or {}))
        name = name_of(func)
        if any(tensor.numel() >= self._elements for tensor in among(Tensor, args[:1], None)):
            self.measures |= func in _SIZES
            if not name.startswith(("new_", "__get__")):
                is_smaller = any(tensor.numel() < self._elements for tensor in among(Tensor, [result], None))
                self.reduces |= is_smaller or name in ("equal", "allclose", "tolist", "numpy")
        return result


def is_opaque(cls: OptimizerClass, options: dict[str, object], weight: nn.Parameter) -> bool:
    """Whether a step needs plain tensors: it has a kernel of its own, or keeps its state in a tensor subclass."""
    before = weight.detach().clone()
    memory = weight.untyped_storage()
    optimizer = cls([weight], **options)
    with _StorageWriteMode(memory) as writes:
        optimizer.step()
    is_written_unseen = not writes.seen and weight.untyped_storage() is memory and not torch.equal(weight, before)
    return is_written_unseen or any(map(is_wrapper, find_in_state(optimizer.state.get(weight)).values()))


class _StorageWriteMode(_torch.TorchDispatchMode):
    """Notices one of PyTorch's own operators writing to this memory."""

    def __init__(self, memory: torch.UntypedStorage) -> None:
        super().__init__()
        self._memory = memory
        self.seen = False

    def __torch_dispatch__(
        self, func: OpOverload, types: Types, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func.namespace == "aten":
            written = _torch.written_by_schema(func, args, kwargs)
            self.seen |= any(t.layout == torch.strided and t.untyped_storage() is self._memory for t in written)
        return func(*args, **kwargs)
