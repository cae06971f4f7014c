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
        self._is_from_torch = is_from_torch(cls)
        takes_tensors = self._is_from_torch and not options.get("differentiable")
        self._weights: list[Any] = [job.value.detach() if takes_tensors else nn.Parameter(job.value) for job in jobs]
        rate = options.get("lr")
        is_unreadable = isinstance(rate, Tensor) and jit_trace.is_capturing()  # A class checks its rate's sign.
        self._optimizer: Any = cls(self._weights, **options | ({"lr": 1.0} if is_unreadable else {}))
        self._is_fused = bool(options.get("fused")) and self._is_from_torch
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
        entries = group_entries(first.state)
        group.update(entries)
        copies_grads = not (self._is_fused or _leaves_grads_alone(optimizer))
        for weight, job in zip(self._weights, self._jobs, strict=True):
            if (grad := job.grad) is not None:
                is_ready = not copies_grads and grad.dtype is weight.dtype
                weight.grad = (grad if is_ready else grad.to(weight.dtype, copy=True)).contiguous()
            state = {key: item for key, item in job.state.items() if not is_group_state(key)} if entries else job.state
            if state:
                optimizer.state[weight] = self._prepared(dict(state), job)
        optimizer.step()
        group_state = {
            GROUP_PREFIX + key: value for key, value in group.items() if value is not initial.get(key, initial)
        }
        for weight, job in zip(self._weights, self._jobs, strict=True):
            job.state = optimizer.state.get(weight, {}) | group_state
            if not self._is_from_torch:  # It may have assigned to `.data`, or made tensor subclasses.
                job.value = weight.detach()
                job.state = unwrap_subclasses(job.state)

    def _prepared(self, state: State, job: Job) -> State:
        if self._on_device:  # Counts may come from a run on the CPU, or from steps outside `jit`.
            device = job.value.device
            for key, item in state.items():
                if isinstance(item, Tensor) and item.device != device:
                    state[key] = item.to(device)
        if self._is_from_torch:
            return state
        return rewrap_subclasses(state, self._cls, job.options, job.value, tuple(job.value.shape))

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
    usual: dict[object, list[Job]] = {}  # Most leaves have the very same options, and no state of their group's.
    for job in jobs:
        kind = id(job.options), job.value.is_complex(), *job.state
        if (batch := usual.get(kind)) is None:
            group_state = group_state_in(job.state)
            key = _comparable(job.options), _comparable(group_state), bool(job.state), job.value.is_complex()
            batch = next((batch for known, batch in batches if known == key), None)
            if batch is None:
                batch = []
                batches.append((key, batch))
            if not group_state:
                usual[kind] = batch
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


def _leaves_grads_alone(optimizer: torch.optim.Optimizer) -> bool:
    if type(optimizer) is torch.optim.SGD:
        return not optimizer.param_groups[0]["nesterov"]
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)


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
