"""Puts plain tensors into a module for one run of its compiled code, since the compiler cannot trace our subclasses."""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from functional_fsdp import _torch
from functional_fsdp._gather.call_state import CallState
from functional_fsdp._gather.owner import ParameterOwner
from functional_fsdp._handle import full_precision
from functional_fsdp._handle.handle import Handle, WeightHandle
from functional_fsdp._handle.precision import UncastBuffer, without_uncast_class
from functional_fsdp._torch.arguments import among, swapped
from functional_fsdp._torch.compiler import dynamo
from functional_fsdp._torch.typedefs import Args, Kwargs
from functional_fsdp._torch.views import on_own_storage

from .saved_weights import GatheredWeight, SavedWeightHooks

_ORDINARY = frozenset({Tensor, nn.Parameter, type(None)})
# A slot is a container and a key: a module's table or the arguments, and a name or a position.
HandleSlot = tuple[Any, int | str, Handle]
FilledSlot = tuple[Any, int | str, object]


class PlainWeights:
    """The handles and uncast buffers of a module and its arguments, which are read from the live module at every run.

    From `install` to `restore`, their slots hold plain tensors, and the modules inside have none of our wrappers.
    """

    def __init__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self.args = list(args)
        self.kwargs = dict(kwargs)
        self.modules = [module]  # And all that are inside it.
        self.hooks = 0  # How many they have.
        self.handle_slots: list[HandleSlot] = []
        self._buffer_slots: list[FilledSlot] = []  # Each has an `UncastBuffer`, or a tuple with some.
        self._is_ordinary = True  # No slot holds a tensor subclass that may hide handles.
        self._read_modules()
        self._read_arguments()
        # What `install` learns, for the trace.
        self.gathered: dict[object, GatheredWeight] = {}  # By the storage of the plain weight.
        self.uncast_buffers: set[int] = set()  # The ids of the plain tensors that stand for them.
        self.tracked: set[object] = set()  # The storages of the tensors that have an exact value.
        self.cast_arguments: set[object] = set()  # Those of them that are casts of the call's arguments.
        # What `restore` undoes.
        self._replaced: list[FilledSlot] = []
        self._modes: list[TorchFunctionMode] = []
        self._contexts = contextlib.ExitStack()

    @property
    def first_handle(self) -> Handle:
        return self.handle_slots[0][2]

    def buffer_signature(self) -> Hashable:
        """Which slots hold uncast buffers. The compiler's guards cannot see that."""
        return tuple((key, len(among(UncastBuffer, [value], None))) for _, key, value in self._buffer_slots)

    def can_install(self, call: CallState) -> bool:
        """False for handles of other calls, and for weights that are cast, split or quantised, whose rules differ."""
        special = call.edits.widened.keys() | call.model.wrappers.keys()
        return self._is_ordinary and all(
            handle._source.call is call and handle._source.weight.index not in special
            for _, _, handle in self.handle_slots
        )

    def install(self, call: CallState) -> None:
        """Gathers the weights, and puts them in. The caller must `restore`, even if this raises."""
        if modes := dynamo.function_modes():
            self._hide_own_modes(modes)
        if call.is_mixed and (tracked := full_precision.tensors_with_exact_values()):
            for _, exact in tracked:
                storage = storage_of(exact.rounded)
                self.tracked.add(storage)
                if exact.argument is not None:
                    self.cast_arguments.add(storage)
            self._contexts.enter_context(full_precision.untracked([tensor for tensor, _ in tracked]))
        handles = {id(handle): handle for _, _, handle in self.handle_slots}
        with _torch.no_overrides(), _torch.outside_selective_checkpoints():
            plain = self._gather(handles, call)
        for container, key, handle in self.handle_slots:
            self._replaced.append((container, key, handle))
            container[key] = plain[id(handle)]
        if self._buffer_slots:
            self._install_buffers()
        for inner in self.modules:
            if _torch.CALL_SLOT in vars(inner):
                self._remove_wrappers(inner, call.model.owner)
        self._contexts.enter_context(SavedWeightHooks(self.gathered))

    def restore(self) -> None:
        """Undoes `install`. The object is of no use afterwards."""
        if self._modes:
            dynamo.set_function_modes(self._modes)
        for container, key, value in reversed(self._replaced):
            container[key] = value
        self._contexts.close()
        vars(self).clear()  # It must not keep the gathered weights alive, whatever still refers to it.

    def versions(self) -> dict[str, int]:
        """The versions of the plain weights, by name."""
        return {
            handle._source.weight.leaf.name: dynamo.version(container[key])
            for container, key, handle in self.handle_slots
        }

    def _read_modules(self) -> None:
        for module in self.modules:  # It grows as it is read.
            weights, buffers = _torch.tables(module)
            for name, value in weights.items():
                if isinstance(value, Handle):
                    self.handle_slots.append((weights, name, value))
                elif type(value) not in _ORDINARY:
                    self._is_ordinary = False
            for name, value in buffers.items():
                if type(value) is UncastBuffer:
                    self._buffer_slots.append((buffers, name, value))
                elif type(value) not in _ORDINARY:
                    self._is_ordinary = False
            self.hooks += dynamo.count_hooks(module)
            self.modules += [child for child in _torch.children(module).values() if child is not None]

    def _read_arguments(self) -> None:
        for container, items in ((self.args, enumerate(self.args)), (self.kwargs, self.kwargs.items())):
            for key, value in items:
                if isinstance(value, Handle):
                    self.handle_slots.append((container, key, value))
                elif type(value) is UncastBuffer or (type(value) is tuple and UncastBuffer in map(type, value)):
                    self._buffer_slots.append((container, key, value))

    def _hide_own_modes(self, modes: list[TorchFunctionMode]) -> None:
        """`grad` has a mode that finds the leaves a recomputation uses. It gets to see the arguments, and no more."""
        for tensor in among(Tensor, self.args, self.kwargs):
            tensor.dim()  # Any function shows it to the modes.
        self._modes = modes
        dynamo.set_function_modes([mode for mode in modes if not type(mode).__module__.startswith("functional_fsdp.")])

    def _install_buffers(self) -> None:
        buffers = among(UncastBuffer, [value for _, _, value in self._buffer_slots], None)
        plain = {id(buffer): without_uncast_class(buffer) for buffer in buffers}
        self.uncast_buffers = set(map(id, plain.values()))
        for container, key, value in self._buffer_slots:
            self._replaced.append((container, key, value))
            (replacement,), _ = swapped(lambda tensor: plain.get(id(tensor), tensor), [value], {})
            container[key] = replacement

    def _gather(self, handles: dict[int, Handle], call: CallState) -> dict[int, Tensor]:
        """A plain tensor for each handle, by the handle's id. Its gradient goes to the handle."""
        plain = {}
        live = []
        is_grad_enabled = torch.is_grad_enabled()
        for key, handle in handles.items():
            source = handle._source
            index = source.weight.index
            whole = on_own_storage(source.read())
            self.gathered[whole.untyped_storage()] = GatheredWeight(handle, source, whole.dtype, dynamo.version(handle))
            is_weight = isinstance(handle, WeightHandle)
            cls = call.model.classes[index] if is_weight else Tensor
            # With gradients on, the flag comes from `LinkToHandles` instead.
            requires_grad = (
                is_weight and not is_grad_enabled and call.edits.requires_grad[index] and whole.is_floating_point()
            )
            plain[key] = dynamo.make_subclass(cls, handle._view.of(whole), requires_grad)
            if is_weight and handle.__dict__:
                plain[key].__dict__.update(handle.__dict__)
            if is_grad_enabled and handle.requires_grad and not (is_weight and index in call.edits.frozen):
                live.append(key)
        if live:
            linked = LinkToHandles.apply([plain[key] for key in live], *map(handles.get, live))
            plain.update(zip(live, linked, strict=True))
        return plain

    def _remove_wrappers(self, module: nn.Module, owner: ParameterOwner | None) -> None:
        attributes = vars(module)
        self._replaced.append((attributes, _torch.CALL_SLOT, attributes.pop(_torch.CALL_SLOT)))
        for name, original in owner.wrapped_methods(module) if owner else ():
            self._replaced.append((attributes, name, attributes.pop(name)))
            if original is not None:
                attributes[name] = original


class LinkToHandles(torch.autograd.Function):
    """Returns the plain tensors, as outputs whose gradients go to their handles."""

    @staticmethod
    def forward(ctx: Any, plain: list[Tensor], *handles: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(plain)

    @staticmethod
    def backward(ctx: object, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *grads


def storage_of(tensor: object) -> object:
    """The same object for all views of a tensor, and a new one for anything else."""
    if isinstance(tensor, Tensor) and tensor.layout is torch.strided:
        return tensor.untyped_storage()
    return object()
