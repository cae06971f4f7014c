"""A call's handles and buffers, and how they go into the model: once for the call, and again for its backward."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._gather.backward import is_running_one_of
from functional_fsdp._gather.call_state import CallState
from functional_fsdp._handle import aliases, precision
from functional_fsdp._handle.handle import Handle
from functional_fsdp._layout.wrappers import Patch

from .slots import Slots, Table, Tree


class Binding:
    def __init__(self, slots: Slots, tree: Tree, call: CallState, handles: list[Handle], first_node: int) -> None:
        self.slots = slots
        self.tree = tree
        self.call = call
        self.handles = handles
        self.task = _torch.backward_id()
        self.buffers: dict[str, Tensor] = {}  # By name under the tree's root.
        self.versions: dict[int, int] = {}  # Of the copies of the buffers in Params, by id, when the call began.
        self.offloaded: list[tuple[Tensor, Tensor]] = []  # Buffers that it returned on the host, and its own.
        self.assigned: dict[int, Tensor] = {}  # What the call put into a weight's slot.
        self.added: list[tuple[Table, str]] = []  # Parameters that it made.
        self.left: dict[str, Tensor | None] = {}  # What it left in the slot of each buffer of its Params.
        self.nodes = range(first_node, first_node)  # The numbers of its autograd nodes.
        self.after: list[tuple[Table, str, Any]] = []  # Each slot as the call left it.
        self.seen: list[Tensor] = list(handles)  # What goes into each weight's slots.
        self.indices: dict[int, int] = {}  # Of those that are wrappers, by id.
        self.inputs: list[
            Callable[[], contextlib.AbstractContextManager[None]]
        ] = []  # Contexts that put cast arguments back into their containers.
        self._patches: list[Patch] = []
        for index, wrapper in slots.wrappers.items():
            with _torch.no_overrides(), torch.inference_mode(False), torch.set_grad_enabled(bool(call.inputs)):
                self.seen[index], patches = wrapper.around(handles[index : index + wrapper.leaves])
            self.indices[id(self.seen[index])] = index
            self._patches += patches
        self._stand_ins: dict[int, aliases.StandIn] = dict(zip(map(id, slots.weights), self.seen, strict=True))
        self._own = list(slots.weights)
        self._connected: set[int] = set()
        for view, index, geometry in slots.views:
            self._redirect(view, functools.partial(_view_of, handles[index], *geometry))
        call.attach(self)
        with _torch.no_overrides():
            for weight in call.spec.live:
                self.connect_hooks(weight.index)

    def __del__(self) -> None:
        self.call.weights.drop_units()

    @property
    def is_bound(self) -> bool:
        return self.slots.bound is self

    def backdate(self, first_node: int, outer_hooks: _torch.SavedTensorHooks | None) -> None:
        """An owner opens a call at its first weight, which may be inside a checkpoint that belongs to it."""
        if first_node < self.nodes.start and (enter := self.call.grads.entry) is not None:
            _torch.run_after(enter, first_node)
        self.nodes = range(first_node, first_node)
        self.call.backdate(outer_hooks)

    def is_recomputing(self) -> bool:
        """Whether the model's code is running for a checkpoint inside this call, and so is a part of it."""
        return is_running_one_of(self.nodes, self.task)

    def add_buffers(self, stored: dict[str, Tensor], compute_dtype: torch.dtype | None) -> None:
        """The call gets copies of the buffers in Params, so that it cannot change its input."""

        def as_seen(buffer: Tensor) -> Tensor:
            return buffer if compute_dtype in (None, buffer.dtype) else precision.as_uncast_buffer(buffer)

        device = self.call.device
        copies = {name: as_seen(buffer.to(device, non_blocking=True, copy=True)) for name, buffer in stored.items()}
        self.versions = {id(copy): _torch.version(copy) for copy in copies.values()}
        for name, copy in copies.items():
            self._redirect(self.slots.buffers[name], copy)
        views = {id(view) for view, _, _ in self.slots.views}
        for key, table, name, leaf in self.tree.buffers:
            if leaf is not None:
                self.buffers[key] = copies[leaf]
            elif id(table[name]) not in views:
                self.buffers[key] = as_seen(self.slots.placed(table, name, self.call.device))

    def run(self, body: Callable[[], None]) -> None:
        def watched() -> None:
            with self._watched():
                body()

        with self._lent() as tensors:
            torch.func.functional_call(self.tree.root, tensors, (watched,), tie_weights=False)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """As `run`, for code that is not one function."""
        with self._lent() as tensors, _torch.reparametrized(self.tree.root, tensors), self._watched():
            yield

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        before = [(table, name, table[name]) for table, name, _ in self.after if name in table]
        for table, name, value in self.after:
            if name in table:
                table[name] = value
        try:
            with self._redirected(), self.slots.wrapped(), contextlib.ExitStack() as inputs:
                for context in self.inputs:
                    inputs.enter_context(context())
                yield
        finally:
            for table, name, value in before:
                table[name] = value
            for rnn in self.tree.rnns:
                _torch.forget_flat_weights(rnn)
            for returned, own in self.offloaded:  # A checkpoint may have written to them again.
                returned.data.copy_(own)

    # ---- Hooks on the model's own Parameters see this rank's whole gradient, as they do under DDP.

    def connect_hooks(self, index: int) -> None:
        own = self.slots.weights[index]
        with _torch.no_overrides():
            if _torch.accumulation_hooks(own) and self.slots.owner:
                self.slots.owner.follow_hooks(index)
            elif _torch.accumulation_hooks(own):
                self.call.note_accumulation_hook(index)
            if _torch.gradient_hooks(own) and index not in self._connected and self.handles[index].requires_grad:
                self._connected.add(index)
                self.seen[index].register_hook(functools.partial(run_hooks, own))

    def has_hooks(self, index: int) -> bool:
        return index in self._connected or index in self.call.hooked

    def run_accumulation_hooks(self, index: int) -> None:
        with _torch.no_overrides():
            hooks = _torch.accumulation_hooks(self.slots.weights[index]) if index in self.call.hooked else []
        for hook in hooks:
            hook(self.seen[index])

    def _redirect(self, own: Tensor, stand_in: aliases.StandIn) -> None:
        self._own.append(own)
        self._stand_ins[id(own)] = stand_in

    @contextlib.contextmanager
    def _redirected(self) -> Iterator[None]:
        outer = self.slots.bound
        self.slots.bound = self
        before = [(attributes, name, attributes[name]) for attributes, name, _ in self._patches]
        try:
            for attributes, name, value in self._patches:
                attributes[name] = value
            with aliases.redirected(self._own, self._stand_ins), precision.keep_buffers_exact():
                yield
        finally:
            self.slots.bound = outer
            for attributes, name, value in before:
                attributes[name] = value

    @contextlib.contextmanager
    def _lent(self) -> Iterator[dict[str, Any]]:
        """Around `functional_call`, which leaves in the dict what the call left in each slot."""
        tree = self.tree
        tensors: dict[str, Any] = {key: self.seen[index] for key, _, _, index in tree.weights} | self.buffers
        try:
            with self._redirected(), self.slots.wrapped():
                yield tensors
        finally:
            # A call that changed the tree, by adding a parametrization say, has moved handles to new slots.
            for _, table, name, index in self.tree.weights if self.tree is not tree else ():
                if table.get(name) is self.seen[index]:
                    table[name] = self.slots.weights[index]
            for rnn in self.tree.rnns:
                _torch.forget_flat_weights(rnn)
        for key, table, name, leaf in tree.buffers:
            now = tensors.get(key)
            if leaf is not None and (leaf not in self.left or now is not self.buffers[key]):
                self.left[leaf] = now
            elif leaf is None and key in self.buffers and now is not self.buffers[key]:
                table[name] = now if now is None else precision.without_uncast_class(now)
            elif leaf is None and type(now) is precision.UncastBuffer and now.has_new_data:  # It was an alias.
                self.slots.placed(table, name, self.call.device).data = precision.without_uncast_class(now).data

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """Inside `functional_call`. Notes what the call did to the module tree."""
        before = self.tree
        try:
            yield
        finally:
            tree = self.tree = self.slots.read_leniently()
            self.nodes = range(self.nodes.start, _torch.next_node_number())
            self.after = [(table, name, table[name]) for _, table, name, _ in (*tree.weights, *tree.buffers)]
            known = {(id(table), name): index for _, table, name, index in before.weights if tree.strangers}
            for table, name in tree.strangers:
                if (index := known.get((id(table), name))) is None:
                    self.added.append((table, name))
                else:
                    self.assigned[index] = table[name]
                    self.after.append((table, name, table[name]))


def _view_of(handle: Tensor, shape: Any, strides: Any, offset: int, is_attached: bool) -> Tensor:
    return (handle if is_attached else handle.detach()).as_strided(shape, strides, offset)


def run_hooks(own: Tensor, grad: Tensor | None) -> Tensor | None:
    with _torch.no_overrides():
        hooks = _torch.gradient_hooks(own)
    for hook in hooks:
        if grad is not None and (changed := hook(grad)) is not None:
            grad = changed
    return grad
