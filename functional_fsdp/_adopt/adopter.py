"""The outermost method of an adopted model that is running is one call, on the model's own shards.

The call opens when the method first computes with a weight. It pauses for a backward pass, an optimizer step or a
state dict, all of which see shards, and opens again at the next use.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from functional_fsdp import _torch
from functional_fsdp._call.call import Call, Method
from functional_fsdp._call.inputs import cast_inputs
from functional_fsdp._call.outputs import Outputs
from functional_fsdp._comm.coordinator import Activity
from functional_fsdp._params.params import Params
from functional_fsdp._shard.function import ShardFn
from functional_fsdp._sharded import note_edit

from . import hooks
from .methods import routed_methods


@dataclasses.dataclass
class Scope:
    """A method that is running."""

    name: str
    differentiates: bool
    place: tuple[int, int]  # How deep in calls and transforms it began, and in which backward pass.
    is_attended: bool = False  # Ranks that use no weight in it serve those that do.
    steps: int = 0  # The optimizer steps that are running in it. They compute with shards.
    first_node: int = dataclasses.field(default_factory=_torch.next_node_number)  # Since its last call ended.
    outer_hooks: Any = dataclasses.field(default_factory=_torch.saved_tensor_hooks)


@dataclasses.dataclass
class Open:
    adopter: "Adopter"
    call: Call
    contexts: contextlib.ExitStack
    activity: Activity
    differentiates: bool


_open: list[Open] = []  # Of all adopted models, outermost first.


class Adopter:
    """Opens and closes one model's calls. It is the `ParameterOwner`, and the model's methods report to it too."""

    def __init__(self, shard_fn: ShardFn, params: Params) -> None:
        self.shard_fn = shard_fn
        self.params = params
        self._slots = shard_fn._slots
        self._coordinator = shard_fn._world.coordinator
        self.shards: list[Any] = [params[name].requires_grad_(name in params._trainable) for name in self._slots.names]
        self.scope: Scope | None = None
        self.adopted: Any = None  # What the user holds.

    # ---- What the model reports

    def run(self, module: nn.Module, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._slots.owner is not self:  # Somebody kept a method of a model that is now released.
            return method(*args, **kwargs)
        bound = self._slots.bound
        if bound is not None and (bound.call.is_running or bound.is_recomputing()):
            if bound.call.may_differentiate or not torch.is_grad_enabled() or not bound.call.is_running:
                return method(*args, **kwargs)
            self.pause()  # The call was opened without gradients, and now they are wanted.
        if self._is_in_scope():
            if name == "forward":
                self.begin()
            return method(*args, **kwargs)
        with self.scoped(f"{type(module).__name__}.{name}") as result:
            if name == "forward":
                self.begin()
                with cast_inputs(args, kwargs, self.shard_fn._activation_dtype, self._slots.bound) as (args, kwargs):
                    result.append(method(*args, **kwargs))
            else:
                result.append(method(*args, **kwargs))
        return result[0]

    def notice_use(self, may_be_update: bool) -> None:
        """Arithmetic that a training method does without gradients, as for a moving average, stays on the shards."""
        scope = self.scope
        if scope and not scope.steps and not (may_be_update and scope.differentiates) and self._is_in_scope():
            self.begin()

    def notice_backward(self) -> None:
        """`torch.autograd.grad` stays inside the call, where each rank is free. `.backward()` is for all ranks."""
        if _open and _open[-1].activity.task != _torch.backward_id() and _torch.fills_every_leaf():
            pause_all()

    def set_requires_grad(self, index: int, requires_grad: bool, is_live: bool, is_running: bool) -> None:
        was = self.shards[index].requires_grad
        self.shards[index].requires_grad_(requires_grad)
        with _torch.no_overrides():
            self._slots.weights[index].requires_grad_(requires_grad)
        if requires_grad and not was and not is_live and is_running:
            self.pause()  # The next call differentiates it.

    def follow_hooks(self, index: int) -> None:
        hooks.follow(self._slots.weights[index])

    def wrapped_methods(self, module: nn.Module) -> list[tuple[str, Callable[..., object] | None]]:
        return routed_methods(module)

    # ---- Scopes

    @contextlib.contextmanager
    def scoped(self, name: str, is_attended: bool = False) -> Iterator[list[Any]]:
        """What the block puts in the list is the call's output."""
        outer = self.scope
        self.scope = Scope(name, torch.is_grad_enabled(), self._place(), is_attended)
        result: list[Any] = []
        try:
            yield result
        except _torch.RecomputationDone:
            self.pause()
            raise
        except BaseException as error:
            while self._is_open():
                _open.pop().contexts.__exit__(type(error), error, error.__traceback__)
            raise
        else:
            self.pause(result)
            self.serve()
        finally:
            self.scope = outer

    def run_attended(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For code that all ranks run, but in which perhaps only some use the model. It costs one handshake."""
        if self._is_open() or (self.scope and self.scope.is_attended):
            return function(*args, **kwargs)
        with self.scoped(name, is_attended=True) as result:
            result.append(function(*args, **kwargs))
        return result[0]

    def serve(self) -> None:
        """In an attended scope, joins the other ranks' calls until all are here. It must precede a collective."""
        if not (self.scope and self.scope.is_attended and self._is_in_scope()):
            return
        self.pause()
        while not self._is_open() and (requests := self._coordinator.meet(self.scope.name)).get("opens"):
            self._open_call(self.scope.name, bool(requests.get("differentiates")))
            self.pause()

    @contextlib.contextmanager
    def unscoped(self) -> Iterator[None]:
        """A method that runs in the block is a call of its own, whichever method runs the block."""
        self.pause()
        outer = self.scope
        self.scope = None
        try:
            yield
        finally:
            self.scope = outer

    # ---- Calls

    def begin(self) -> None:
        if not self.scope or self._is_open():
            return
        differentiates = self.scope.differentiates or torch.is_grad_enabled()
        if self.scope.is_attended:
            requests = self._coordinator.meet(self.scope.name, {"opens": 1, "differentiates": int(differentiates)})
            differentiates = bool(requests.get("differentiates"))
        self._open_call(self.scope.name, differentiates)

    def pause(self, result: list[Any] | None = None) -> None:
        """Ends the open call, and those of other models that began inside it. `result` is updated in place."""
        while self._is_open() and _open[-1].adopter._end(result if _open[-1].adopter is self else None):
            pass

    def _open_call(self, name: str, differentiates: bool) -> None:
        call = Call(Method(self.shard_fn, operator.call, name, returns_state=True), self.params)
        with contextlib.ExitStack() as contexts, torch.inference_mode(False), torch.set_grad_enabled(differentiates):
            binding = contexts.enter_context(call.running())
            if self.scope:
                binding.backdate(self.scope.first_node, self.scope.outer_hooks)
            contexts.enter_context(binding.installed())
            _open.append(Open(self, call, contexts.pop_all(), self._coordinator.stack[-1], differentiates))

    def _end(self, result: list[Any] | None) -> bool:
        """False if the call cannot end here, since something else is running inside it."""
        if self._coordinator.stack[-1] is not _open[-1].activity:
            return False
        it = _open.pop()
        with torch.inference_mode(False), torch.set_grad_enabled(it.differentiates):
            with it.contexts:
                it.call.outputs = Outputs(result)
            it.call.finish()
        if self.scope:
            self.scope.first_node = _torch.next_node_number()
        it.call._binding.call.edits.thaw()  # From here on the leaves' own flags decide.
        if it.call.writes.weights:
            with torch.no_grad():
                written = it.call.writes.new_params()
                for index in it.call.writes.weights:
                    name = self._slots.names[index]
                    note_edit(self.params._local_shard(name).local.data.copy_(written._local_shard(name).local))
        return True

    def _is_open(self) -> bool:
        return any(it.adopter is self for it in _open)

    def _is_in_scope(self) -> bool:
        return self.scope is not None and self.scope.place == self._place()

    def _place(self) -> tuple[int, int]:
        ours = [it.activity for it in _open]
        self._coordinator.current.abandon_if_left()
        return sum(activity not in ours for activity in self._coordinator.stack), _torch.backward_id()


def pause_all() -> None:
    while _open and _open[-1].adopter._end(None):
        pass


def adopter_of(model: nn.Module) -> Adopter | None:
    """Of exactly this model, and not of a part of it."""
    found = (it.adopter for it in _open), (vars(weight).get("_shard_owner") for weight in model.parameters())
    return next((it for kind in found for it in kind if it is not None and it.shard_fn.model is model), None)
