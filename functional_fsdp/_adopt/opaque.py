"""Steps an adopted model for an optimizer that sharded tensors cannot serve, such as an 8-bit one.

It has a kernel of its own, or state in a tensor subclass. So twins of it take the step on plain tensors, as under
`ff.optimizer`, and its own `state` holds the result, sharded.
"""

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from functional_fsdp import _torch
from functional_fsdp._comm.world import world_on
from functional_fsdp._layout.leaves import Leaf
from functional_fsdp._optim.experiment import switches_of
from functional_fsdp._optim.nested import opened
from functional_fsdp._optim.probe import needs_plain_tensors
from functional_fsdp._optim.recipes import Planner
from functional_fsdp._optim.state import Task, shown_state, task_for
from functional_fsdp._optim.targets import Target
from functional_fsdp._optim.tasks import prepared
from functional_fsdp._optim.twin import Twin, can_have_a_twin, options_of, overrides_of
from functional_fsdp._optim.update import Job, carried_past, in_the_group, is_carried
from functional_fsdp._optim.wrappers import closed
from functional_fsdp._params.local_shard import LocalShard, converted
from functional_fsdp._sharded import leaf_of, note_edit


class Deputy:
    """One optimizer's last hook before its step."""

    def __init__(self) -> None:
        self._planner = Planner()
        self._twins: dict[str, Twin] = {}
        self._counts: set[str] = set()  # What the optimizer itself changes in its groups.
        self._hook = contextlib.ExitStack()

    def go_last(self, optimizer: Optimizer) -> None:
        """The user's own hooks may change the gradients."""
        self._hook.close()
        self._hook.enter_context(optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """A hook cannot skip the step, so it gives the step an idle twin as its `self`."""
        if not any(hasattr(weight, "_shard_owner") for group in optimizer.param_groups for weight in group["params"]):
            return None  # The model was released.
        _, *rest = args
        closure = rest.pop(0) if rest else kwargs.get("closure")
        if rest or kwargs.keys() - {"closure"}:
            raise TypeError(f"on sharded weights, {type(optimizer).__name__}.step takes no argument but a closure")
        with torch.enable_grad():
            loss = closure() if closure else None
        self._step(optimizer)
        idle = self._twin(optimizer, {})([nn.Parameter(torch.zeros(1))], **options_of(optimizer.param_groups[0]))
        return (idle,), {"closure": lambda: loss} if closure else {}

    def _step(self, optimizer: Optimizer) -> None:
        overrides = overrides_of(optimizer)
        tasks: list[tuple[int, Tensor, Task]] = []
        for number, group in enumerate(optimizer.param_groups):
            options = options_of(group)
            switches = repr(switches_of({name: it for name, it in options.items() if name not in self._counts}))
            for at, weight in enumerate(group["params"]):
                if weight.grad is None:  # Before anything else is asked of it, since it may be quantised.
                    continue
                target = _target(weight, f"weight {at} of group {number}")
                if (grad := _gradient(weight, target)) is not None:
                    twin = self._twin(optimizer, overrides.get((number, at), {}))
                    recipe = self._planner.recipe(twin, options, switches, target)
                    state = opened(optimizer.state.get(weight, {}))
                    value = target.local_shard.local.detach().contiguous()
                    with _torch.plain_mode():
                        tasks.append((number, weight, task_for(target, recipe, value, grad, state)))
        with _torch.plain_mode():
            prepared([task for _, _, task in tasks])()
            for _, weight, task in tasks:
                _keep(optimizer, weight, task)
        counts = {number: found for number, _, task in tasks if (found := in_the_group(task.job.state))}
        for number, group in enumerate(optimizer.param_groups) if counts else ():
            if number not in counts:  # It goes on counting without gradients.
                idle = Job(torch.zeros(1), None, {}, options_of(group))
                counts[number] = in_the_group(carried_past(self._twin(optimizer, {}), idle, [], None))
            group.update(counts[number])
            self._counts.update(counts[number])

    def _twin(self, optimizer: Optimizer, overrides: dict[str, Any]) -> Twin:
        if (key := repr(overrides)) not in self._twins:
            self._twins[key] = Twin(optimizer, overrides)
        return self._twins[key]


_deputies: weakref.WeakKeyDictionary[Optimizer, Deputy | None] = weakref.WeakKeyDictionary()


def take_over_if_opaque(optimizer: Optimizer) -> bool:
    """From a global hook, for the step that is about to run. Returns whether it did."""
    if optimizer not in _deputies:
        _deputies[optimizer] = Deputy() if torch.compiler.disable(_is_opaque)(optimizer) else None
    if deputy := _deputies[optimizer]:
        deputy.go_last(optimizer)
    return deputy is not None


def _is_opaque(optimizer: Optimizer) -> bool:
    group = next(group for group in optimizer.param_groups if group["params"])
    weight = max(group["params"], key=lambda weight: weight.numel())
    try:
        return can_have_a_twin(optimizer) and needs_plain_tensors(
            Twin(optimizer), options_of(group), weight.ndim, weight.device
        )
    except Exception:  # It needs more than gradients, such as a closure. Sharded tensors serve it, or raise.
        return False


def _target(weight: Any, name: str) -> Target:
    shard = getattr(weight, "_shard", weight)
    if not isinstance(shard, DTensor):
        return Target(0, name, Leaf((name,), tuple(weight.shape), is_weight=False), LocalShard(weight.detach()), None)
    if shard is weight:
        leaf = leaf_of(shard, name, world := world_on(shard.device_mesh))
    else:
        params = weight._shard_owner.params
        leaf = params._layout.leaves[weight._leaf_name]
        world = params._world
    return Target(0, leaf.name, leaf, LocalShard(_torch.local_of(shard).detach()), world)


def _gradient(weight: Tensor, target: Target) -> Tensor | None:
    if target.world is None:
        return weight.grad
    local_shard = converted(weight.grad, target.leaf, target.world)
    return None if local_shard.is_unused else local_shard.local.detach()


def _keep(optimizer: Optimizer, weight: Tensor, task: Task) -> None:
    local = task.target.local_shard.local
    job = task.job
    if not job.value.is_set_to(local):
        local.copy_(job.value)
    note_edit(local)
    state = shown_state(task, opened(optimizer.state.get(weight, {})))
    state = {key: value for key, value in state.items() if not is_carried(key)}
    optimizer.state[weight] = closed(state, task.cls, job.options, local, task.target.leaf.shape)
