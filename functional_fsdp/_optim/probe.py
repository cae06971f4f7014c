"""Finds out by experiment whether an optimizer gives the unsharded result on shards, so that none does so wrongly."""

import enum
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._arguments import among, name_of
from .update import Job, updates_for

# Small first, since a preconditioner can take minutes on more. Then large, since some optimizers spare small tensors.
SIDES = 10, 128
CUT, STEPS = 3, 6


class Needs(enum.Enum):
    ROWS = enum.auto()  # Any rows will do.
    WHOLE = enum.auto()  # It looks at a whole tensor, one at a time.


def probe(cls: Any, options: dict[str, Any], ndim: int, device: torch.device) -> Needs:
    """For weights of `ndim` dimensions. Raises if the optimizer cannot be sharded at all."""
    _refuse_by_interface(cls)
    cls([nn.Parameter(torch.zeros((2,) * ndim, device=device))], **options)  # It checks its own options.
    if (rate := options.get("lr")) is not None:  # A rate near zero, as in a warm-up, would hide any difference.
        options = options | {"lr": max(float(rate), 0.05)}
    with warnings.catch_warnings(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        warnings.simplefilter("ignore")
        for side in SIDES:
            if _needs_whole(cls, options, ndim, side, device):
                return Needs.WHOLE
    return Needs.ROWS


def _needs_whole(cls: Any, options: dict[str, Any], ndim: int, side: int, device: torch.device) -> bool:
    generator = torch.Generator().manual_seed(0)
    starts, *grads = [
        [_uneven(rows, side, ndim, generator).to(device) for rows in (side + 2, side)] for _ in range(1 + STEPS)
    ]
    starts = [start.flip(0) / 10 if ndim else start for start in starts]  # Unlike the gradients, for a trust ratio.
    with _Reductions(side * side) as reductions:
        want = _ordinary(cls, options, starts, grads)
    if not _agree(_in_pieces(cls, options, starts, grads, cut=False), want, starts):
        raise ValueError(
            f"{cls.__name__} cannot be sharded: its step for one weight depends on other weights, on chance, or on "
            "state that it keeps outside `state`"
        )
    if ndim == 0 or reductions.seen:
        return ndim > 0
    return not _agree(_in_pieces(cls, options, starts, grads, cut=True), want, starts)


def _refuse_by_interface(cls: Any) -> None:
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise ValueError(
            f"{cls.__name__} evaluates the loss itself and treats all weights as one vector, so it cannot be sharded"
        )
    if issubclass(cls, torch.optim.SparseAdam):
        raise ValueError(f"{cls.__name__} needs sparse gradients, and the gradients of shards are dense. Use Adam.")


class _Reductions(TorchFunctionMode):
    """Sees a norm or a maximum being taken, even where it does not yet change the step, as under a threshold."""

    def __init__(self, elements: int) -> None:
        super().__init__()
        self._elements, self.seen = elements, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), name_of(func)
        is_on_weight = any(tensor.numel() >= self._elements for tensor in among(Tensor, args[:1], None))
        if is_on_weight and not name.startswith(("new_", "__get__")):
            is_smaller = any(tensor.numel() < self._elements for tensor in among(Tensor, [result], None))
            self.seen |= is_smaller or name in ("equal", "allclose", "tolist", "numpy")
        return result


def _uneven(rows: int, columns: int, ndim: int, generator: torch.Generator) -> Tensor:
    """Rows of different sizes, so that a statistic of some rows is not that of all."""
    values = torch.randn(rows, columns, generator=generator, device="cpu", dtype=torch.float32)
    values *= torch.linspace(0.05, 10, rows, device="cpu")[:, None]
    if ndim > 2:
        return values.view(rows, -1, 2, *[1] * (ndim - 3))
    return [values[-1, -1].clone(), values.view(-1), values][ndim]


def _ordinary(cls: Any, options: dict[str, Any], starts: list[Tensor], grads: list[list[Tensor]]) -> list[Tensor]:
    weights = [nn.Parameter(start.clone()) for start in starts]
    optimizer = cls(weights, **options)
    for step in grads:
        for weight, grad in zip(weights, step, strict=True):
            weight.grad = grad.clone()
        optimizer.step()
    return [weight.detach() for weight in weights]


def _in_pieces(
    cls: Any, options: dict[str, Any], starts: list[Tensor], grads: list[list[Tensor]], cut: bool
) -> list[Tensor]:
    def pieces(tensor: Tensor) -> list[Tensor]:
        return [piece.clone() for piece in (tensor.tensor_split([CUT]) if cut else [tensor])]

    results = []
    for at, start in enumerate(starts):
        jobs = [Job(rows, rows, {}, options) for rows in pieces(start)]
        for step in grads:
            for job, grad in zip(jobs, pieces(step[at]), strict=True):
                job.grad = grad
                updates_for(cls, [job])[0]()
        results.append(torch.cat([job.value for job in jobs]) if cut else jobs[0].value)
    return results


def _agree(got: list[Tensor], want: list[Tensor], starts: list[Tensor]) -> bool:
    """To rounding, relative to how far the weights moved."""
    triples = zip(got, want, starts, strict=True)
    return all(bool((a - b).norm() <= 1e-4 * (b - start).norm() + 3e-7 * b.norm()) for a, b, start in triples)
