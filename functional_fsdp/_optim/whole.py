"""Steps for optimizers that look at a whole tensor, such as Muon: each tensor is made whole on one rank only.

Each replica takes the same steps by itself, so nothing crosses between replicas.
Their state stays split by rows between steps, so checkpoints and memory are as for any other optimizer.
"""

import base64
import dataclasses
import math
import pickle
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from functional_fsdp._comm.world import World
from functional_fsdp._layout.grid import Axis, Place, assembled
from functional_fsdp._layout.leaves import Leaf

from .nested import Path, found_in, is_worth_splitting, leaf_like, mapped, strangers_in
from .state import Task
from .update import Job, Update

ByRank = dict[int, list[Tensor]]


@dataclasses.dataclass
class Slot:
    """Stands for a tensor in the description of a state that its owner sends to all."""

    leaf: Leaf  # It is no weight, if every rank gets all of it.
    dtype: torch.dtype
    is_cpu: bool


def step_whole(world: World, tasks: Sequence[Task]) -> None:
    """In each round, every rank owns one tensor of about the same size. Rewrites each job, and what of it is split."""
    by_size = sorted(tasks, key=lambda task: -task.target.leaf.numel)
    team = {rank: place for rank, place in enumerate(world.grid.places) if place.replica == world.place.replica}
    loads = dict.fromkeys(team, 0)
    for start in range(0, len(by_size), len(team)):
        owners = sorted(team, key=loads.__getitem__)
        owned = dict(zip(owners, by_size[start : start + len(team)], strict=False))
        for owner, task in owned.items():
            loads[owner] += task.target.leaf.numel
        _round(world, team, owned)


def _round(world: World, team: dict[int, Place], owned: dict[int, Task]) -> None:
    names = ", ".join(task.target.leaf.name for task in owned.values())
    world.coordinator.meet(f"an optimizer step on the whole of {names}")
    mine = owned.get(world.rank)
    sent = {rank: [tensor for _, tensor in _supplied(task, world.place).values()] for rank, task in owned.items()}
    expected = {
        rank: [(place.local_shape(leaf), tensor.dtype) for leaf, tensor in _supplied(mine, place).values()]
        for rank, place in team.items()
        if mine
    }
    received = _exchange(world, team, sent, expected)
    replies: ByRank = {}
    with world.coordinator.together():
        summary = _step(team, mine, received, replies) if mine else None
    world.coordinator.meet("the end of a round of whole steps")
    summaries = world.handshaker.collect(summary)
    states = {owner: pickle.loads(base64.b64decode(summaries[owner])) for owner in owned}  # From this job's own ranks.
    expected = {}
    for owner, task in owned.items():
        expected[owner] = [(tuple(task.job.value.shape), task.job.value.dtype)]
        expected[owner] += [(world.place.local_shape(s.leaf), s.dtype) for s in found_in(states[owner], Slot).values()]
    received = _exchange(world, team, replies, expected)
    for owner, task in owned.items():
        _take(task, states[owner], *received[owner])


def _supplied(task: Task, place: Place) -> dict[Path, tuple[Leaf, Tensor]]:
    """What the rank at `place` sends to the owner, each with this rank's part of it."""
    weight = task.target.leaf
    job = task.job
    tensors = {("value",): (weight, job.value), ("grad",): (weight, cast(Tensor, job.grad))}
    state = {("state", *path): (task.split[path], t) for path, t in found_in(job.state).items() if path in task.split}
    return {path: pair for path, pair in (tensors | state).items() if place.supplies(pair[0], place.replica)}


def _step(team: dict[int, Place], task: Task, received: ByRank, replies: ByRank) -> str:
    """Fills in what each rank gets back, and returns a description of it."""
    weight = task.target.leaf
    parts: dict[tuple[Path, Leaf], dict[Place, Tensor]] = {}
    for rank, place in team.items():
        for (path, (leaf, _)), part in zip(_supplied(task, place).items(), received.pop(rank), strict=True):
            parts.setdefault((path, leaf), {})[place] = part
    wholes = {path: assembled(leaf, parts.pop((path, leaf))) for path, leaf in list(parts)}
    state = mapped(lambda path, tensor: wholes.get(("state", *path), tensor), task.job.state)
    job = Job(wholes["value",], wholes["grad",], state, task.job.options)
    Update(task.cls, [job])()
    if strangers := strangers_in(job.state):
        raise ValueError(
            f"{task.cls.__name__} cannot be sharded: it needs whole tensors, and its state has a "
            f"{type(strangers[0]).__name__}. Only tensors, numbers, and lists or dicts of them can move between ranks."
        )

    def slot(_: Path, whole: Tensor) -> Slot:
        is_split = is_worth_splitting(weight, whole)
        leaf = leaf_like(weight, whole.shape) if is_split else Leaf(weight.names, tuple(whole.shape), is_weight=False)
        return Slot(leaf, whole.dtype, whole.is_cpu and not is_split)

    described = mapped(slot, job.state)
    pairs = [
        (it.leaf, t) for it, t in zip(found_in(described, Slot).values(), found_in(job.state).values(), strict=True)
    ]
    for rank, place in team.items():
        replies[rank] = [place.part(leaf, whole) for leaf, whole in [(weight, job.value), *pairs]]
    return base64.b64encode(pickle.dumps(described)).decode()


def _take(task: Task, described: Any, value: Tensor, *tensors: Tensor) -> None:
    rest = iter(tensors)
    task.job.value.copy_(value)
    task.job.state = mapped(lambda _, slot: next(rest).cpu() if slot.is_cpu else next(rest), described, Slot)
    task.split = {path: slot.leaf for path, slot in found_in(described, Slot).items() if slot.leaf.is_weight}


def _exchange(
    world: World, team: dict[int, Place], sent: ByRank, expected: dict[int, list[tuple[tuple[int, ...], torch.dtype]]]
) -> ByRank:
    """Each rank sends some ranks of its replica a list of tensors."""
    nothing = torch.empty(0, dtype=torch.uint8, device=world.device)
    rows = [sent.get(rank, []) for rank in team]
    flats = [t.to(world.device).reshape(-1).contiguous().view(torch.uint8) for row in rows for t in row if t.numel()]
    sizes = [[math.prod(shape) * dtype.itemsize for shape, dtype in expected.get(rank, [])] for rank in team]
    sent_sizes = [sum(tensor.nbytes for tensor in row) for row in rows]
    transport = world.process_groups.along(Axis.SLICE, Axis.SHARD)
    flat = transport.exchange(torch.cat([nothing, *flats]), sent_sizes, list(map(sum, sizes)))
    parts = iter(flat.split_with_sizes([size for row in sizes for size in row]))
    return {
        rank: [next(parts).clone().view(dtype).view(shape) for shape, dtype in expected[rank]]
        for rank in sorted(expected)
    }
