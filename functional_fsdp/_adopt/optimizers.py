"""Lets any `torch.optim` optimizer step an adopted model, by global hooks that end the open calls before a step."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from functional_fsdp._handle.handle import WeightHandle
from functional_fsdp._handle.tensor_parallel import SplitWeight
from functional_fsdp._optim.experiment import is_from_torch
from functional_fsdp._optim.nested import map_state

from .adopter import Adopter, pause_all
from .adopter import adopters as registry
from .optimizer_state import keep_sharded
from .parameter import owner_of, refuse_data_parallel
from .steps.opaque import PlainTensorStep, is_opaque
from .steps.rows import RowStep, is_elementwise
from .steps.takeover import Takeover


class _GlobalHooks:
    """The hooks on all of the process's optimizers and modules, which are installed while any model is adopted."""

    def __init__(self) -> None:
        self._installed = contextlib.ExitStack()
        self._stance: contextlib.AbstractContextManager[object] | None = None  # The compiler's, if a step has set it.

    def install(self) -> None:
        self._installed.close()
        self._installed.enter_context(register_optimizer_step_pre_hook(_before_step))
        self._installed.enter_context(register_optimizer_step_post_hook(_after_step))
        self._installed.enter_context(_watching_new_groups())
        self._installed.enter_context(register_module_module_registration_hook(refuse_data_parallel))

    def remove(self, adopter: Adopter) -> None:
        self.set_eager(False)
        if all(other is adopter for _, other in registry.live()):
            self._installed.close()

    def set_eager(self, is_eager: bool) -> None:
        """Turns `torch.compile` off or back on. An optimizer may use it, and it cannot trace a sharded tensor."""
        if is_eager or self._stance is not None:  # After a step that raised, the next one puts the stance back.
            torch.compiler.disable(self._set_stance)(is_eager)

    def _set_stance(self, is_eager: bool) -> None:
        if self._stance is not None:
            self._stance.__exit__(None, None, None)
        self._stance = torch.compiler.set_stance("force_eager") if is_eager else None


_global_hooks = _GlobalHooks()
# For each optimizer that has stepped. None if it works on sharded tensors.
_takeovers: weakref.WeakKeyDictionary[Optimizer, Takeover | None] = weakref.WeakKeyDictionary()


def watch_steps(adopter: Adopter) -> Callable[[], None]:
    """Starts to look after the optimizers of an adopter's weights. Returns the function that stops that."""
    _global_hooks.install()
    return functools.partial(_global_hooks.remove, adopter)


@contextlib.contextmanager
def _watching_new_groups() -> Iterator[None]:
    """Patches `add_param_group`, which has no hook, to swap handles for their Parameters.

    In an open call, `model.parameters()` gives handles.
    """
    original = Optimizer.add_param_group

    @functools.wraps(original)
    def add_param_group(self: Optimizer, param_group: Any) -> None:
        given = param_group.get("params") if isinstance(param_group, dict) else None
        if isinstance(given, Tensor | Iterable):
            given = given if isinstance(given, Tensor | set) else list(given)
            param_group["params"] = map_state(lambda _, weight: _parameter_of(weight), given)
        original(self, param_group)
        if any(owner_of(weight) for weight in param_group["params"]):
            pause_all()  # State that the constructor goes on to make is sharded, and in the stored dtype.

    Optimizer.add_param_group = add_param_group  # type: ignore[method-assign]
    try:
        yield
    finally:
        Optimizer.add_param_group = original  # type: ignore[method-assign]


def _parameter_of(weight: Tensor) -> Tensor:
    """The adopted Parameter that a handle stands for. Any other tensor is returned as it is."""
    handle = weight._handle if isinstance(weight, SplitWeight) else weight
    if not isinstance(handle, WeightHandle):
        return weight
    model = handle._source.call.model
    if not model.owner:
        return weight
    parameter: Tensor = model.weights[handle._source.weight.index]
    return parameter


def _replace_handles(optimizer: Optimizer) -> None:
    """Swaps for their Parameters the handles that bypassed `add_param_group`, or that are keys of the state."""
    kinds = set(map(type, itertools.chain(optimizer.state, *(group["params"] for group in optimizer.param_groups))))
    if not any(issubclass(kind, WeightHandle | SplitWeight) for kind in kinds):
        return
    for group in optimizer.param_groups:
        for index, weight in enumerate(group["params"]):
            if (parameter := _parameter_of(weight)) is not weight:
                group["params"][index] = parameter
    for weight in list(optimizer.state):
        if (parameter := _parameter_of(weight)) is not weight:
            optimizer.state[parameter] = optimizer.state.pop(weight) | optimizer.state.get(parameter, {})


def _adopters_of(optimizer: Optimizer) -> set[Adopter]:
    return {adopter for group in optimizer.param_groups for weight in group["params"] if (adopter := owner_of(weight))}


def _before_step(
    optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]] | None:
    """Prepares a step on adopted weights. If it has a closure, returns its arguments with that closure wrapped."""
    _replace_handles(optimizer)
    if not (adopters := _adopters_of(optimizer)):
        return None
    if not any(map(callable, (kwargs.get("closure"), *args[1:2]))):
        _refuse_held_gradients(adopters)
    _count_step(adopters, 1)
    keep_sharded(optimizer)
    is_taken_over = torch.compiler.disable(_take_over)(optimizer)  # A trace would add a hook at every step.
    is_eager = not is_taken_over and not is_from_torch(type(optimizer))
    _global_hooks.set_eager(is_eager)
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(_run_closure, adopters, is_eager, closure)}
    if len(args) > 1 and callable(args[1]):  # The first is the optimizer.
        return (args[0], functools.partial(_run_closure, adopters, is_eager, args[1]), *args[2:]), kwargs
    return None


def _take_over(optimizer: Optimizer) -> bool:
    """Arranges for the step that is about to run to be taken on plain tensors, if it can or must. Returns whether."""
    if optimizer not in _takeovers:
        if is_from_torch(type(optimizer)):
            _takeovers[optimizer] = RowStep() if is_elementwise(optimizer) else None
        else:
            _takeovers[optimizer] = PlainTensorStep() if is_opaque(optimizer) else None
    if takeover := _takeovers[optimizer]:
        takeover.register_last(optimizer)
    return takeover is not None


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if adopters := _adopters_of(optimizer):
        _global_hooks.set_eager(False)
        _count_step(adopters, -1)


def _run_closure(
    adopters: set[Adopter], is_eager: bool, closure: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """Runs a step's closure as the model's code again, and ends any call that it left open before the update."""
    _count_step(adopters, -1)
    _global_hooks.set_eager(False)
    result = closure(*args, **kwargs)
    _refuse_held_gradients(adopters)
    _global_hooks.set_eager(is_eager)
    _count_step(adopters, 1)
    return result


def _refuse_held_gradients(adopters: set[Adopter]) -> None:
    if any(adopter.accumulation.grads for adopter in adopters):
        raise RuntimeError(
            "the optimizer would step with gradients that are not averaged yet. The last forward and backward pass "
            "before a step must be outside no_sync()."
        )


def _count_step(adopters: set[Adopter], change: int) -> None:
    """Ends the open calls, and tells the adopters that an update starts (1) or stops (-1)."""
    if adopters:
        pause_all()
    for adopter in adopters:
        adopter.count_optimizer_steps(change)
