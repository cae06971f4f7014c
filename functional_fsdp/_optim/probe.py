"""Finds out by experiment whether an optimizer gives the unsharded result on shards, so that none does so wrongly."""

import enum
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .update import Job, updates_for

SHAPES = (96, 80), (64, 96)  # Large enough that optimizers which spare small tensors do not spare these.
STEPS = 4


class Needs(enum.Enum):
    ROWS = enum.auto()  # Any rows will do.
    WHOLE = enum.auto()  # It looks at a whole tensor, one at a time.


def probe(cls: Any, options: dict[str, Any], device: torch.device) -> Needs:
    name = cls.__name__
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise ValueError(
            f"{name} evaluates the loss itself and treats all weights as one vector, so it cannot be sharded"
        )
    if issubclass(cls, torch.optim.SparseAdam):
        raise ValueError(f"{name} needs sparse gradients, and the gradients of shards are dense. Use Adam.")
    rate = options.get("lr")
    if rate is not None:  # A rate near zero, as at the start of a warm-up, would hide any difference.
        options = options | {"lr": max(float(rate), 0.05)}
    with warnings.catch_warnings(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        warnings.simplefilter("ignore")
        generator = torch.Generator().manual_seed(0)
        starts = [_uneven(shape, generator).to(device) for shape in SHAPES]
        grads = [[_uneven(shape, generator).to(device) for shape in SHAPES] for _ in range(STEPS)]
        want = _ordinary(cls, options, starts, grads)
        for needs, cuts in ((Needs.WHOLE, []), (Needs.ROWS, [7])):
            if not _agree(_in_pieces(cls, options, starts, grads, cuts), want, starts):
                if needs is Needs.ROWS:
                    return Needs.WHOLE
                raise ValueError(
                    f"{name} cannot be sharded: its step for one weight depends on other weights, on chance, or on "
                    "state that it keeps outside `state` and `param_groups`"
                )
    return Needs.ROWS


def _uneven(shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Rows of different sizes, so that a statistic of some rows is not that of all."""
    return (
        torch.randn(shape, generator=generator, device="cpu") * torch.linspace(0.05, 3, shape[0], device="cpu")[:, None]
    )


def _ordinary(cls: Any, options: dict[str, Any], starts: list[Tensor], grads: list[list[Tensor]]) -> list[Tensor]:
    weights = [nn.Parameter(start.clone()) for start in starts]
    optimizer = cls(weights, **options)
    for step in grads:
        for weight, grad in zip(weights, step, strict=True):
            weight.grad = grad.clone()
        optimizer.step()
    return [weight.detach() for weight in weights]


def _in_pieces(
    cls: Any, options: dict[str, Any], starts: list[Tensor], grads: list[list[Tensor]], cuts: list[int]
) -> list[Tensor]:
    results = []
    for at, start in enumerate(starts):
        jobs = [Job(rows.clone(), rows, {}, options) for rows in start.tensor_split(cuts)]
        for step in grads:
            for job, grad in zip(jobs, step[at].tensor_split(cuts), strict=True):
                job.grad = grad.clone()
                updates_for(cls, [job])[0]()
        results.append(torch.cat([job.value for job in jobs]))
    return results


def _agree(got: list[Tensor], want: list[Tensor], starts: list[Tensor]) -> bool:
    """To rounding, relative to how far the weights moved."""
    triples = zip(got, want, starts, strict=True)
    return all(bool((a - b).norm() <= 1e-4 * (b - start).norm() + 3e-7 * b.norm()) for a, b, start in triples)
