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

ROWS, CUT = (72, 64), 7  # Of two weights, and of the first piece of each.
ELEMENTS = 4608  # At least, where it can, so that optimizers which spare small tensors do not spare these.
STEPS = 6
# What turns a tensor into Python values without reading its elements.
METADATA = frozenset("__get__ __set__ __len__ __hash__ size dim numel nelement stride element_size type".split())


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
        generator = torch.Generator().manual_seed(0)
        history = [[_uneven(rows, ndim, generator).to(device) for rows in ROWS] for _ in range(1 + STEPS)]
        starts, *grads = history
        with _Reductions() as reductions:
            want = _ordinary(cls, options, starts, grads)
        if not _agree(_in_pieces(cls, options, starts, grads, cut=False), want, starts):
            raise ValueError(
                f"{cls.__name__} cannot be sharded: its step for one weight depends on other weights, on chance, or "
                "on state that it keeps outside `state` and `param_groups`"
            )
        if ndim and (reductions.seen or not _agree(_in_pieces(cls, options, starts, grads, cut=True), want, starts)):
            return Needs.WHOLE
    return Needs.ROWS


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

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), name_of(func)
        if name not in METADATA and not name.startswith(("is_", "new_", "_fused_")) and not name.endswith("_"):
            large = [tensor for tensor in among(Tensor, args[:1], None) if tensor.numel() >= ELEMENTS // 2]
            results = among(Tensor, [result], None)
            is_smaller = any(t.numel() < min(tensor.numel() for tensor in large) for t in results) if large else False
            self.seen |= is_smaller or (bool(large) and name in ("equal", "allclose", "tolist"))
        return result


def _uneven(rows: int, ndim: int, generator: torch.Generator) -> Tensor:
    """Rows of different sizes, so that a statistic of some rows is not that of all."""
    shape = [(), (rows * 72,), (rows, 72)][ndim] if ndim < 3 else (rows, 8, 9, *[1] * (ndim - 3))
    values = torch.randn(rows, 72, generator=generator, device="cpu", dtype=torch.float32)
    values *= torch.linspace(0.05, 3, rows, device="cpu")[:, None]
    return values.reshape(shape) if ndim else values[-1, -1].clone()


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
