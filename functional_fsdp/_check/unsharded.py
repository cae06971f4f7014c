"""The result that sharded training must give. Plain PyTorch works it out on each rank, with no communication."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from .errors import Mismatch
from .models import Batch, Model, batch_on

STEPS = 6  # Plans settle by the third, and `jit` captures the fourth.
MOST_BATCHES = 5  # Further ranks repeat these, so that the check takes no longer on many ranks.
CLIP = 1.0
# With the usual `eps`, AdamW would hide a wrong scale of the gradients, and magnify the rounding of small ones.
ADAMW: dict[str, Any] = {"lr": 0.01, "eps": 0.01}
TOLERANCE = {None: 1e-3, torch.bfloat16: 0.2}  # By compute dtype. In bfloat16, rounding alone makes a few hundredths.


@dataclasses.dataclass
class TrainingResult:
    losses: list[Tensor]  # The mean over ranks, at each step.
    norms: list[Tensor]  # Of the gradient.
    weights: dict[str, Tensor]  # At the end, with rank 0's buffers, on the CPU.


def batch_for(model: Model, device: torch.device, step: int, rank: int) -> Batch:
    return batch_on(device, model, step * MOST_BATCHES + rank % MOST_BATCHES)


def weights_of(model: Model) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}


def train(model: Model, device: torch.device, ranks: int, dtype: torch.dtype | None) -> TrainingResult:
    """Trains the plain model on the batches of all `ranks`, with weights cast to `dtype` for each pass."""
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    losses = []
    norms = []
    for step in range(STEPS):
        total = torch.zeros((), device=device)
        for rank in reversed(range(min(ranks, MOST_BATCHES))):  # Rank 0 is last, and only it writes to the buffers.
            state: dict[str, Tensor] = {name: weight.to(dtype) for name, weight in model.named_parameters()}
            state |= {name: buffer.clone() for name, buffer in model.named_buffers() if rank > 0}
            share = len(range(rank, ranks, MOST_BATCHES)) / ranks
            loss = share * torch.func.functional_call(model, state, batch_for(model, device, step, rank))
            loss.backward()
            total += loss.detach()
        losses.append(total)
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP))
        optimizer.step()
        optimizer.zero_grad()
    return TrainingResult(losses, norms, weights_of(model))


def compare(
    actual: TrainingResult, expected: TrainingResult, start: dict[str, Tensor], dtype: torch.dtype | None
) -> str:
    """Returns the report's text if the results agree, and else raises `Mismatch`.

    A weight's error is relative to how far training moved it, so that not training is an error of 1.
    """
    errors = {}
    for step in range(STEPS):
        errors[f"the loss at step {step}"] = _error(actual.losses[step], expected.losses[step], 0)
        errors[f"the gradient's norm at step {step}"] = _error(actual.norms[step], expected.norms[step], 0)
    errors |= {name: _error(actual.weights[name], value, start[name]) for name, value in expected.weights.items()}
    limit = TOLERANCE[dtype]
    if wrong := [name for name, error in errors.items() if not error <= limit]:
        raise Mismatch(
            f"{len(wrong)} of {len(errors)} values differ from the unsharded model's. "
            f"The first is {wrong[0]}, by {errors[wrong[0]]:.1e}, where the limit is {limit:.0e}"
        )
    return f"differs by {max(errors.values()):.0e} (limit {limit:.0e})"


def _error(actual: Tensor, expected: Tensor, start: Tensor | int) -> float:
    distance = torch.dist(actual.float().cpu(), expected.float().cpu()).item()
    scale: float = (expected - start).float().norm().item()
    if not scale:
        return math.inf if distance else 0.0
    return distance / scale
