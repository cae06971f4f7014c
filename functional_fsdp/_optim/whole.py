"""Steps for optimizers that look at a whole tensor, such as Muon: each tensor is made whole on one rank only.

Their state stays split by rows between steps, so checkpoints and memory are as for any other optimizer.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._layout import Leaf
from .._world import World
from .update import Job, Update


class Task(NamedTuple):
    leaf: Leaf
    cls: type
    job: Job
    split: set[str]  # The keys of the state that is split by rows.


def step_whole(world: World, tasks: Sequence[Task]) -> None:
    """In each round, every rank owns one tensor of about the same size. Rewrites each job, and its set of keys."""
    by_size = sorted(tasks, key=lambda task: -task.leaf.numel)
    loads = [0] * world.ranks
    for start in range(0, len(by_size), world.ranks):
        owners = sorted(range(world.ranks), key=loads.__getitem__)
        owned = dict(zip(owners, by_size[start : start + world.ranks], strict=False))
        for owner, (leaf, *_) in owned.items():
            loads[owner] += leaf.numel
        _round(world, owned)


def _round(world: World, owned: dict[int, Task]) -> None:
    world.engine.meet(f"an optimizer step on the whole of {', '.join(task.leaf.name for task in owned.values())}")
    ranks, mine = range(world.ranks), owned.get(world.rank)
    sent = [_split_tensors(owned[rank]) if rank in owned else [] for rank in ranks]
    expected = [
        [(mine.leaf.local_shape(r, world.ranks), t.dtype) for t in sent[world.rank]] if mine else [] for r in ranks
    ]
    received = _exchange(world, sent, expected)
    replies: list[list[Tensor]] = [[] for _ in ranks]
    with world.engine.together():
        summary = _step(world, mine, received, replies) if mine else None
    world.engine.meet("the end of a round of whole steps")
    summaries = world.control.collect(summary)
    expected = [[] for _ in ranks]
    for owner, (leaf, _, job, _) in owned.items():
        rows = leaf.local_shape(world.rank, world.ranks)
        expected[owner] = [(rows, job.value.dtype)]
        for _, shape, dtype, _ in summaries[owner]["tensors"]:
            expected[owner].append((rows if tuple(shape) == leaf.shape else tuple(shape), getattr(torch, dtype)))
    received = _exchange(world, replies, expected)
    for owner, (leaf, _, job, split) in owned.items():
        value, *tensors = received[owner]
        job.value.copy_(value)
        job.state = summaries[owner]["values"]
        for (key, shape, _, is_cpu), tensor in zip(summaries[owner]["tensors"], tensors, strict=True):
            job.state[key] = tensor.cpu() if is_cpu else tensor
            if tuple(shape) == leaf.shape:
                split.add(key)


def _step(world: World, task: Task, received: list[list[Tensor]], replies: list[list[Tensor]]) -> dict[str, Any]:
    """Fills in what each rank gets back, and returns a description of it."""
    leaf, cls, local, split = task
    value, grad, *state = (torch.cat(parts) for parts in zip(*received, strict=True))
    job = Job(value, grad, local.state | dict(zip(sorted(split), state, strict=True)), local.options)
    Update(cls, [job])()
    tensors = {key: item for key, item in job.state.items() if isinstance(item, Tensor)}
    values = {key: item for key, item in job.state.items() if key not in tensors}
    if odd := [key for key, item in values.items() if not isinstance(item, int | float | str | None)]:
        raise ValueError(f"{cls.__name__} needs whole tensors, and its state {odd[0]!r} is neither tensor nor number")
    for rank, reply in enumerate(replies):
        for tensor in (job.value, *tensors.values()):
            reply.append(leaf.part(tensor, rank, world.ranks) if tensor.shape == leaf.shape else tensor)
    described = [(key, t.shape, str(t.dtype).removeprefix("torch."), t.is_cpu) for key, t in tensors.items()]
    return {"tensors": described, "values": values}


def _split_tensors(task: Task) -> list[Tensor]:
    _, _, job, split = task
    return [job.value, cast(Tensor, job.grad), *(job.state[key] for key in sorted(split))]


def _exchange(
    world: World, sent: list[list[Tensor]], expected: list[list[tuple[tuple[int, ...], torch.dtype]]]
) -> list[list[Tensor]]:
    """Each rank sends each rank a list of tensors."""
    nothing = torch.empty(0, dtype=torch.uint8, device=world.device)
    flats = [t.to(world.device).reshape(-1).contiguous().view(torch.uint8) for row in sent for t in row if t.numel()]
    sizes = [[math.prod(shape) * dtype.itemsize for shape, dtype in row] for row in expected]
    sent_sizes = [sum(tensor.nbytes for tensor in row) for row in sent]
    flat = world.transport.exchange(torch.cat([nothing, *flats]), sent_sizes, list(map(sum, sizes)))
    parts = iter(flat.split_with_sizes([size for row in sizes for size in row]))
    return [[next(parts).clone().view(dtype).view(shape) for shape, dtype in row] for row in expected]
