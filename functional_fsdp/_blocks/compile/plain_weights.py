"""Lends a module plain weights for one run of its compiled code, and keeps autograd from holding on to them."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from functional_fsdp import _torch
from functional_fsdp._gather.call_state import CallState
from functional_fsdp._gather.owner import ParameterOwner
from functional_fsdp._handle import full_precision
from functional_fsdp._handle.handle import Handle, WeightHandle
from functional_fsdp._handle.precision import UncastBuffer, without_uncast_class
from functional_fsdp._handle.source import Source
from functional_fsdp._torch import dynamo
from functional_fsdp._torch.arguments import among, swapped

_ORDINARY = frozenset({Tensor, nn.Parameter, type(None)})
TWICE = (
    "a compiled block cannot be differentiated twice, which create_graph=True asks for. Run this step under "
    'torch.compiler.set_stance("force_eager"), or shard the model without compile.'
)


class Loan:
    """Read from the live module at every run. From `open` to `close`, its slots hold plain tensors and no wrappers."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = list(args)
        self.kwargs = dict(kwargs)
        self.modules = [module]
        self.hooks = 0
        self.is_ordinary = True  # No slot holds a tensor subclass that may hide handles.
        self.slots: list[tuple[Any, Any, Handle]] = []  # The container, the key and the handle.
        self._loose_slots: list[tuple[Any, Any, Any]] = []  # Likewise, with a loose tensor or a tuple that has some.
        for inner in self.modules:
            weights, buffers = _torch.tables(inner)
            for name, value in weights.items():
                if isinstance(value, Handle):
                    self.slots.append((weights, name, value))
                elif type(value) not in _ORDINARY:
                    self.is_ordinary = False
            for name, value in buffers.items():
                if type(value) is UncastBuffer:
                    self._loose_slots.append((buffers, name, value))
                elif type(value) not in _ORDINARY:
                    self.is_ordinary = False
            self.hooks += dynamo.count_hooks(inner)
            self.modules += filter(_is_module, _torch.children(inner).values())
        for given, pairs in ((self.args, enumerate(args)), (self.kwargs, kwargs.items())):
            for key, value in pairs:
                if isinstance(value, Handle):
                    self.slots.append((given, key, value))
                elif type(value) is UncastBuffer or (type(value) is tuple and UncastBuffer in map(type, value)):
                    self._loose_slots.append((given, key, value))
        self.loose: set[int] = set()  # The ids of the plain tensors.
        self.followed: dict[Any, bool] = {}  # By the storage of what has a twin: whether it is the call's argument.
        self._unfollow = contextlib.ExitStack()
        self.lent: dict[Any, Lent] = {}  # By the storage of the plain tensor.
        self._undo: list[tuple[Any, Any, Any]] = []
        self._modes: list[Any] = []
        self._has_hooks = False

    def looseness(self) -> tuple[Any, ...]:
        """What the compiler's guards cannot see."""
        return tuple((key, len(among(UncastBuffer, [value], None))) for _, key, value in self._loose_slots)

    def can_be_made(self, call: CallState) -> bool:
        """Handles from other calls, and weights that are cast or quantised, follow rules that only they know."""
        special = call.edits.widened.keys() | call.model.wrappers.keys()
        return self.is_ordinary and all(
            handle._source.call is call and handle._source.weight.index not in special for _, _, handle in self.slots
        )

    def open(self, call: CallState) -> None:
        if modes := dynamo.function_modes():
            self._hide_own(modes)
        if call.is_mixed and (living := full_precision.living()):
            self.followed = {storage_of(twin.rounded): twin.origin is not None for _, twin in living}
            self._unfollow.enter_context(full_precision.unfollowed([tensor for tensor, _ in living]))
        handles = {id(handle): handle for _, _, handle in self.slots}
        with _torch.no_overrides():
            plain = self._plain(handles, call)
        for container, key, handle in self.slots:
            self._undo.append((container, key, handle))
            container[key] = plain[id(handle)]
        if self._loose_slots:
            self._tighten()
        for inner in self.modules:
            attributes = vars(inner)
            if _torch.CALL_SLOT in attributes:
                self._unwrap(inner, attributes, call.model.owner)
        self._outer = _torch.saved_tensor_hooks()
        dynamo.push_hooks(self._pack, Unpack(self._outer and self._outer[1]))
        self._has_hooks = True

    def close(self) -> None:
        if self._modes:
            dynamo.set_function_modes(self._modes)
        if self._has_hooks:
            dynamo.pop_hooks()
        for container, key, value in reversed(self._undo):
            container[key] = value
        self._unfollow.close()
        vars(self).clear()  # Autograd keeps `_pack`, and so this object, until the backward pass.

    def versions(self) -> dict[str, int]:
        """Of the plain weights, by name."""
        return {handle._source.weight.leaf.name: dynamo.version(table[key]) for table, key, handle in self.slots}

    def _hide_own(self, modes: list[Any]) -> None:
        """`grad` watches a recomputation for the leaves that it uses. It gets to see the arguments, and no more."""
        for tensor in among(Tensor, self.args, self.kwargs):
            tensor.dim()
        self._modes = modes
        dynamo.set_function_modes([mode for mode in modes if not type(mode).__module__.startswith("functional_fsdp.")])

    def _tighten(self) -> None:
        loose = among(UncastBuffer, [value for _, _, value in self._loose_slots], None)
        plain = {id(tensor): without_uncast_class(tensor) for tensor in loose}
        self.loose = set(map(id, plain.values()))
        for container, key, value in self._loose_slots:
            self._undo.append((container, key, value))
            container[key] = swapped(lambda tensor: plain.get(id(tensor), tensor), [value], {})[0][0]

    def _plain(self, handles: dict[int, Handle], call: CallState) -> dict[int, Tensor]:
        plain = {}
        live = []
        is_enabled = torch.is_grad_enabled()
        for key, handle in handles.items():
            source = handle._source
            index = source.weight.index
            whole = source.read()
            self.lent[whole.untyped_storage()] = Lent(handle, source, whole.dtype, dynamo.version(handle))
            is_weight = isinstance(handle, WeightHandle)
            cls = call.model.classes[index] if is_weight else Tensor
            flag = is_weight and not is_enabled and call.edits.requires_grad[index] and whole.is_floating_point()
            plain[key] = dynamo.make_subclass(cls, handle._view.of(whole), flag)
            if is_weight and handle.__dict__:
                plain[key].__dict__.update(handle.__dict__)
            if is_enabled and handle.requires_grad and not (is_weight and index in call.edits.frozen):
                live.append(key)
        if live:
            plain.update(zip(live, Lend.apply([plain[key] for key in live], *map(handles.get, live)), strict=True))
        return plain

    def _unwrap(self, module: nn.Module, attributes: dict[str, Any], owner: ParameterOwner | None) -> None:
        self._undo.append((attributes, _torch.CALL_SLOT, attributes.pop(_torch.CALL_SLOT)))
        for name, plain in owner.wrapped_methods(module) if owner else ():
            self._undo.append((attributes, name, attributes.pop(name)))
            if plain is not None:
                attributes[name] = plain

    def _pack(self, tensor: Tensor) -> Any:
        if (type(tensor) is Tensor or isinstance(tensor, nn.Parameter)) and tensor.layout is torch.strided:
            lent = self.lent.get(tensor.untyped_storage())
            if lent and tensor.dtype is lent.dtype and not (tensor.is_conj() or tensor.is_neg()):
                return Borrowed(lent, tensor.shape, tensor.stride(), tensor.storage_offset())
        if self._outer:
            return self._outer[0](tensor)
        return tensor if tensor.grad_fn is None else tensor.detach(), dynamo.version(tensor)  # Else a cycle.


