"""`adopt`. The outermost method of the model that is running is one call, on the model's own shards.

The call opens when the method first computes with a weight. It pauses for a backward pass, an optimizer step or a
state dict, all of which see shards, and opens again at the next use.
"""

import contextlib
import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _internals
from .._call import Call, Method
from .._engine import Activity
from .._outputs import Outputs
from .._params import Params, require_params
from .._piece import Piece, converted
from .._shard import ShardFn, shard
from .._state_dict import whole_leaves
from .._supply import Supply
from .methods import route_methods
from .parameter import hollow_out, refill, restore


@dataclasses.dataclass
class Scope:
    """A method that is running."""

    name: str
    differentiates: bool
    place: tuple[int, int]  # How deep in calls and transforms it began, and in which backward pass.


@dataclasses.dataclass
class Open:
    adopted: "Adopted"
    call: Call
    contexts: contextlib.ExitStack
    activity: Activity
    differentiates: bool


_open: list[Open] = []  # Of all adopted models, outermost first.


class Adopted:
    """What `adopt` returns. The model keeps it alive."""

    def __init__(self, shard_fn: ShardFn, params: Params) -> None:
        self._shard_fn, self._slots, self._engine = shard_fn, shard_fn._slots, shard_fn._world.engine
        self._buffers = [(t, name, leaf) for _, t, name, leaf in self._slots.read().buffers if leaf is not None]
        for _, table, name, leaf in self._slots.read().buffers:
            table[name] = self._slots.placed(table, name, shard_fn.device) if leaf is None else params[leaf]
        self._slots.disown_buffers()
        self._params = params
        self.shards: list[Any] = [params[name].requires_grad_(name in params._trainable) for name in self._slots.names]
        for weight, leaf in zip(self._slots.weights, self.shards, strict=True):
            hollow_out(weight, leaf, self)  # type: ignore[arg-type]
        self._slots.adopter = self
        self._scope: Scope | None = None
        self._optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, None] = weakref.WeakKeyDictionary()
        self._undo = contextlib.ExitStack()
        self._undo.callback(route_methods(self.model, self._run))
        for module in self.model.modules():
            self._undo.enter_context(module.register_state_dict_pre_hook(_pause_all))
            self._undo.enter_context(module.register_load_state_dict_pre_hook(_pause_all))
        self._undo.enter_context(register_optimizer_step_pre_hook(_StepHook(self)))

    @property
    def model(self) -> nn.Module:
        return self._slots.model

    @property
    def params(self) -> Params:
        """The model's state as Params, for `full_state_dict`, `export` and `save`. They share the model's memory."""
        self._check()
        self.pause()
        pieces = {name: Piece(self._params._piece(name).local.detach()) for name in self._slots.names}
        pieces |= {leaf: Piece(table[name].detach()) for table, name, leaf in self._buffers}
        pairs = zip(self._slots.names, self.shards, strict=True)
        return self._params._replace(pieces, trainable=[name for name, leaf in pairs if leaf.requires_grad])

    def load(self, params: Params) -> None:
        """Copies Params into the model."""
        self._shard_fn._check(require_params(params, "load's argument"))
        mine = self.params
        with torch.no_grad():
            for name in mine:
                mine._piece(name).local.copy_(params._piece(name).local)

    @contextlib.contextmanager
    def call(self, name: str = "call") -> Iterator[None]:
        """Makes a block of code one call, as a method of the model is: in it, each rank may take its own path."""
        self._check()
        with self._scoped(name):
            self._begin()
            yield

    def release(self, device: torch.device | str | None = None) -> nn.Module:
        """Gives back the plain model, whole on every rank, on its present device or on `device`. Collective.

        Gradients, and the state of optimizers that have stepped, become whole too.
        """
        params, device = self.params, device or self._shard_fn.device
        weights = dict(zip(self._slots.names, self._slots.weights, strict=True))
        wholes = {name: whole.to(device) for name, whole in whole_leaves(params, None, "release") if name in weights}
        strides = {leaf.name: strides for unit in self._shard_fn._units for leaf, strides in unit}
        self._undo.close()
        self._slots.adopter = None
        for (name, weight), leaf, cls in zip(weights.items(), self.shards, self._slots.classes, strict=True):
            restore(weight, cls)
            data = torch.empty_strided(leaf.shape, strides[name], dtype=leaf.dtype, device=device)
            refill(weight, data.copy_(wholes.pop(name)), leaf.requires_grad)
            weight.grad = None if leaf.grad is None else torch.empty_like(weight).copy_(leaf.grad.full_tensor())
        mine = {id(weight) for weight in weights.values()}
        for optimizer in list(self._optimizers):
            for state in (state for weight, state in optimizer.state.items() if id(weight) in mine):
                state.update({k: v.full_tensor().to(device) for k, v in state.items() if isinstance(v, DTensor)})
        self.shards = []
        return self.model.to(device)

    def __repr__(self) -> str:
        return f"Adopted({self._shard_fn!r})"

    # ---- What the model's Parameters, handles and methods report

    def notice_use(self) -> None:
        if self._scope and self._scope.place == self._place():
            self._begin()

    def notice_backward(self) -> None:
        """`torch.autograd.grad` stays inside the call, where each rank is free. `.backward()` is for all ranks."""
        if _open and _open[-1].activity.task != _internals.backward_id() and _internals.fills_every_leaf():
            _pause_all()

    def set_flag(self, supply: Supply, index: int, requires_grad: bool) -> bool:
        """Returns True if the open call has nothing more to do about it."""
        was = self.shards[index].requires_grad
        self.shards[index].requires_grad_(requires_grad)
        with _internals.no_overrides():
            self._slots.weights[index].requires_grad_(requires_grad)
        is_live = supply.blueprint.is_live[index]
        if requires_grad and not was and not is_live and supply.running:
            self.pause()  # The next call differentiates it.
        return not is_live

    def pause(self) -> None:
        while any(it.adopted is self for it in _open) and _open[-1].adopted._end():
            pass

    def _run(self, module: nn.Module, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        bound = self._slots.bound
        if bound is not None and (bound.supply.running or _internals.running_node_number() in bound.nodes):
            if bound.supply.may_differentiate or not torch.is_grad_enabled() or not bound.supply.running:
                return method(*args, **kwargs)
            self.pause()  # The call was opened without gradients, and now they are wanted.
        if self._scope and self._scope.place == self._place():
            if name == "forward":
                self._begin()
            return method(*args, **kwargs)
        with self._scoped(f"{type(module).__name__}.{name}") as result:
            if name == "forward":
                self._begin()
                args, kwargs = self._shard_fn._cast_inputs(args, kwargs)
            result.append(method(*args, **kwargs))
        return result[0]

    @contextlib.contextmanager
    def _scoped(self, name: str) -> Iterator[list[Any]]:
        outer, self._scope = self._scope, Scope(name, torch.is_grad_enabled(), self._place())
        result: list[Any] = []
        try:
            yield result
        except _internals.RecomputationDone:
            self.pause()
            raise
        except BaseException as error:
            while any(it.adopted is self for it in _open):
                _open.pop().contexts.__exit__(type(error), error, error.__traceback__)
            raise
        else:
            while _open and _open[-1].adopted is not self and any(it.adopted is self for it in _open):
                _open[-1].adopted.pause()
            if _open and _open[-1].adopted is self:
                self._end(result)
        finally:
            self._scope = outer

    def _place(self) -> tuple[int, int]:
        ours = [it.activity for it in _open]
        self._engine.current.reap()
        return sum(activity not in ours for activity in self._engine.stack), _internals.backward_id()

    def _begin(self) -> None:
        if not self._scope or any(it.adopted is self for it in _open):
            return
        differentiates = self._scope.differentiates or torch.is_grad_enabled()
        call = Call(Method(self._shard_fn, operator.call, self._scope.name, returns_state=True), self._params)
        with contextlib.ExitStack() as contexts, torch.inference_mode(False), torch.set_grad_enabled(differentiates):
            binding = contexts.enter_context(call.running())
            contexts.enter_context(binding.installed())
            _open.append(Open(self, call, contexts.pop_all(), self._engine.stack[-1], differentiates))

    def _end(self, result: list[Any] | None = None) -> bool:
        """False if the call cannot end here, since something else is running inside it."""
        if self._engine.stack[-1] is not _open[-1].activity:
            return False
        it = _open.pop()
        with torch.inference_mode(False), torch.set_grad_enabled(it.differentiates):
            with it.contexts:
                it.call.outputs = Outputs(result)
            it.call.finish()
        it.call._binding.supply.frozen.clear()  # From here on the leaves' own flags decide.
        if it.call.writes.weights:
            with torch.no_grad():
                written = it.call.writes.new_params()
                for index in it.call.writes.weights:
                    name = self._slots.names[index]
                    self._params._piece(name).local.data.copy_(written._piece(name).local)
        return True

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """State that was made before `adopt`, or loaded whole, is split here."""
        self.pause()
        names = dict(zip(map(id, self._slots.weights), self._slots.names, strict=True))
        mine = [(weight, state) for weight, state in optimizer.state.items() if id(weight) in names]
        self._optimizers[optimizer] = None  # An ordered set.
        for weight, state in mine:
            leaf = self._params._layout.leaves[names[id(weight)]]
            for key, value in state.items():
                if type(value) is Tensor and value.shape == leaf.shape and (leaf.shape or key not in COUNTERS):
                    state[key] = converted(value, leaf, self._params._world).shown(leaf, self._params._world)

    def _check(self) -> None:
        if self._slots.adopter is not self:
            raise RuntimeError("the model was released. Adopt it again to shard it.")


COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})  # State of torch.optim's that is a scalar for any weight.


class _StepHook:
    """PyTorch holds this for all optimizers, so it must not keep the model alive."""

    def __init__(self, adopted: Adopted) -> None:
        self._adopted = weakref.ref(adopted)

    def __call__(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        if (adopted := self._adopted()) and any(getattr(weight, "_adopter", None) is adopted for weight in weights):
            adopted._before_step(optimizer)


def _pause_all(*_: object) -> None:
    while _open and _open[-1].adopted._end():
        pass


def adopt(model: nn.Module, *, source: Any = None, **options: Any) -> Adopted:
    """Shards a model in place, for a loop that owns it. Collective.

    `model(x)` and its other methods, `.backward()`, `torch.optim` and state dicts then work as they are. `source`
    is as for `ShardFn.init`, and the options are those of `shard`.

    >>> import torch, functional_fsdp as ff
    >>> model = torch.nn.Linear(4, 3)
    >>> adopted = ff.adopt(model, device="cpu")
    >>> model(torch.ones(4)).sum().backward()
    >>> torch.optim.SGD(model.parameters(), lr=0.1).step()
    >>> adopted.release().bias.grad
    tensor([1., 1., 1.])
    """
    shard_fn = shard(model, **options)
    return Adopted(shard_fn, shard_fn.init(source))
