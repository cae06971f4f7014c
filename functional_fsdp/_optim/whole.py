"""Steps for optimizers that look at a whole tensor, such as Muon: each tensor is made whole on one rank only.

Each replica takes the same steps by itself, so nothing crosses between replicas.
Their state stays split by rows between steps, so checkpoints and memory are as for any other optimizer.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._grid import Axis, Place, assembled
from .._layout import Leaf
from .._world import World
from .update import Job, Update

ByRank = dict[int, list[Tensor]]


class Task(NamedTuple):
    leaf: Leaf
    cls: type
    job: Job
    split: set[str]  # The keys of the state that is split by rows.


def step_whole(world: World, tasks: Sequence[Task]) -> None:
    """In each round, every rank owns one tensor of about the same size. Rewrites each job, and its set of keys."""
    by_size = sorted(tasks, key=lambda task: -task.leaf.numel)
    team = {rank: place for rank, place in enumerate(world.grid.places) if place.replica == world.place.replica}
    loads = dict.fromkeys(team, 0)
    for start in range(0, len(by_size), len(team)):
        owners = sorted(team, key=loads.__getitem__)
        owned = dict(zip(owners, by_size[start : start + len(team)], strict=False))
        for owner, (leaf, *_) in owned.items():
            loads[owner] += leaf.numel
        _round(world, team, owned)


def _round(world: World, team: dict[int, Place], owned: dict[int, Task]) -> None:
    world.engine.meet(f"an optimizer step on the whole of {', '.join(task.leaf.name for task in owned.values())}")
    mine, replica = owned.get(world.rank), world.place.replica
    sent = {rank: _split_tensors(task) for rank, task in owned.items() if world.place.supplies(task.leaf, replica)}
    expected = {
        rank: [(place.local_shape(mine.leaf), tensor.dtype) for tensor in _split_tensors(mine)]
        for rank, place in team.items()
        if mine and place.supplies(mine.leaf, replica)
    }
    received = _exchange(world, team, sent, expected)
    replies: ByRank = {}
    with world.engine.together():
        summary = _step(team, mine, received, replies) if mine else None
    world.engine.meet("the end of a round of whole steps")
    summaries = world.control.collect(summary)
    expected = {}
    for owner, (leaf, _, job, _) in owned.items():
        rows = world.place.local_shape(leaf)
        expected[owner] = [(rows, job.value.dtype)]
        for _, shape, dtype, _ in summaries[owner]["tensors"]:
            expected[owner].append((rows if tuple(shape) == leaf.shape else tuple(shape), getattr(torch, dtype)))
    received = _exchange(world, team, replies, expected)
    for owner, (leaf, _, job, split) in owned.items():
        value, *tensors = received[owner]
        job.value.copy_(value)
        job.state = summaries[owner]["values"]
        for (key, shape, _, is_cpu), tensor in zip(summaries[owner]["tensors"], tensors, strict=True):
            job.state[key] = tensor.cpu() if is_cpu else tensor
            if tuple(shape) == leaf.shape:
                split.add(key)


def _step(team: dict[int, Place], task: Task, received: ByRank, replies: ByRank) -> dict[str, Any]:
    """Fills in what each rank gets back, and returns a description of it."""
    leaf, cls, local, split = task
    places, columns = [team[rank] for rank in received], zip(*received.values(), strict=True)
    value, grad, *state = (assembled(leaf, dict(zip(places, parts, strict=True))) for parts in columns)
    job = Job(value, grad, local.state | dict(zip(sorted(split), state, strict=True)), local.options)
    Update(cls, [job])()
    tensors = {key: item for key, item in job.state.items() if isinstance(item, Tensor)}
    values = {key: item for key, item in job.state.items() if key not in tensors}
    if odd := [key for key, item in values.items() if not isinstance(item, int | float | str | None)]:
        raise ValueError(f"{cls.__name__} needs whole tensors, and its state {odd[0]!r} is neither tensor nor number")
    for rank, place in team.items():
        replies[rank] = [place.part(leaf, t) if t.shape == leaf.shape else t for t in (job.value, *tensors.values())]
    described = [(key, t.shape, str(t.dtype).removeprefix("torch."), t.is_cpu) for key, t in tensors.items()]
    return {"tensors": described, "values": values}


def _split_tensors(task: Task) -> list[Tensor]:
    _, _, job, split = task
    return [job.value, cast(Tensor, job.grad), *(job.state[key] for key in sorted(split))]


def _exchange(
    world: World, team: dict[int, Place], sent: ByRank, expected: dict[int, list[tuple[tuple[int, ...], torch.dtype]]]
) -> ByRank:
    """Each rank sends some ranks of its replica a list of tensors."""
    nothing, rows = torch.empty(0, dtype=torch.uint8, device=world.device), [sent.get(rank, []) for rank in team]
    flats = [t.to(world.device).reshape(-1).contiguous().view(torch.uint8) for row in rows for t in row if t.numel()]
    sizes = [[math.prod(shape) * dtype.itemsize for shape, dtype in expected.get(rank, [])] for rank in team]
    sent_sizes = [sum(tensor.nbytes for tensor in row) for row in rows]
    transport = world.teams.along(Axis.SLICE, Axis.SHARD)
    flat = transport.exchange(torch.cat([nothing, *flats]), sent_sizes, list(map(sum, sizes)))
    parts = iter(flat.split_with_sizes([size for row in sizes for size in row]))
    return {
        rank: [next(parts).clone().view(dtype).view(shape) for shape, dtype in expected[rank]]
        for rank in sorted(expected)
    }