class Lent(NamedTuple):
    handle: Handle
    source: Source
    dtype: torch.dtype
    version: int


class Borrowed(NamedTuple):
    """What autograd saves in place of a weight, or a view of one."""

    lent: Lent
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int | torch.SymInt

    def read(self) -> Tensor:
        handle, source, _, version = self.lent
        if source.copy is not None:
            with _torch.no_overrides():
                _check_version(handle, version, source.weight.leaf.name)
        return source.read().as_strided(self.shape, self.strides, self.offset)


class Unpack:
    """Only the innermost pair of hooks runs, so this one stands in for the pair outside it, or for autograd's check."""

    def __init__(self, outer: Any) -> None:
        self._outer = outer

    def __call__(self, packed: Any) -> Tensor:
        if torch.is_grad_enabled() and dynamo.is_in_custom_backward():
            raise RuntimeError(TWICE)  # PyTorch would often return a gradient without a graph, and say nothing.
        if type(packed) is Borrowed:
            return packed.read()
        if self._outer:
            return self._outer(packed)  # type: ignore[no-any-return]
        _check_version(packed[0], packed[1], "a tensor")
        return packed[0]  # type: ignore[no-any-return]


class Lend(torch.autograd.Function):
    """Handles in, their plain tensors out."""

    @staticmethod
    def forward(ctx: Any, plain: list[Tensor], *handles: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(plain)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *grads


def storage_of(tensor: Any) -> Any:
    """The same object for all views of a tensor, and a new one for anything else."""
    is_dense = isinstance(tensor, Tensor) and tensor.layout is torch.strided
    return tensor.untyped_storage() if is_dense else object()


def _check_version(tensor: Tensor, version: int, name: str) -> None:
    if dynamo.version(tensor) != version:
        raise RuntimeError(
            f"{name} of shape {tuple(tensor.shape)}, which a compiled block needs for its backward pass, has been "
            "modified by an inplace operation since that block ran"
        )


def _is_module(child: nn.Module | None) -> bool:
    return child is not None
