"""`explain`: what a model would cost on so many ranks, before any of them is started."""

import collections
import copy
import dataclasses
import re
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from functional_fsdp._comm.mesh import tp_mesh_of
from functional_fsdp._errors import in_bytes
from functional_fsdp._gather.options import ComputeDtype, Options
from functional_fsdp._layout.grid import Grid
from functional_fsdp._params.local_shard import LocalShard
from functional_fsdp._params.params import Params
from functional_fsdp._shard.function import ShardFn
from functional_fsdp._shard.scattered import has_scattered_weights

from .dry_run import META, MemoryTracker, SimulatedWorld, dry_run_step

MOST_RANKS = 2**17
SHOWN_UNITS = 12


class Unit(NamedTuple):
    """One row of an explanation's table of units."""

    name: str
    values: int
    nbytes: int  # When it is whole, in the compute dtype.


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` predicts, in bytes on rank 0, which holds the most. Activations are not included.

    Attributes:
        title: The model's class and size, and the ranks.
        units: Each unit's `name`, its number of `values`, and its `nbytes` when it is whole.
        shards: The weights. Under offload they are in host memory, as are the next two.
        gradients: Their gradients.
        optimizer: The optimizer's state.
        window: What whole weights, whole gradients and messages add at the peak.
        memory: The sum of those four.
        sent: What the rank sends in one forward and backward pass.
        between_hosts: The part of that which goes to other hosts.
    """

    title: str
    units: list[Unit] = dataclasses.field(repr=False)
    shards: int
    gradients: int
    optimizer: int
    window: int  # Whole weights, whole gradients and messages, when the sum of all is at its peak.
    sent: int
    between_hosts: int

    @property
    def memory(self) -> int:
        return self.shards + self.gradients + self.optimizer + self.window

    def __str__(self) -> str:
        kinds = collections.Counter(unit._replace(name=re.sub(r"\b\d+\b", "*", unit.name)) for unit in self.units)
        rows = [(name, f"{n} x {values:,} values, {in_bytes(size)}") for (name, values, size), n in kinds.items()]
        if len(rows) > SHOWN_UNITS:
            rows[SHOWN_UNITS - 4 : -3] = [("...", "")]
        memory = {"shards": self.shards, "gradients": self.gradients, "optimizer state": self.optimizer}
        memory |= {"whole units and messages": self.window, "total": self.memory}
        traffic = {"sent": self.sent, "of which between hosts": self.between_hosts}
        parts = {
            f"{len(self.units)} units": rows,
            "Memory per rank, at most, without activations": [(key, in_bytes(n)) for key, n in memory.items()],
            "Traffic per rank, for a forward and a backward pass": [(key, in_bytes(n)) for key, n in traffic.items()],
        }
        lines = [self.title]
        for heading, pairs in parts.items():
            width = max((len(key) for key, _ in pairs), default=0)
            lines += [heading, *(f"  {key:{width}}  {text}".rstrip() for key, text in pairs)]
        return "\n".join(lines)


def explain(
    model: nn.Module,
    *,
    ranks: int | tuple[int, int],
    ranks_per_host: int = 8,
    device: Literal["cuda", "cpu"] = "cuda",
    compute_dtype: ComputeDtype = None,
    keep: float = 0,
    prefetch: float | None = None,
    moments: int = 2,
) -> Explanation:
    """Prints and returns a model's units, and a prediction of a rank's memory and traffic.

    It needs no process group and no GPU. It runs the real schedule on `meta` tensors, for a step that uses each
    module once, in their order. The tests hold it to within 10% of real runs on 2 to 4 CPU ranks.

    It leaves out activations, the allocator's slack, NCCL's buffers, and the second copy of the gradients that
    clipping and `accumulate` make.

    Args:
        model: It gives the stored dtypes and the frozen weights. It may be on `meta`, but not tensor-parallel.
        ranks: How many, up to 131,072, or a pair `(replicas, shards)`.
        ranks_per_host: Decides what crosses between hosts.
        device: `"cuda"` predicts for NCCL, and `"cpu"` for gloo.
        compute_dtype: As for `shard`.
        keep: As for `shard`.
        prefetch: As for `shard`.
        moments: How many tensors of a weight's size the optimizer keeps. Adam has two.

    Examples:
        >>> import torch, functional_fsdp as ff
        >>> with torch.device("meta"):
        ...     model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(32)))
        >>> found = ff.explain(model, ranks=8, compute_dtype=torch.bfloat16)
        Sequential, 536,870,912 values, on 8 ranks
        32 units
          *  32 x 16,777,216 values, 32.0 MiB
        Memory per rank, at most, without activations
          shards                    256.0 MiB
        ...
        >>> found.sent < 6 * 536_870_912
        True
    """
    sizes = (1, ranks) if type(ranks) is int else ranks
    if not isinstance(model, nn.Module):
        raise TypeError(f"explain takes an nn.Module, not {type(model).__name__}")
    if not (isinstance(sizes, tuple) and len(sizes) == 2 and all(type(n) is int and n > 0 for n in sizes)):
        raise ValueError(f"ranks is a positive number, or a pair (replicas, shards), not {ranks!r}")
    replicas, shards = sizes
    count = replicas * shards
    if count > MOST_RANKS:
        raise ValueError(f"explain takes at most {MOST_RANKS:,} ranks, not {count:,}")
    for name, number, least in (("ranks_per_host", ranks_per_host, 1), ("moments", moments, 0)):
        if type(number) is not int or number < least:
            raise ValueError(f"{name} must be a whole number from {least} up, not {number!r}")
    if device not in ("cuda", "cpu"):
        raise ValueError(f'device is "cuda" or "cpu", not {device!r}')
    if tp_mesh_of(model) is not None:
        raise ValueError("explain takes a model that tensor parallelism has not split")
    options = Options.among(locals())
    options.validate()
    world: Any = SimulatedWorld(Grid((replicas, 1, shards), tuple(range(count))), ranks_per_host, device)
    if has_scattered_weights(model):  # Sharding would leave them on `meta`.
        model = copy.deepcopy(model)
    shard_fn = ShardFn(model, world, world.topology, options)
    params = _empty_params(shard_fn)
    uses = _uses(shard_fn, params)
    spec = dry_run_step(shard_fn, params, uses)  # The first step learns the plan.
    before = shard_fn.counters()
    with MemoryTracker() as memory:
        dry_run_step(shard_fn, params, uses)
    spent = shard_fn.counters() - before
    values = [sum(weight.leaf.numel for weight in unit) for unit in spec.units]
    stored = _local_bytes(params)
    trained = _local_bytes(params.trainable())
    where = f"{count:,} ranks" if replicas == 1 else f"{replicas:,} replicas of {shards:,} shards"
    explanation = Explanation(
        title=f"{type(model).__name__}, {sum(values):,} values, on {where}",
        units=list(map(Unit, spec.names, values, spec.sizes)),
        shards=stored,
        gradients=trained,
        optimizer=moments * trained,
        window=max(0, memory.peak - trained),
        sent=spent.bytes_sent,
        between_hosts=spent.bytes_between_hosts,
    )
    print(explanation)
    return explanation


def _local_bytes(params: Params) -> int:
    return sum(params._local_shard(name).local.nbytes for name in params)


def _empty_params(shard_fn: ShardFn) -> Params:
    """Rank 0's Params, on the meta device."""
    slots = shard_fn._slots
    layout = shard_fn._layout
    world = shard_fn._world
    own = dict(zip(slots.names, slots.weights, strict=True)) | slots.buffers
    trainable = [name for name in slots.names if own[name].requires_grad]
    local_shards = {}
    for name, leaf in layout.leaves.items():
        local = torch.empty(world.place.local_shape(leaf), dtype=own[name].dtype, device=META)
        local_shards[name] = LocalShard(local.requires_grad_(name in trainable))
    return Params(world, layout, local_shards, trainable)


def _uses(shard_fn: ShardFn, params: Params) -> list[tuple[int, bool]]:
    """Guesses a step's uses of weights from the module order, in the form that `dry_run_step` takes.

    A backward pass reads a weight to reach what was trained before it, unless the weight is a bias or a lookup table.
    """
    layout = shard_fn._layout
    indices = {name: index for index, name in enumerate(shard_fn._slots.names)}
    modules = shard_fn.model.named_modules(remove_duplicate=False)
    tables = {f"{path}.weight" for path, module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    uses = []
    is_after_trainable = False
    for key in dict.fromkeys((*layout.keys, *indices)):
        name = layout.first_names.get(key)
        if name in indices:
            uses.append((indices[name], is_after_trainable and key not in tables and not key.endswith("bias")))
            is_after_trainable |= name in params._trainable
    return uses
