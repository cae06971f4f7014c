"""Finds out by experiment whether an optimizer gives the unsharded result when each rank steps only its rows.

No list of known classes is kept. `probe` compares steps on small tensors, whole and in parts, and `trial` does the same
on a tensor of a real weight's shape, for the optimizers whose answer depends on that.
"""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from functional_fsdp._layout.grid import Place
from functional_fsdp._layout.leaves import Leaf

from .experiment import OptimizerClass, WholeTensorUseMode, is_from_torch, is_opaque, isolated, reraise_if_out_of_memory
from .nested import Path, copy_state, find_in_state, leaf_like, map_state, unwrap_subclasses
from .update import Job, Update

# Small first, since a preconditioner can take minutes on more. Then large, since some optimizers spare small tensors.
SIDES = 10, 128
PARTS = 3  # How many ranks a probe pretends to have.
STEPS = 6
MORE_STEPS = 24  # For classes from outside `torch.optim`, on the small tensors.
LATER_COUNTS = 98, 998, 9_998, 999_998  # Where a warm-up may be over, and something periodic due.
STEPS_AT_FULL_SIZE = 3
MOST_UNCOMPILED = 2**22  # Above this, an optimizer that counts on being compiled would need too much memory without.


class StepNeeds(enum.Enum):
    """How much of a weight an optimizer's step must see."""

    ROWS = enum.auto()  # Any rows will do.
    TRIAL = enum.auto()  # It depends on the weight's shape and on where that is cut, as with blocks of 8-bit state.
    WHOLE = enum.auto()  # It looks at a whole tensor, one at a time.


@dataclasses.dataclass(frozen=True)
class StepStrategy:
    """Whether a leaf's step runs on each rank's rows or on the whole tensor, and how its state is split.

    The state means the same either way, so a run may resume with another strategy.
    """

    is_whole: bool
    split: Mapping[Path, tuple[int, ...]]  # The whole shapes of the state that is known to be split.
    shared: frozenset[Path] = frozenset()  # The state that a step on rows needs all of.


@dataclasses.dataclass(frozen=True)
class ProbeResult:
    """What `probe` found, which holds for all weights with some number of dimensions."""

    needs: StepNeeds
    alike: frozenset[Path]  # The state that has the weight's shape.
    shared: frozenset[Path] = frozenset()  # As in `StepStrategy`.


def probe(cls: OptimizerClass, options: dict[str, object], ndim: int, device: torch.device) -> ProbeResult:
    """Tries an optimizer on small weights of `ndim` dimensions. Raises if it cannot be sharded at all."""
    with isolated(cls, device):
        cls([nn.Parameter(torch.zeros((2,) * ndim, device=device))], **options)  # It checks its own options.
        results = []
        for side in SIDES:
            result = _probe(cls, _with_large_rate(options), ndim, side, device)
            results.append(result)
            if result.needs is StepNeeds.WHOLE:
                break
    return max(results, key=lambda result: result.needs.value)


def trial(
    cls: OptimizerClass, options: dict[str, object], leaf: Leaf, like: Tensor, places: Sequence[Place]
) -> StepStrategy:
    """Tries a tensor of this very shape and dtype, whole and as these ranks hold it. All ranks find the same."""
    options = _with_large_rate(options)
    generator = torch.Generator(like.device).manual_seed(0)
    start = torch.randn(leaf.shape, generator=generator, dtype=like.dtype, device=like.device)
    start *= torch.linspace(0.01, 1, leaf.shape[0], device=like.device).view(-1, *[1] * (start.ndim - 1))

    def stepped(part: Callable[[Tensor], Tensor]) -> Job:
        grads = (part(start).add(step).mul_(99).sin_().mul_(part(start)) for step in range(STEPS_AT_FULL_SIZE))
        return _stepped(cls, options, part(start), grads)

    with isolated(cls, like.device, may_compile=leaf.numel > MOST_UNCOMPILED):
        before = _generators(like.device)
        whole = stepped(lambda tensor: tensor)
        if places[0].replicas > 1 and not all(map(torch.equal, before, _generators(like.device))):
            raise ValueError(f"{cls.__name__} draws random numbers, so replicas would drift apart. Use no replicas.")
        if strategy := _strategy_on_rows(leaf, start, whole, places, stepped):
            return strategy
    return StepStrategy(
        True, {path: tuple(tensor.shape) for path, tensor in find_in_state(whole.state).items() if tensor.ndim}
    )


