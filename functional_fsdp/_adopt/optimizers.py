"""Lets any `torch.optim` optimizer step an adopted model: no call is open during a step, and the state is sharded."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from functional_fsdp._handle.handle import WeightHandle
from functional_fsdp._handle.tensor_parallel import SplitWeight
from functional_fsdp._optim.experiment import is_from_torch
from functional_fsdp._optim.nested import (
    Path,
    found_in,
    is_worth_splitting,
    is_wrapper,
    leaf_like,
    mapped,
    opened,
    parts_of,
    through_parts,
)
from functional_fsdp._params.local_shard import converted
from functional_fsdp._sharded import Sharded

from .adopter import Adopter, pause_all
from .opaque import take_over_if_opaque
from .parameter import split_like

COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})  # State of torch.optim's that is a scalar for any weight.

_adopters: weakref.WeakSet[Adopter] = weakref.WeakSet()
_optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()  # An ordered set.
_hooks = contextlib.ExitStack()
_stances: list[Any] = []


def watch_steps(adopter: Adopter) -> Callable[[], None]:
    """Returns the function that undoes it."""
    _hooks.close()
    _hooks.enter_context(register_optimizer_step_pre_hook(_before_step))
    _hooks.enter_context(register_optimizer_step_post_hook(_after_step))
    _hooks.enter_context(_watching_new_groups())
    _adopters.add(adopter)

    def stop() -> None:
        _adopters.discard(adopter)
        _set_eager(False)
        if not _adopters:
            _hooks.close()

    return stop


def keep_sharded(optimizer: Optimizer) -> None:
    """Splits the state that is whole, and from now on splits a state dict before it reaches the device."""
    if optimizer not in _optimizers:
        _optimizers[optimizer] = None
        with contextlib.suppress(AttributeError):  # One that wraps another may never have run the constructor.
            optimizer.register_load_state_dict_pre_hook(_before_load)
    for weight, state in optimizer.state.items():
        if _adopter(weight) and any(type(it) is not Sharded for key, it in state.items() if key != "step"):
            state.update(_split(weight, state))


def make_whole(weights: list[Any], whole: Callable[[int, DTensor], Tensor]) -> None:
    """The state of these weights, in the optimizers that are known. `whole` gets a weight's index. Collective."""
    ours = {id(weight): index for index, weight in enumerate(weights)}
    for optimizer in list(_optimizers):
        for weight, state in optimizer.state.items():
            if id(weight) in ours:
                state.update(_whole(state, functools.partial(whole, ours[id(weight)])))


def _whole(state: Any, whole: Callable[[DTensor], Tensor]) -> Any:
    """The parts of a tensor subclass must end on one device."""
    wholes = {id(tensor): whole(tensor) for tensor in found_in(opened(state), DTensor).values()}

    def changed(_: Path, tensor: Tensor) -> Any:
        if not is_wrapper(tensor) or not (sharded := list(found_in(parts_of(tensor), DTensor).values())):
            return wholes.get(id(tensor), tensor)
        return through_parts(lambda part: wholes.get(id(part), part).to(wholes[id(sharded[0])].device), tensor)

    return mapped(changed, state)


@contextlib.contextmanager
def _watching_new_groups() -> Iterator[None]:
    """In an open call the model's slots hold handles, and an optimizer must get the Parameters. No hook sees that."""
    original = Optimizer.add_param_group

    @functools.wraps(original)
    def add_param_group(self: Optimizer, param_group: Any) -> None:
        if isinstance(param_group, dict) and isinstance(given := param_group.get("params"), Tensor | Iterable):
            given = given if isinstance(given, Tensor | set) else list(given)
            param_group["params"] = mapped(lambda _, weight: _parameter_of(weight), given)
        original(self, param_group)
        if any(_adopter(weight) for weight in param_group["params"]):
            pause_all()  # State that the constructor goes on to make is sharded, and in the stored dtype.

    Optimizer.add_param_group = add_param_group  # type: ignore[method-assign]
    try:
        yield
    finally:
        Optimizer.add_param_group = original  # type: ignore[method-assign]


