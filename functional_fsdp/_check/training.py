"""Trains a model through the public interface, and compares the result with the unsharded one."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import functional_fsdp as ff

from . import unsharded
from .errors import Mismatch, Skip
from .models import Batch, Model, Transformer, seeded
from .setting import Setting
from .unsharded import ADAMW, CLIP, STEPS, TrainingResult, batch_for

ShardOptions = dict[str, Any]  # Keyword arguments of `shard`.
StepResult = tuple[ff.Params, ff.OptState, Tensor, Tensor]  # With the mean loss, and the gradient's norm.
Train = Callable[[Model, Setting, ShardOptions], TrainingResult]


class FunctionalLoop:
    """A sharded model, its optimizer, and a training step in the functional style."""

    def __init__(self, model: Model, setting: Setting, options: ShardOptions) -> None:
        self.shard_fn = ff.shard(model, device=setting.device, **options)
        self.optimizer = ff.optimizer(torch.optim.AdamW, **ADAMW)
        self._has_buffers = any(True for _ in model.buffers())

    def init(self) -> tuple[ff.Params, ff.OptState]:
        params = self.shard_fn.init()
        return params, self.optimizer.init(params)

    def step(self, params: ff.Params, state: ff.OptState, batch: Batch, donate: bool = True) -> StepResult:
        if self._has_buffers:
            (loss, params), grads = ff.value_and_grad(ff.with_state(self.shard_fn), has_aux=True)(params, *batch)
        else:
            loss, grads = ff.value_and_grad(self.shard_fn)(params, *batch)
        grads, norm = ff.clip_by_global_norm(grads, CLIP)
        params, state = self.optimizer.step(params, grads, state, donate=donate)
        return params, state, ff.all_mean(loss), norm


def trains_alike(train: Train, build: Callable[[], Model], setting: Setting, **options: Any) -> str:
    """Checks that `train`, with these options of `shard`, gives the unsharded result."""
    model = seeded(build)
    dtype = options.get("compute_dtype")
    start = unsharded.weights_of(model)
    plain = copy.deepcopy(model)
    sharded = train(model, setting, options)
    expected = unsharded.train(plain, setting.device, setting.ranks, dtype)
    return unsharded.compare(sharded, expected, start, dtype)


def large_weight_trains_alike(setting: Setting) -> str:
    """Checks a weight that is too large to be packed with others, and so travels by another route."""
    width = 256
    words = setting.world.topology.direct_bytes // (width * torch.float32.itemsize) + 1
    return trains_alike(functional, functools.partial(Transformer, width, 1, words, (1, 4)), setting)


def functional(model: Model, setting: Setting, options: ShardOptions) -> TrainingResult:
    """Trains with Params. One more step at the end donates nothing, and so must leave its Params as they were."""
    loop = FunctionalLoop(model, setting, options)
    result, params, state = _steps(loop.step, *loop.init(), model, setting)
    before = {name: value.clone() for name, value in result.weights.items()}
    loop.step(params, state, batch_for(model, setting.device, STEPS, setting.rank), donate=False)
    for name, value in ff.full_state_dict(params).items():
        if not torch.allclose(value, before[name], rtol=0, atol=0, equal_nan=True):
            raise Mismatch(f"a step changed {name} in Params that were not donated to it")
    return result


def jitted(model: Model, setting: Setting, options: ShardOptions) -> TrainingResult:
    """Trains with the step under `jit`, which must replay."""
    if setting.device.type != "cuda":
        raise Skip("CUDA graphs need a GPU")
    loop = FunctionalLoop(model, setting, options)
    eager_calls: list[None] = []

    def step(params: ff.Params, state: ff.OptState, batch: Batch) -> StepResult:
        eager_calls.append(None)
        return loop.step(params, state, batch)

    result, _, _ = _steps(ff.jit(step, donate=(0, 1)), *loop.init(), model, setting)
    if len(eager_calls) >= STEPS:
        raise Mismatch(f"none of {STEPS} steps was a replay")
    return result


def adopted(model: Model, setting: Setting, options: ShardOptions) -> TrainingResult:
    """Trains an adopted model with `loss.backward()` and `torch.optim`."""
    sharded = ff.adopt(model, device=setting.device, **options)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    losses = []
    norms = []
    for step in range(STEPS):
        loss = model(*batch_for(model, setting.device, step, setting.rank))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(ff.all_mean(loss.detach()))
        norms.append(torch.tensor(norm.item()))
    return TrainingResult(losses, norms, ff.full_state_dict(sharded.params))


def _steps(
    step: Callable[..., StepResult], params: ff.Params, state: ff.OptState, model: Model, setting: Setting
) -> tuple[TrainingResult, ff.Params, ff.OptState]:
    # Nothing waits for the device between steps, since a wait would hide a race.
    batches = [batch_for(model, setting.device, number, setting.rank) for number in range(STEPS)]
    losses = []
    norms = []
    for batch in batches:
        params, state, loss, norm = step(params, state, batch)
        losses.append(loss)
        norms.append(norm)
    return TrainingResult(losses, norms, ff.full_state_dict(params)), params, state
