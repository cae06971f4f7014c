"""A reduction is local work, one gather of the ranks' partial results, and the same sum of those on every rank."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard

from functional_fsdp._torch.dtypes import wide

from . import unused
from .operators import Operator
from .sharding import Sharding, sharding_of
from .tensor import Sharded, current, gathered, make, note_write


class Reduction(NamedTuple):
    local: Callable[[Tensor, list[int]], Tensor]  # Keeps the dimensions.
    across: Callable[[Tensor], Tensor]  # Over the first dimension, which has a partial result for each rank.
    dtype: torch.dtype | None = None
    neutral: Any = 0  # The partial result of a rank without rows.


def run(op: Operator, args: Any, kwargs: Any) -> Any:
    """NotImplemented for any other operator."""
    if op.func.namespace != "aten":
        return NotImplemented
    if op.name == "_amp_foreach_non_finite_check_and_unscale_":
        return _unscale(op, *args)
    if op.writes or op.name not in _NAMES:
        return NotImplemented
    named = op.named(args, kwargs)
    if op.name.startswith("_foreach_"):
        return _of_list(op, named)
    tensor = named["self"]
    if not _is_reducible(tensor) or (op.name in ("max", "min") and len(named) > 1):
        return NotImplemented
    dim = named.get("dim")
    asked = [dim] if isinstance(dim, int) else list(dim or range(tensor.ndim))
    dims = sorted({at % tensor.ndim for at in asked if -tensor.ndim <= at < tensor.ndim})
    if len(dims) < len(asked) or dim == []:  # An error, or a meaning that differs by operator.
        return NotImplemented
    sharding = tensor._sharding
    split = tensor._sharding.spans.keys()
    kept = [at for at in range(tensor.ndim) if named.get("keepdim") or at not in dims]
    shape = tuple(1 if at in dims else tensor.shape[at] for at in kept)
    if split.isdisjoint(dims) and (tensor.shape[min(split)] > 1 or not sharding.cut_axes) and op.name not in _SPREADS:
        return make(
            op.func(current(tensor), *args[1:], **kwargs), sharding.moved({at: kept.index(at) for at in split}, shape)
        )
    reduction = _reduction(op.name, named, tensor.dtype, math.prod(tensor.shape[at] for at in dims))
    if reduction is None or not split <= set(dims):
        return NotImplemented
    local = current(tensor)
    if local.numel():
        partial = reduction.local(local, dims)
    else:
        nothing = local.new_zeros([1 if at in dims else size for at, size in enumerate(tensor.shape)])
        partial = reduction.local(nothing, dims).fill_(reduction.neutral)
    result = reduction.across(_from_each_rank(partial, sharding)).reshape(shape).to(reduction.dtype or partial.dtype)
    is_zero = unused.constant_of(tensor) == 0 and op.name != "all"
    return unused.marked(make(result, sharding.replicated(shape)), 0 if is_zero else None)


_SPREADS = frozenset({"var", "std"})
_NAMES = _SPREADS | frozenset(
    "sum nansum mean amax amin max min any all count_nonzero linalg_vector_norm norm _foreach_norm _foreach_max".split()
)


def _is_reducible(tensor: Tensor) -> bool:
    return isinstance(tensor, Sharded) and tensor._sharding.is_split and tensor.numel() > 0


def _reduction(name: str, named: dict[str, Any], dtype: torch.dtype, count: int) -> Reduction | None:
    """None for a dtype that is better left to the operator itself."""
    wanted = named.get("dtype") or dtype
    if name in ("any", "all") and dtype != torch.uint8:
        flags = getattr(torch, name)
        return Reduction(lambda x, dims: flags(x, dims, True), lambda parts: flags(parts, 0), neutral=name == "all")
    if name == "count_nonzero":
        return Reduction(lambda x, dims: (x != 0).sum(dims, True), lambda parts: parts.sum(0))
    if name == "sum" and named.get("dtype") is None and not (dtype.is_floating_point or dtype.is_complex):
        return Reduction(lambda x, dims: x.sum(dims, True), lambda parts: parts.sum(0))
    if not (dtype.is_floating_point and wanted.is_floating_point and wanted.itemsize >= dtype.itemsize):
        return None
    exact = wide(wanted)
    if name in ("sum", "nansum", "mean"):
        total = torch.nansum if name == "nansum" else torch.sum
        share = count if name == "mean" else 1
        return Reduction(lambda x, dims: total(x, dims, True, dtype=exact), lambda parts: parts.sum(0) / share, wanted)
    if name.endswith(("max", "min")):
        pick, neutral = (torch.amax, -math.inf) if name.endswith("max") else (torch.amin, math.inf)
        return Reduction(lambda x, dims: pick(x, dims, True), lambda parts: pick(parts, 0), wanted, neutral)
    if name.endswith("norm"):
        order = next((named[key] for key in ("ord", "p") if named.get(key) is not None), 2)
        return Reduction(
            lambda x, dims: torch.linalg.vector_norm(x, order, dims, True, dtype=exact),
            lambda parts: torch.linalg.vector_norm(parts, order or 1, 0),  # The norm of order 0 is a count.
            wanted,
            math.inf if order < 0 else 0,
        )
    freedom = count - (1 if named.get("correction") is None else named["correction"])
    if name in _SPREADS and freedom > 0:
        power = 0.5 if name == "std" else 1
        return Reduction(
            lambda x, dims: _moments(x.to(exact), dims), lambda parts: (_squares(parts) / freedom) ** power, wanted
        )
    return None


def _moments(values: Tensor, dims: list[int]) -> Tensor:
    variance, mean = torch.var_mean(values, dims, correction=0, keepdim=True)
    return torch.stack([torch.full_like(mean, values.numel() // mean.numel()), mean, variance])


def _squares(parts: Tensor) -> Tensor:
    """The sum of the squared distances from the mean of all."""
    counts, means, variances = parts.unbind(1)
    mean = (counts * means).sum(0) / counts.sum(0)
    return (counts * (variances + (means - mean).square())).sum(0)


def _of_list(op: Operator, named: dict[str, Any]) -> Any:
    """Tensors that the same axes of a mesh cut, and that have one dtype, share the collective."""
    tensors = named["self"]
    results: dict[int, Tensor] = {}
    groups: dict[Any, list[int]] = {}
    for at, tensor in enumerate(tensors):
        if not isinstance(tensor, Sharded):
            (results[at],) = op.func(**named | {"self": [tensor]})
            continue
        if not (tensor._sharding.is_regular and tensor.numel()):
            return NotImplemented
        groups.setdefault((tensor._sharding.mesh, tensor._sharding.cut_axes, tensor.dtype), []).append(at)
    reductions = {key: _reduction(op.name, named, key[2], 0) for key in groups}
    if None in reductions.values():
        return NotImplemented
    for key, places in groups.items():
        reduction = reductions[key]
        sharding = tensors[places[0]]._sharding
        assert reduction is not None and reduction.dtype is not None
        locals_ = [current(tensors[at]) for at in places]
        options = {"ord": named["ord"], "dtype": wide(reduction.dtype)} if "ord" in named else {}
        filled = [local for local in locals_ if local.numel()]
        found = iter(op.func(filled, **options) if filled else ())
        nothing = locals_[0].new_full((), reduction.neutral, dtype=options.get("dtype"))
        partial = torch.stack([next(found) if local.numel() else nothing for local in locals_])
        totals = reduction.across(_from_each_rank(partial, sharding)).to(reduction.dtype)
        scalar = sharding.replicated(())
        results |= {at: make(total.clone(), scalar) for at, total in zip(places, totals.unbind(), strict=True)}
    return [results[at] for at in range(len(tensors))]


def _unscale(op: Operator, grads: list[Tensor], found: Tensor, factor: Tensor) -> Any:
    """`GradScaler`'s. Every rank must hear of an overflow in any rank's rows."""
    ours = [grad for grad in grads if isinstance(grad, Sharded)]
    if isinstance(found, Sharded) or not all(grad._sharding.is_regular for grad in ours):
        return NotImplemented
    op.func([current(grad) if isinstance(grad, Sharded) else grad for grad in grads], found, gathered(factor))
    for grad in ours:
        note_write(grad)
    for sharding in {(grad._sharding.mesh, grad._sharding.cut_axes): grad._sharding for grad in ours}.values():
        found.copy_(_from_each_rank(found, sharding).amax(0))
    return None


def _from_each_rank(partial: Tensor, sharding: Sharding) -> Tensor:
    """Stacked. Collective among the ranks that hold different parts."""
    mesh = sharding.mesh
    axes = sharding.cut_axes
    placements = tuple(Shard(0) if axis in axes else Replicate() for axis in range(mesh.ndim))
    return sharding_of(mesh, placements, (math.prod(map(mesh.size, axes)), *partial.shape)).gather(partial[None])
