"""Makes new optimizers like one that exists, for `adopt` and `to_torch_state`, which get an instance and no class.

The arguments of its constructor are not known, so its attributes are copied.
"""

import collections
import copy
import functools
import types
import weakref
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer


class OptimizerCloner:
    """Stands for the class of an existing optimizer. Called with weights and a group's options, it returns a clone."""

    def __init__(self, optimizer: Optimizer, overrides: dict[str, object] | None = None) -> None:
        """`overrides` are a weight's own settings, from `overrides_of`."""
        self._optimizer = weakref.ref(optimizer)
        self._overrides = overrides or {}
        self.__name__ = type(optimizer).__name__

    def __call__(self, weights: list[nn.Parameter], /, **options: object) -> Optimizer:
        optimizer: Any = self._optimizer()
        clone = object.__new__(type(optimizer))
        vars(clone).update(copy.deepcopy(_attributes(optimizer)))
        if _is_from_bitsandbytes(optimizer):  # Its manager is global, and knows weights by identity and by position.
            overrides = dict.fromkeys(map(id, weights), self._overrides)
            clone.mng = types.SimpleNamespace(pid2config=overrides, index2config={}, module_weight_config_triple=[])
            clone.is_paged = False  # Paged memory is never freed, and only rows of it would be kept.
        Optimizer.__init__(clone, [options | {"params": weights}], dict(optimizer.defaults))
        return cast(Optimizer, clone)


def options_of(group: dict[str, object]) -> dict[str, object]:
    """A parameter group without its weights."""
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def overrides_of(optimizer: Any) -> dict[tuple[int, int], dict[str, object]]:
    """What bitsandbytes' `GlobalOptimManager` sets for single weights, by the group and the place in it."""
    if not _is_from_bitsandbytes(optimizer):
        return {}
    optimizer.check_overrides()
    manager = optimizer.mng
    return {
        (number, index): manager.index2config.get((number, index), {}) | manager.pid2config.get(id(weight), {})
        for number, group in enumerate(optimizer.param_groups)
        for index, weight in enumerate(group["params"])
    }


def can_be_cloned(optimizer: Optimizer) -> bool:
    """Whether a clone would be independent of the original.

    It would not if the optimizer reaches the weights by another way than its groups, as one that wraps another does.
    """
    values: list[object] = [_attributes(optimizer)]
    seen = set()
    for value in values:
        if isinstance(value, Optimizer | nn.Module) or (isinstance(value, Tensor) and type(value) is not Tensor):
            return False
        if id(value) not in seen:
            seen.add(id(value))
            values += _held_by(value)
    return True


def _held_by(value: object) -> list[object]:
    """The objects that a value refers to directly."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return list(value)
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):  # A copy would share it with the original.
        return [cell.cell_contents for cell in value.__closure__ or ()]
    return [] if isinstance(value, type | types.ModuleType) else list(getattr(value, "__dict__", {}).values())


def _attributes(optimizer: Optimizer) -> dict[str, object]:
    """The attributes that the optimizer's own class added. A scheduler adds a `step`, which leads to the original."""
    left_out = {"step", *_of_every_optimizer(), *(("mng", "page_mng") if _is_from_bitsandbytes(optimizer) else ())}
    return {name: value for name, value in vars(optimizer).items() if name not in left_out}


@functools.cache
def _of_every_optimizer() -> list[str]:
    return list(vars(Optimizer([{"params": []}], {})))


def _is_from_bitsandbytes(optimizer: Optimizer) -> bool:
    return hasattr(getattr(optimizer, "mng", None), "index2config")