def _parameter_of(weight: Tensor) -> Tensor:
    handle = weight._handle if isinstance(weight, SplitWeight) else weight
    if not isinstance(handle, WeightHandle) or not (model := handle._source.call.model).owner:
        return weight
    parameter: Tensor = model.weights[handle._source.weight.index]
    return parameter


def _replace_handles(optimizer: Optimizer) -> None:
    """For those that came by another way than `add_param_group`, or that a constructor used as keys."""
    for group in optimizer.param_groups:
        for at, weight in enumerate(group["params"]):
            if (parameter := _parameter_of(weight)) is not weight:
                group["params"][at] = parameter
    for weight in list(optimizer.state):
        if (parameter := _parameter_of(weight)) is not weight:
            optimizer.state[parameter] = optimizer.state.pop(weight) | optimizer.state.get(parameter, {})


def _adopter(weight: object) -> Adopter | None:
    return getattr(weight, "_shard_owner", None)


def _adopters_of(optimizer: Optimizer) -> set[Adopter]:
    return {it for group in optimizer.param_groups for weight in group["params"] if (it := _adopter(weight))}


def _split(weight: Any, state: dict[str, Any]) -> dict[str, Tensor]:
    def split_part(whole: Tensor) -> Tensor:
        params = weight._shard_owner.params
        leaf = params._layout.leaves[weight._leaf_name]
        world = params._world
        if not is_worth_splitting(leaf, whole):
            return whole.to(world.device)
        return converted(whole, leaf := leaf_like(leaf, whole.shape), world).shown(leaf, world)

    wrappers = {key: it for key, it in state.items() if is_wrapper(it) and not found_in(parts_of(it), DTensor)}
    return {key: through_parts(split_part, wrapper) for key, wrapper in wrappers.items()} | {
        key: split_like(weight, value)
        for key, value in state.items()
        if type(value) is Tensor and value.shape == weight.shape and (value.ndim or key not in COUNTERS)
    }


def _before_load(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    states = dict(saved["state"])
    for number, weight in zip(numbers, weights, strict=False):  # PyTorch goes on to report groups that do not fit.
        if number in states and _adopter(weight):
            states[number] = states[number] | _split(weight, states[number])
    return saved | {"state": states}


def _before_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    _replace_handles(optimizer)
    if not (adopters := _adopters_of(optimizer)):
        return None
    _count_step(adopters, 1)
    keep_sharded(optimizer)
    is_eager = not is_from_torch(type(optimizer)) and not take_over_if_opaque(optimizer)
    _set_eager(is_eager)
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(_run_closure, adopters, is_eager, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):  # The first is the optimizer.
        return (args[0], functools.partial(_run_closure, adopters, is_eager, args[1]), *args[2:]), kwargs
    return None


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if adopters := _adopters_of(optimizer):
        _set_eager(False)
        _count_step(adopters, -1)


def _run_closure(
    adopters: set[Adopter], is_eager: bool, closure: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The closure is the model's code again, and must not leave a call open for the update that follows it."""
    _count_step(adopters, -1)
    _set_eager(False)
    result = closure(*args, **kwargs)
    _set_eager(is_eager)
    _count_step(adopters, 1)
    return result


def _set_eager(is_eager: bool) -> None:
    """An optimizer may compile its own functions, and the compiler cannot trace a sharded tensor."""

    def change() -> None:
        while _stances:
            _stances.pop().__exit__(None, None, None)
        _stances.extend([torch.compiler.set_stance("force_eager")] if is_eager else [])

    if is_eager or _stances:  # After a step that raised, the next one puts the stance back.
        torch.compiler.disable(change)()


def _count_step(adopters: set[Adopter], change: int) -> None:
    if adopters:
        pause_all()
    for adopter in adopters:
        if adopter.scope:
            adopter.scope.steps += change