def uneven(rows: int, columns: int, ndim: int, generator: torch.Generator) -> Tensor:
    """Random values whose rows differ in magnitude, so that a statistic of some rows is not that of all."""
    values = torch.randn(rows, columns, generator=generator, device="cpu", dtype=torch.float32)
    values *= torch.linspace(0.05, 10, rows, device="cpu")[:, None]
    if ndim > 2:
        return values.view(rows, -1, 2, *[1] * (ndim - 3))
    return [values[-1, -1].clone(), values.view(-1), values][ndim]


def needs_plain_tensors(cls: OptimizerClass, options: dict[str, object], ndim: int, device: torch.device) -> bool:
    """Whether an optimizer cannot step sharded tensors, as `is_opaque` finds on a sample weight."""
    generator = torch.Generator().manual_seed(0)
    with isolated(cls, device):
        weight = nn.Parameter(uneven(SIDES[-1], SIDES[-1], ndim, generator).to(device))
        weight.grad = uneven(SIDES[-1], SIDES[-1], ndim, generator).to(device)
        return is_opaque(cls, _with_large_rate(options), weight)


def _with_large_rate(options: dict[str, object]) -> dict[str, object]:
    """The options with a large learning rate. One near zero, as in a warm-up, would hide any difference."""
    rate = options.get("lr")
    return options if rate is None else options | {"lr": max(float(cast(float, rate)), 0.05)}


def _probe(cls: OptimizerClass, options: dict[str, object], ndim: int, side: int, device: torch.device) -> ProbeResult:
    """Steps two weights of about `side` by `side`: together, each alone, and the first in parts, and compares."""
    generator = torch.Generator().manual_seed(0)
    is_builtin = is_from_torch(cls)
    is_small = side == SIDES[0]
    count = MORE_STEPS if is_small and not is_builtin else STEPS
    starts, *steps = [
        [uneven(rows, side, ndim, generator).to(device) for rows in (side + 3, side)] for _ in range(1 + count)
    ]
    starts = [start.flip(0) / 10 if ndim else start for start in starts]  # Unlike the gradients, for a trust ratio.
    try:
        with WholeTensorUseMode(side * side) as detector:
            weights = [nn.Parameter(start.clone()) for start in starts]
            optimizer = cls(weights, **options)
            _take_steps(optimizer, weights, steps)
            wanted = [weight.detach().clone() for weight in weights]
            later_counts = LATER_COUNTS if is_small and not is_builtin and not detector.reduces else ()
            for number in later_counts:
                with contextlib.suppress(Exception):  # Such as past the end of a schedule of its own.
                    _set_counts(optimizer, number)
                    _take_steps(optimizer, weights, steps[:3])
        wholes = [_stepped(cls, options, start, [step[at] for step in steps]) for at, start in enumerate(starts)]
        is_coupled = is_small and not is_builtin and _couples_weights(cls, options, starts, steps)
    except Exception as error:
        reraise_if_out_of_memory(error)
        raise ValueError(
            f"{cls.__name__} cannot be sharded: a trial step, with nothing but weights of {ndim} dimensions and their "
            f"gradients, raised {type(error).__name__}: {error}"
        ) from error
    if is_coupled or not all(map(_agree, (whole.value for whole in wholes), wanted, starts)):
        raise ValueError(
            f"{cls.__name__} cannot be sharded: its step for one weight depends on other weights, on chance, or on "
            "state that it keeps outside `state`"
        )
    start = starts[0]
    whole = wholes[0]
    may_vary = not is_builtin and (detector.measures or needs_plain_tensors(cls, options, ndim, device))
    alike = frozenset(path for path, t in find_in_state(whole.state).items() if t.shape == start.shape and not may_vary)
    if ndim == 0 or detector.reduces:
        return ProbeResult(StepNeeds.WHOLE, alike)
    if may_vary and not is_small:
        return ProbeResult(StepNeeds.TRIAL, alike)

    def stepped(part: Callable[[Tensor], Tensor]) -> Job:
        return _stepped(cls, options, part(start), [part(step[0]) for step in steps])

    places = [Place(shard, PARTS) for shard in range(PARTS)]
    strategy = _strategy_on_rows(Leaf((), tuple(start.shape), is_weight=True), start, whole, places, stepped)
    if strategy and may_vary:
        return ProbeResult(StepNeeds.TRIAL, alike)
    is_on_rows = strategy and alike == strategy.split.keys()
    return (
        ProbeResult(StepNeeds.ROWS, alike, strategy.shared)
        if strategy and is_on_rows
        else ProbeResult(StepNeeds.WHOLE, alike)
    )


