"""One step of a `torch.optim` class on plain tensors, with its state passed in and handed back."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from functional_fsdp import _torch
from functional_fsdp._streams.host_copier import moved_to
from functional_fsdp._tracing import jit_trace

from .experiment import OptimizerClass, is_from_torch
from .nested import State, unwrap_subclasses
from .schedules import ScheduledRate
from .subclasses import rewrap_subclasses

GROUP_PREFIX = "param_group."  # Starts the key of state that an optimizer keeps in its group, such as a step count.


@dataclasses.dataclass
class Job:
    """The plain tensors and the options of one leaf's step, which overwrites `value` and the tensors of `state`."""

    value: Tensor
    grad: Tensor | None
    state: State
    options: dict[str, object]


class Update:
    """One optimizer over a batch of jobs.

    Making it checks the options and changes nothing. Calling it takes the step.
    """

    def __init__(self, cls: OptimizerClass, jobs: Sequence[Job], skip: Tensor | None = None) -> None:
        """The jobs have equal options, and all have state or none has."""
        self._cls = cls
        self._jobs = jobs
        self._skip = skip
        first = jobs[0]
        options = first.options | ({"fused": True} if _should_fuse(cls, first.options, jobs) else {})
        self._weights = [nn.Parameter(job.value) for job in jobs]
        rate = options.get("lr")
        is_unreadable = isinstance(rate, Tensor) and jit_trace.is_capturing()  # A class checks its rate's sign.
        self._optimizer: Any = cls(self._weights, **options | ({"lr": 1.0} if is_unreadable else {}))
        self._is_fused = bool(options.get("fused")) and is_from_torch(cls)
        self._on_device = bool(options.get("fused") or options.get("capturable"))
        if jit_trace.is_graphed():
            self._prepare_for_a_graph(rate)

    def __call__(self) -> None:
        optimizer = self._optimizer
        first = self._jobs[0]
        if self._skip is not None:
            if self._is_fused and self._can_skip_on_device():
                optimizer.grad_scale = None
                optimizer.found_inf = moved_to(first.value.device, self._skip.float())
            elif self._skip.item():
                return
        group = optimizer.param_groups[0]
        initial = dict(group)
        group.update(group_entries(first.state))
        leaves_grads_alone = self._is_fused or type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        for weight, job in zip(self._weights, self._jobs, strict=True):
            if job.grad is not None:
                weight.grad = job.grad.to(job.value.dtype, copy=not leaves_grads_alone).contiguous()
            if state := {key: value for key, value in job.state.items() if not is_group_state(key)}:
                if self._on_device:  # Counts may come from a run on the CPU, or from steps outside `jit`.
                    state |= {key: item.to(job.value.device) for key, item in state.items() if isinstance(item, Tensor)}
                if not is_from_torch(self._cls):
                    state = rewrap_subclasses(state, self._cls, job.options, job.value, tuple(job.value.shape))
                optimizer.state[weight] = state
        optimizer.step()
        group_state = {
            GROUP_PREFIX + key: value for key, value in group.items() if value is not initial.get(key, initial)
        }
        for weight, job in zip(self._weights, self._jobs, strict=True):
            job.value = weight.detach()
            job.state = unwrap_subclasses(optimizer.state.get(weight, {}) | group_state)

    def _prepare_for_a_graph(self, rate: object) -> None:
        """Sets the optimizer up for a CUDA graph, in which all that changes from step to step must be on the device."""
        group = self._optimizer.param_groups[0]
        first = self._jobs[0]
        if "capturable" in group:
            group["capturable"] = True
            self._on_device = True
            _torch.allow_uncaptured_steps(self._optimizer)
        counts = [value for key, value in first.state.items() if key in ("step", f"{GROUP_PREFIX}step")]
        if not self._on_device and any(getattr(count, "device", None) != first.value.device for count in counts):
            raise NotImplementedError(
                f"jit cannot capture {type(self._optimizer).__name__}, which counts its steps on the host and has no "
                "capturable option. Take the optimizer's step outside jit."
            )
        if isinstance(rate, ScheduledRate | Tensor):
            group["lr"] = rate.for_graph(self._on_device) if isinstance(rate, ScheduledRate) else rate

    def _can_skip_on_device(self) -> bool:
        """Whether the fused kernel can skip the step by itself, so that the host need not read the flag.

        If SGD's kernel skips its first step, it leaves the momentum unset. Without dampening, zeros will do.
        """
        group = self._optimizer.param_groups[0]
        if not isinstance(self._optimizer, torch.optim.SGD) or self._jobs[0].state or not group["momentum"]:
            return True
        if group["dampening"]:
            return False
        for job in self._jobs:
            job.state = {"momentum_buffer": torch.zeros_like(job.value)}
        return True


def updates_for(cls: OptimizerClass, jobs: Sequence[Job], skip: Tensor | None = None) -> list[Update]:
    """Batches the jobs that one optimizer can step together."""
    batches: list[tuple[object, list[Job]]] = []
    shared = {id(job.options): job.options for job in jobs}  # Most leaves have the very same dict.
    options = {number: _comparable(given) for number, given in shared.items()}
    for job in jobs:
        key = options[id(job.options)], _comparable(group_state_in(job.state)), bool(job.state), job.value.is_complex()
        batch = next((batch for known, batch in batches if known == key), None)
        if batch is None:
            batch = []
            batches.append((key, batch))
        batch.append(job)
    return [Update(cls, batch, skip) for _, batch in batches]


def is_group_state(key: object) -> bool:
    return isinstance(key, str) and key.startswith(GROUP_PREFIX)


def group_state_in(state: State) -> dict[str, object]:
    """The entries of a leaf's state that belong in its parameter group, with their prefix."""
    return {key: value for key, value in state.items() if is_group_state(key)}


def group_entries(state: State) -> dict[str, object]:
    """The same entries without the prefix, as the parameter group has them."""
    return {key.removeprefix(GROUP_PREFIX): value for key, value in group_state_in(state).items()}


def advance_group_state(
    cls: OptimizerClass, idle: Job, stepped: Sequence[Job], skip: Tensor | None
) -> dict[str, object]:
    """The group's state for a leaf without a gradient. A count that the group keeps goes on without that leaf."""
    options = _comparable(idle.options)
    sibling = next((job for job in stepped if _comparable(job.options) == options), None)
    if sibling is None:
        sibling = Job(idle.value, None, group_state_in(idle.state), idle.options)
        Update(cls, [sibling], skip)()
    return group_state_in(sibling.state)


def _comparable(value: object) -> object:
    """Options in a form that `==` can compare without reading a tensor."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_comparable, value))
    if isinstance(value, ScheduledRate):
        return value.key
    return id(value) if isinstance(value, Tensor) else value


def _should_fuse(cls: object, options: dict[str, object], jobs: Sequence[Job]) -> bool:
    """Whether to turn on PyTorch's fused kernel, where the user chose no implementation."""
    if any(options.get(name) is not None for name in ("fused", "foreach")) or options.get("differentiable"):
        return False
    kernels = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
    has_kernel = cls in kernels or (cls is torch.optim.Adagrad and jobs[0].value.is_cpu)
    return has_kernel and jobs[0].value.is_floating_point()
