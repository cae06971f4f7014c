"""One process plays rank 0 of many. Each collective becomes the memory traffic that it would cause on this rank.

What rank r would send us is taken from our own memory: a gather repeats our shard, and a reduction averages the chunks
of our own gradient. So a model whose rows repeat, as `tile` makes them, computes what the unsharded one does, and its
gradients can be checked.

All engines meet this wire at the same place, the methods of PyTorch's process groups and back ends. It knows none of
them. On a GPU it works on a stream of its own, as NCCL does.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

# The methods that carry weights and gradients, under the names that they have in one version or another.
KINDS = {
    "gather": ("_allgather_base", "all_gather_single"),
    "gather_list": ("allgather",),
    "reduce_scatter": ("_reduce_scatter_base", "reduce_scatter_single"),
    "all_to_all": ("alltoall_base", "all_to_all_single"),
}


def start(ranks: int, device: torch.device) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    wire, (group, backend) = Wire(ranks, device), _classes(device)
    for kind, owner, name in _methods((group, backend), KINDS):
        setattr(owner, name, _method(wire.issue, getattr(wire, kind)))
    backend.supports_coalescing = True
    backend._start_coalescing, backend._end_coalescing = wire.start_batch, wire.end_batch


def tile(model: torch.nn.Module, ranks: int) -> torch.nn.Module:
    """Makes each weight's rows repeat rank 0's."""
    for name, weight in model.named_parameters():
        if len(weight) % ranks:
            raise ValueError(f"{name} has {len(weight)} rows, which {ranks} simulated ranks cannot share equally")
        chunks = weight.data.view(ranks, -1)
        chunks[1:] = chunks[0]
    return model


class Work(dist.Work):
    def __init__(self, event: torch.cuda.Event | None, held: object) -> None:
        super().__init__()
        self.event, self.held = event, held  # NCCL too holds the tensors until the wait.

    def wait(self, timeout: object = None) -> bool:
        if self.event is not None:
            self.event.wait()
        self.held = None
        return True


class Wire:
    def __init__(self, ranks: int, device: torch.device) -> None:
        self.ranks, self.stream = ranks, torch.cuda.Stream() if device.type == "cuda" else None
        self.batch: list[Callable[[], None]] | None = None

    def gather(self, whole: Tensor, part: Tensor, *options: object) -> None:
        whole, part = _words(whole, part)
        if whole.data_ptr() == part.data_ptr():
            torch.cat([part] * (self.ranks - 1), out=whole[len(part) :])
        else:
            torch.cat([part] * self.ranks, out=whole)

    def gather_list(self, wholes: list[list[Tensor]], parts: list[Tensor], *options: object) -> None:
        for place in wholes[0]:
            place.data.copy_(parts[0].data)

    def reduce_scatter(self, part: Tensor, whole: Tensor, options: object = None) -> None:
        reduce = torch.mean if options is not None and options.reduceOp == dist.ReduceOp.AVG else torch.sum
        reduce(whole.data.view(self.ranks, -1), 0, out=part.data.view(-1))

    def all_to_all(self, received: Tensor, sent: Tensor, *sizes: object) -> None:
        Tensor.copy_(*_words(received, sent))

    def issue(self, move: Callable[..., None], group: object, *arguments: object) -> Work | None:
        moves = [functools.partial(move, *arguments)]
        if self.batch is not None:
            self.batch += moves
            return None
        return self._launch(moves, getattr(arguments[-1], "asyncOp", True))

    def start_batch(self) -> None:
        self.batch = []

    def end_batch(self) -> Work:
        moves, self.batch = self.batch, None
        return self._launch(moves, True)

    def _launch(self, moves: list[Callable[[], None]], is_async: bool) -> Work:
        stream = self.stream if is_async else None  # NCCL runs a synchronous collective on the caller's stream.
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            for move in moves:
                move()
        return Work(None if stream is None else stream.record_event(), moves)


def collective_bytes(run: Callable[[], object], device: torch.device) -> float:
    """What this rank's collectives must send during `run`, by their sizes. For NCCL and the simulated wire."""
    sent = 0.0

    def counted(kind, method, group, *arguments, **options):
        nonlocal sent
        whole = arguments[1] if kind in ("reduce_scatter", "all_to_all") else arguments[0]
        size = sum(tensor.nbytes for tensor in torch.utils._pytree.tree_leaves(whole))
        sent += size if kind == "send" else size * (1 - 1 / group.size()) * (2 if kind == "all_reduce" else 1)
        return method(group, *arguments, **options)

    with contextlib.ExitStack() as stack:
        for kind, owner, name in _methods(_classes(device), KINDS | {"all_reduce": ("allreduce",), "send": ("send",)}):
            stack.enter_context(mock.patch.object(owner, name, _method(counted, kind, getattr(owner, name))))
        run()
    return sent


def _method(function: Callable[..., object], *first: object) -> Callable[..., object]:
    return lambda *arguments, **options: function(*first, *arguments, **options)


def _classes(device: torch.device) -> tuple[type, type]:
    """`torch.distributed`'s functions call the first. Ours calls the second."""
    return dist.ProcessGroup, type(dist.group.WORLD._get_backend(device))


def _methods(owners: tuple[type, ...], kinds: dict[str, tuple[str, ...]]) -> Iterator[tuple[str, type, str]]:
    for kind, names in kinds.items():
        yield from ((kind, owner, name) for owner in owners for name in names if hasattr(owner, name))


def _words(*tensors: Tensor) -> list[Tensor]:
    """Flat, and in the widest words that fit, so that a copy costs the same in any dtype. Autograd sees no write."""
    dtype = torch.uint8 if any((tensor.nbytes | tensor.data_ptr()) % 8 for tensor in tensors) else torch.int64
    return [tensor.data.view(-1).view(dtype) for tensor in tensors]