def _couples_weights(
    cls: OptimizerClass, options: dict[str, object], starts: list[Tensor], steps: list[list[Tensor]]
) -> bool:
    """Whether one weight notices what another's gradients are, if only in its state.

    Huge ones that never change pass any threshold, and raise a rate that adapts to how far all weights have gone.
    """
    results = []
    for others in ([step[1] for step in steps], [1e9 * steps[0][1]] * len(steps)):
        weights = [nn.Parameter(start.clone()) for start in starts]
        optimizer = cls(weights, **options)
        _take_steps(optimizer, weights, [[step[0], other] for step, other in zip(steps, others, strict=True)])
        results.append(find_in_state([weights[0] - starts[0], unwrap_subclasses(optimizer.state.get(weights[0], {}))]))
    ordinary, with_huge = results
    return ordinary.keys() != with_huge.keys() or not all(
        _is_close(with_huge[path], ordinary[path]) for path in ordinary
    )


def _take_steps(optimizer: torch.optim.Optimizer, weights: list[nn.Parameter], steps: list[list[Tensor]]) -> None:
    for grads in steps:
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad.clone()
        optimizer.step()


def _set_counts(optimizer: torch.optim.Optimizer, number: int) -> None:
    """Moves an optimizer on to a later step number."""
    for holder in (*optimizer.param_groups, *optimizer.state.values()):
        if isinstance(holder, dict) and "step" in holder:
            holder["step"] = holder["step"] * 0 + number


def _stepped(cls: OptimizerClass, options: dict[str, object], start: Tensor, grads: Iterable[Tensor]) -> Job:
    """Steps one weight as a sharded run does: alone, by a new optimizer each time, and on copies."""
    job = Job(start, None, {}, options)
    for grad in grads:
        job = Job(job.value.clone(memory_format=torch.contiguous_format), grad, copy_state(job.state), options)
        Update(cls, [job])()
    return dataclasses.replace(job, grad=None)


def _strategy_on_rows(
    leaf: Leaf, start: Tensor, whole: Job, places: Sequence[Place], stepped: Callable[[Callable[..., Tensor]], Job]
) -> StepStrategy | None:
    """The strategy of stepping rows, if that leaves each rank with its rows of the whole's result and state."""
    tensors = find_in_state(whole.state)
    shared = {path for path, tensor in tensors.items() if tensor.shape != leaf.shape}
    split = {path: leaf_like(leaf, tensor.shape) for path, tensor in tensors.items() if tensor.ndim}
    for place in places:
        try:
            job = stepped(lambda tensor, place=place: place.part(leaf, tensor))
        except Exception as error:  # Such as on no rows at all.
            reraise_if_out_of_memory(error)
            return None
        is_alike = repr(map_state(_dtype, job.state)) == repr(map_state(_dtype, whole.state))
        if not is_alike or not _agree(job.value, place.part(leaf, whole.value), place.part(leaf, start)):
            return None
        for path, tensor in find_in_state(job.state).items():
            if not _is_close(tensor, tensors[path]):
                shared.discard(path)
            if path in split and not _is_close(tensor, place.part(split[path], tensors[path])):
                del split[path]
    if tensors.keys() - shared - split.keys():
        return None
    return StepStrategy(
        False, {path: state_leaf.shape for path, state_leaf in split.items() if path not in shared}, frozenset(shared)
    )


def _dtype(_: Path, tensor: Tensor) -> torch.dtype:
    return tensor.dtype


def _agree(got: Tensor, want: Tensor, start: Tensor) -> bool:
    """Whether two results are equal up to rounding, relative to how far the weights moved."""
    return bool(_norm(got - want) <= 1e-4 * _norm(want - start) + 3e-7 * _norm(want))


def _is_close(got: Tensor, want: Tensor) -> bool:
    if got.shape != want.shape:
        return False
    got, want = (tensor.to(torch.complex64 if tensor.is_complex() else torch.float32) for tensor in (got, want))
    got = got.nan_to_num(0, 0, 0)
    want = want.nan_to_num(0, 0, 0)
    return bool(_norm(got - want) <= 1e-4 * _norm(want))


def _norm(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
    return norm


def _generators(device: torch.device) -> list[Tensor]:
    """The states of the default random generators."""
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
