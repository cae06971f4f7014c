"""Steps for optimizers that look at a whole tensor, such as Muon: each tensor is made whole on one rank, its owner.

Each replica takes the same steps by itself, so nothing crosses between replicas. The state stays split by rows between
steps, so checkpoints and memory are as for any other optimizer.
"""

import base64
import dataclasses
import math
import pickle
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from functional_fsdp._comm.world import World
from functional_fsdp._layout.grid import Axis, Place, assembled
from functional_fsdp._layout.leaves import Leaf

from .nested import Path, State, find_in_state, is_worth_splitting, leaf_like, map_state, opaque_objects_in
from .state import Task
from .update import Job, Update

ByRank = dict[int, list[Tensor]]
Expected = dict[int, list[tuple[tuple[int, ...], torch.dtype]]]  # The shape and dtype of what each rank sends.


@dataclasses.dataclass
class _TensorSpec:
    """Stands for a tensor in the description of the new state, which an owner sends to all ranks."""

    leaf: Leaf  # `is_weight` is false if every rank gets all of it.
    dtype: torch.dtype
    is_cpu: bool


def step_whole(world: World, tasks: Sequence[Task]) -> None:
    """Takes the tasks' steps, in rounds in which every rank owns one tensor of about the same size. Collective."""
    by_size = sorted(tasks, key=lambda task: -task.target.leaf.numel)
    places = {rank: place for rank, place in enumerate(world.grid.places) if place.replica == world.place.replica}
    loads = dict.fromkeys(places, 0)
    for start in range(0, len(by_size), len(places)):
        owners = sorted(places, key=loads.__getitem__)
        owned = dict(zip(owners, by_size[start : start + len(places)], strict=False))
        for owner, task in owned.items():
            loads[owner] += task.target.leaf.numel
        _round(world, places, owned)


def _round(world: World, places: dict[int, Place], owned: dict[int, Task]) -> None:
    """Sends each owner the parts of its tensor, steps there, and sends each rank its part of the result."""
    names = ", ".join(task.target.leaf.name for task in owned.values())
    own_task = owned.get(world.rank)
    sent = {rank: [tensor for _, tensor in _sent_from(task, world.place).values()] for rank, task in owned.items()}
    expected = {
        rank: [(place.local_shape(leaf), tensor.dtype) for leaf, tensor in _sent_from(own_task, place).values()]
        for rank, place in places.items()
        if own_task
    }
    received = _exchange(world, places, sent, expected, f"an optimizer step on the whole of {names}")
    replies: ByRank = {}
    with world.coordinator.together():
        summary = _step(places, own_task, received, replies) if own_task else None
    world.coordinator.meet("the end of a round of whole steps")
    summaries = world.handshaker.collect(summary)
    states = {owner: pickle.loads(base64.b64decode(summaries[owner])) for owner in owned}  # From this job's own ranks.
    expected = {}
    for owner, task in owned.items():
        expected[owner] = [(tuple(task.job.value.shape), task.job.value.dtype)]
        expected[owner] += [
            (world.place.local_shape(spec.leaf), spec.dtype)
            for spec in find_in_state(states[owner], _TensorSpec).values()
        ]
    received = _exchange(world, places, replies, expected, "the results of a round of whole steps")
    for owner, task in owned.items():
        _take(task, states[owner], *received[owner])


def _sent_from(task: Task, place: Place) -> dict[Path, tuple[Leaf, Tensor]]:
    """What the rank at `place` sends to the owner, each with this rank's part of it."""
    weight = task.target.leaf
    job = task.job
    tensors = {("value",): (weight, job.value), ("grad",): (weight, cast(Tensor, job.grad))}
    state = {
        ("state", *path): (task.split[path], t) for path, t in find_in_state(job.state).items() if path in task.split
    }
    return {path: pair for path, pair in (tensors | state).items() if place.holds_primary_copy(pair[0], place.replica)}


def _step(places: dict[int, Place], task: Task, received: ByRank, replies: ByRank) -> str:
    """Steps the whole tensor on its owner.

    Fills `replies` with each rank's part, and returns a description of the state.
    """
    weight = task.target.leaf
    parts: dict[tuple[Path, Leaf], dict[Place, Tensor]] = {}
    for rank, place in places.items():
        for (path, (leaf, _)), part in zip(_sent_from(task, place).items(), received.pop(rank), strict=True):
            parts.setdefault((path, leaf), {})[place] = part
    wholes = {path: assembled(leaf, parts.pop((path, leaf))) for path, leaf in list(parts)}
    state = map_state(lambda path, tensor: wholes.get(("state", *path), tensor), task.job.state)
    job = Job(wholes["value",], wholes["grad",], state, task.job.options)
    Update(task.cls, [job])()
    if opaque := opaque_objects_in(job.state):
        raise ValueError(
            f"{task.cls.__name__} cannot be sharded: it needs whole tensors, and its state has a "
            f"{type(opaque[0]).__name__}. Only tensors, numbers, and lists or dicts of them can move between ranks."
        )

    def spec_of(_: Path, whole: Tensor) -> _TensorSpec:
        is_split = is_worth_splitting(weight, whole)
        leaf = leaf_like(weight, whole.shape) if is_split else Leaf(weight.names, tuple(whole.shape), is_weight=False)
        return _TensorSpec(leaf, whole.dtype, whole.is_cpu and not is_split)

    described = map_state(spec_of, job.state)
    pairs = [
        (spec.leaf, tensor)
        for spec, tensor in zip(
            find_in_state(described, _TensorSpec).values(), find_in_state(job.state).values(), strict=True
        )
    ]
    for rank, place in places.items():
        replies[rank] = [place.part(leaf, whole) for leaf, whole in [(weight, job.value), *pairs]]
    return base64.b64encode(pickle.dumps(described)).decode()


def _take(task: Task, described: State, value: Tensor, *tensors: Tensor) -> None:
    """Puts an owner's reply into the task. `tensors` are the state's, in the order of `described`."""
    rest = iter(tensors)
    state = map_state(lambda _, spec: next(rest).cpu() if spec.is_cpu else next(rest), described, _TensorSpec)
    split = {path: spec.leaf for path, spec in find_in_state(described, _TensorSpec).items() if spec.leaf.is_weight}
    task.take_result(value, state, split)


def _exchange(world: World, places: dict[int, Place], sent: ByRank, expected: Expected, doing: str) -> ByRank:
    """An all-to-all of lists of tensors, among the ranks of this replica.

    They first meet, with their buffers made, so that all hear of it if one is out of memory.
    """
    rows = [sent.get(rank, []) for rank in places]
    sizes = [[math.prod(shape) * dtype.itemsize for shape, dtype in expected.get(rank, [])] for rank in places]
    sent_sizes = [sum(tensor.nbytes for tensor in row) for row in rows]
    with world.coordinator.together():
        flat = torch.empty(sum(map(sum, sizes)), dtype=torch.uint8, device=world.device)
        flats = [
            t.to(world.device).reshape(-1).contiguous().view(torch.uint8) for row in rows for t in row if t.numel()
        ]
        outgoing = torch.cat([flat[:0], *flats])
    world.coordinator.meet(doing)
    transport = world.process_groups.along(Axis.SLICE, Axis.SHARD)
    flat = transport.exchange(outgoing, sent_sizes, list(map(sum, sizes)), flat)
    del outgoing
    parts = iter(flat.split_with_sizes([size for row in sizes for size in row]))
    return {
        rank: [next(parts).clone().view(dtype).view(shape) for shape, dtype in expected[rank]]
        for rank in sorted(expected)
    }
