"""Steps an adopted model for an optimizer that cannot work on sharded tensors, such as an 8-bit one.

Such an optimizer is opaque: it has a kernel of its own, or state in a tensor subclass. So copies of it take the step on
plain tensors, as under `ff.optimizer`, and its own `state` holds the result, sharded.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from functional_fsdp import _torch
from functional_fsdp._comm.world import world_on
from functional_fsdp._layout.leaves import Leaf
from functional_fsdp._optim.cloning import OptimizerCloner, can_be_cloned, options_of, overrides_of
from functional_fsdp._optim.configs import StrategyCache
from functional_fsdp._optim.experiment import reraise_if_out_of_memory, switches_of
from functional_fsdp._optim.nested import unwrap_subclasses
from functional_fsdp._optim.probe import needs_plain_tensors
from functional_fsdp._optim.state import Task, sharded_state, task_for
from functional_fsdp._optim.subclasses import rewrap_subclasses
from functional_fsdp._optim.targets import Target
from functional_fsdp._optim.tasks import prepare_step
from functional_fsdp._optim.update import Job, advance_group_state, group_entries, is_group_state
from functional_fsdp._params.local_shard import LocalShard, to_local_shard
from functional_fsdp._sharded import leaf_of, note_edit

from ..parameter import sharding_of
from .takeover import Takeover


class PlainTensorStep(Takeover):
    """Takes one opaque optimizer's steps for it."""

    def __init__(self) -> None:
        super().__init__()
        self._strategies = StrategyCache()
        self._cloners: dict[str, OptimizerCloner] = {}
        self._counts: set[str] = set()  # What the optimizer itself changes in its groups.

    def step(self, optimizer: Optimizer) -> Optimizer:
        overrides = overrides_of(optimizer)
        tasks: list[tuple[int, Tensor, Task]] = []
        for number, group in enumerate(optimizer.param_groups):
            options = options_of(group)
            switches = repr(switches_of({name: option for name, option in options.items() if name not in self._counts}))
            for index, weight in enumerate(group["params"]):
                if weight.grad is None:  # Before anything else is asked of it, since it may be quantised.
                    continue
                target = _target(weight, f"weight {index} of group {number}")
                if (grad := _gradient(weight, target)) is not None:
                    cloner = self._cloner(optimizer, overrides.get((number, index), {}))
                    config = self._strategies.config_for(cloner, options, switches, target)
                    state = unwrap_subclasses(optimizer.state.get(weight, {}))
                    value = target.local_shard.local.detach().contiguous()
                    with _torch.plain_mode():
                        tasks.append((number, weight, task_for(target, config, value, grad, state)))
        with _torch.plain_mode():
            prepare_step([task for _, _, task in tasks])()
            for _, weight, task in tasks:
                _store_result(optimizer, weight, task)
        self._update_groups(optimizer, [(number, task) for number, _, task in tasks])
        return self._cloner(optimizer, {})([nn.Parameter(torch.zeros(1))], **options_of(optimizer.param_groups[0]))

    def _update_groups(self, optimizer: Optimizer, tasks: list[tuple[int, Task]]) -> None:
        """Copies back what the optimizer keeps in its `param_groups`, such as a step count."""
        counts = {number: count for number, task in tasks if (count := group_entries(task.job.state))}
        if not counts:
            return
        for number, group in enumerate(optimizer.param_groups):
            if number not in counts:  # It goes on counting without gradients.
                idle = Job(torch.zeros(1), None, {}, options_of(group))
                counts[number] = group_entries(advance_group_state(self._cloner(optimizer, {}), idle, [], None))
            group.update(counts[number])
            self._counts.update(counts[number])

    def _cloner(self, optimizer: Optimizer, overrides: dict[str, object]) -> OptimizerCloner:
        """What makes copies of the optimizer, with the settings that it overrides for some weight."""
        key = repr(overrides)
        if key not in self._cloners:
            self._cloners[key] = OptimizerCloner(optimizer, overrides)
        return self._cloners[key]


def is_opaque(optimizer: Optimizer) -> bool:
    """Tries a copy of the optimizer, to see whether it needs plain tensors."""
    group = next(group for group in optimizer.param_groups if group["params"])
    weight = max(group["params"], key=lambda weight: weight.numel())
    try:
        return can_be_cloned(optimizer) and needs_plain_tensors(
            OptimizerCloner(optimizer), options_of(group), weight.ndim, weight.device
        )
    except Exception as error:  # It needs more than gradients, such as a closure. Sharded tensors serve it, or raise.
        reraise_if_out_of_memory(error)
        return False


def _target(weight: Any, name: str) -> Target:
    """Describes a weight for the update. It is adopted, or another sharded tensor, or a plain one."""
    shard = getattr(weight, "_shard", weight)
    if not isinstance(shard, DTensor):
        return Target(0, name, Leaf((name,), tuple(weight.shape), is_weight=False), LocalShard(weight.detach()), None)
    if shard is weight:
        world = world_on(shard.device_mesh)
        leaf = leaf_of(shard, name, world)
    else:
        leaf, world = sharding_of(weight)
    return Target(0, leaf.name, leaf, LocalShard(_torch.local_of(shard).detach()), world)


def _gradient(weight: Tensor, target: Target) -> Tensor | None:
    """This rank's part of a weight's gradient, or None if no rank used the weight."""
    if target.world is None:
        return weight.grad
    local_shard = to_local_shard(weight.grad, target.leaf, target.world)
    return None if local_shard.is_unused else local_shard.local.detach()


def _store_result(optimizer: Optimizer, weight: Tensor, task: Task) -> None:
    """Writes a finished task's new values to the weight, and its new state to the optimizer."""
    local = task.target.local_shard.local
    job = task.job
    if not job.value.is_set_to(local):
        local.copy_(job.value)
    note_edit(local)
    state = sharded_state(task)
    state = {key: value for key, value in state.items() if not is_group_state(key)}
    optimizer.state[weight] = rewrap_subclasses(state, task.cls, job.options, local, task.target.leaf.shape)
