"""Shards the state of an adopted model's `torch.optim` optimizers, and makes it whole again at a release."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from functional_fsdp._optim.nested import (
    Path,
    find_in_state,
    is_worth_splitting,
    is_wrapper,
    leaf_like,
    map_plain_tensors,
    map_state,
    parts_of,
    unwrap_subclasses,
)
from functional_fsdp._params.local_shard import to_local_shard
from functional_fsdp._sharded import Sharded
from functional_fsdp._storage.checkpoints.lazy import LazyTensor, read_shard

from .parameter import owner_of, sharding_of, split_like

COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})  # State of torch.optim's that is a scalar for any weight.

# An ordered set of those that `keep_sharded` has seen. One optimizer may serve several models, and outlast a release.
_optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()


def keep_sharded(optimizer: Optimizer) -> None:
    """Splits the state that is whole, and from now on splits a state dict before it reaches the device."""
    if optimizer not in _optimizers:
        _optimizers[optimizer] = None
        with contextlib.suppress(AttributeError):  # One that wraps another may never have run the constructor.
            optimizer.register_load_state_dict_pre_hook(_before_load)
    for weight, state in optimizer.state.items():
        if owner_of(weight) and any(type(value) is not Sharded for key, value in state.items() if key != "step"):
            state.update(_split(weight, state))


def load_optimizer_state(optimizer: Optimizer, saved: StateDict) -> None:
    """`optimizer.load_state_dict(saved)`, with neither whole state nor the old state beside the new on any rank."""
    optimizer.load_state_dict(ready_to_load(optimizer, saved))


def ready_to_load(optimizer: Optimizer, saved: StateDict) -> StateDict:
    """Shards a saved state, since not every `load_state_dict` runs the hooks. The state that it replaces goes first."""
    inner = getattr(optimizer, "optimizer", optimizer)  # A framework's wrapper has it there.
    keep_sharded(inner)
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if "state" not in saved or sizes != [len(group["params"]) for group in saved.get("param_groups", ())]:
        return saved  # The optimizer has a format of its own, or is about to refuse this, and keeps what it has.
    if type(inner).load_state_dict is Optimizer.load_state_dict:  # Another may keep a part of it.
        inner.state.clear()
    return _before_load(optimizer, saved)


def states_by_weight() -> dict[int, list[dict[str, Any]]]:
    """Each weight's state in the known optimizers, by its id. The newest is first: a rank may have freed older ones."""
    states: dict[int, list[dict[str, Any]]] = {}
    for optimizer in reversed(list(_optimizers)):
        for weight, state in optimizer.state.items():
            states.setdefault(id(weight), []).append(state)
    return states


def leave_sharded(optimizer: Optimizer) -> None:
    """Spares its state at a release, unless it steps again. That can still be saved."""
    _optimizers.pop(optimizer, None)


def make_state_whole(weights: list[Tensor], whole: Callable[[int, DTensor], Tensor]) -> None:
    """Gathers the state of these weights in the known optimizers, with `whole(index of the weight, tensor)`.

    Collective.
    """
    indices = {id(weight): index for index, weight in enumerate(weights)}
    for optimizer in list(_optimizers):
        for weight, state in optimizer.state.items():
            if id(weight) in indices:
                state.update(_whole(state, functools.partial(whole, indices[id(weight)])))


def _whole(state: Any, whole: Callable[[DTensor], Tensor]) -> Any:
    """One weight's state, with `whole` of each sharded tensor in it, even inside a tensor subclass."""
    wholes = {id(tensor): whole(tensor) for tensor in find_in_state(unwrap_subclasses(state), DTensor).values()}

    def changed(_: Path, tensor: Tensor) -> Any:
        sharded = list(find_in_state(parts_of(tensor), DTensor).values()) if is_wrapper(tensor) else []
        if not sharded:
            return wholes.get(id(tensor), tensor)
        device = wholes[id(sharded[0])].device  # The parts of a tensor subclass must end on one device.
        return map_plain_tensors(lambda part: wholes.get(id(part), part).to(device), tensor)

    return map_state(changed, state)


def _split(weight: Any, state: dict[str, Any]) -> dict[str, Tensor]:
    """Sharded replacements for the entries of a weight's state that are still whole."""

    def split_part(whole: Tensor) -> Tensor:
        leaf, world = sharding_of(weight)
        if not is_worth_splitting(leaf, whole):
            return whole.to(world.device)
        leaf = leaf_like(leaf, whole.shape)
        if isinstance(whole, LazyTensor):
            return read_shard(whole, leaf, world)
        return to_local_shard(whole, leaf, world).as_tensor(leaf, world)

    wrappers = {
        key: value for key, value in state.items() if is_wrapper(value) and not find_in_state(parts_of(value), DTensor)
    }
    split = {key: map_plain_tensors(split_part, wrapper) for key, wrapper in wrappers.items()}
    return split | {
        key: split_like(weight, value)
        for key, value in state.items()
        if type(value) is Tensor and value.shape == weight.shape and (value.ndim or key not in COUNTERS)
    }


def _read_rows(weight: Any, _: Path, value: Tensor) -> Tensor:
    """This rank's rows of state that has the weight's shape and is still in a file. Other state is left as it is."""
    is_due = isinstance(value, LazyTensor) and value.shape == weight.shape
    return read_shard(value, *sharding_of(weight)) if is_due else value


def _before_load(optimizer: Optimizer, saved: StateDict) -> StateDict:
    """The hook of `load_state_dict`, which shards the saved state before PyTorch moves it to the device."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    states = dict(saved["state"])
    for number, weight in zip(numbers, weights, strict=False):  # PyTorch goes on to report groups that do not fit.
        if number in states and owner_of(weight):
            state = map_state(functools.partial(_read_rows, weight), states[number])
            states[number] = state | _split(weight, state)
    return saved | {"state": states}
