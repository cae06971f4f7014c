"""Process groups and their backends."""

import contextlib
import ctypes
import datetime
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .typedefs import _C


class Backend(Protocol):
    """The methods of gloo's and NCCL's backends that the package calls. PyTorch's stubs lack them."""

    supports_coalescing: bool

    def send(self, tensors: list[Tensor], to: int, tag: int, /) -> dist.Work: ...
    def recv(self, tensors: list[Tensor], source: int, tag: int, /) -> dist.Work: ...
    def broadcast(self, tensor: Tensor, source: int, /) -> dist.Work: ...
    def allreduce(self, tensors: list[Tensor], /) -> dist.Work: ...
    def alltoall_base(self, into: Tensor, sent: Tensor, into_sizes: list[int], sizes: list[int], /) -> dist.Work: ...
    def _allgather_base(self, whole: Tensor, part: Tensor, /) -> dist.Work: ...
    def _reduce_scatter_base(self, part: Tensor, whole: Tensor, /) -> dist.Work: ...
    def _start_coalescing(self) -> None: ...
    def _end_coalescing(self) -> dist.Work: ...


def ignore_captures_of_other_threads() -> None:
    """Otherwise asking about an event would break a CUDA graph that another thread is capturing in the default mode.

    PyTorch's own watchdog does the same, in C++.
    """
    if torch.version.cuda:
        thread_local = ctypes.c_int(1)  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(thread_local))


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Backend:
    """A backend's methods skip the dispatcher, and so are not taken for the model's own collectives."""
    return cast(Backend, group._get_backend(device))


def default_timeout() -> datetime.timedelta:
    world: Any = dist.group.WORLD
    timeout: datetime.timedelta = world._get_backend(world._device_types[0]).options._timeout
    return timeout


def is_registered(group: dist.ProcessGroup) -> bool:
    """False once `destroy_process_group` has run."""
    return group in dist.distributed_c10d._world.pg_map


@contextlib.contextmanager
def naming_groups(name: str) -> Iterator[None]:
    """PyTorch names a subset's group by how many groups this rank has, which may differ from rank to rank."""
    c10d: Any = dist.distributed_c10d
    original = c10d._hash_ranks_to_str
    c10d._hash_ranks_to_str = lambda ranks: name
    try:
        yield
    finally:
        c10d._hash_ranks_to_str = original


@contextlib.contextmanager
def without_splitting() -> Iterator[None]:
    """If the default group has a device, a new group is split from its communicator, and that takes all ranks."""
    world: Any = dist.group.WORLD
    bound = world.bound_device_id
    world.bound_device_id = None
    try:
        yield
    finally:
        world.bound_device_id = bound


def before_shutdown(notify: Callable[[], None]) -> None:
    """`destroy_process_group` has no hook."""
    groups: Any = dist.ProcessGroup
    shutdown = groups.shutdown

    def notified(group: dist.ProcessGroup) -> None:
        notify()
        shutdown(group)

    groups.shutdown = notified


def abort_process_groups() -> None:
    """All of them, without waiting for other ranks."""
    dist.distributed_c10d._abort_process_group()


def is_destroying_groups(frame: types.FrameType | None) -> bool:
    stack = traceback.walk_stack(frame) if frame else ()
    return any(caller.f_code is dist.destroy_process_group.__code__ for caller, _ in stack)


def all_gather_into(backend: Backend, whole: Tensor, part: Tensor) -> dist.Work:
    return backend._allgather_base(whole, part)


def reduce_scatter_into(backend: Backend, part: Tensor, whole: Tensor) -> dist.Work:
    return backend._reduce_scatter_base(part, whole)


def launch_together(backend: Backend, launches: Sequence[Callable[[], dist.Work]]) -> list[dist.Work]:
    """One NCCL launch for several collectives. `_coalescing_manager` would not clean up after an exception."""
    if len(launches) == 1 or not backend.supports_coalescing:
        return [launch() for launch in launches]
    works = []  # One backend returns a work for each, and another one for all.
    backend._start_coalescing()
    try:
        for launch in launches:
            works.append(launch())
    finally:
        works.append(backend._end_coalescing())
    return [work for work in works if work is not None]


def before_collectives(notify: Callable[[str, dist.ProcessGroup], None]) -> torch.library.Library:
    """Calls `notify(name, group)` before each collective of `torch.distributed`, for as long as the result lives.

    Collectives are dispatcher operators, whoever calls them. A kernel on a key that otherwise falls through sees
    them all, at no cost to any other operator.
    """
    library = torch.library.Library("c10d", "IMPL")
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)

    def intercept(name: str) -> None:
        op = getattr(torch.ops.c10d, name).default
        at = [argument.name for argument in op._schema.arguments].index("process_group")

        def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: object) -> object:
            notify(name.strip("_"), dist.ProcessGroup.unbox(args[at]))
            return op.redispatch(keys & below, *args, **kwargs)

        library.impl(name, kernel, "BackendSelect", with_keyset=True)

    for qualified in _C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        if space == "c10d" and any(word in name for word in _COLLECTIVES):
            intercept(name)
    return library


_COLLECTIVES = ("reduce", "gather", "scatter", "alltoall", "broadcast", "barrier")


def wait_for(work: torch.ScriptObject | None) -> None:
    """As a `c10d` operator returns it. NCCL returns an empty one for a collective on the current stream."""
    if work is not None and (unboxed := dist.Work.unbox(work)) is not None:
        unboxed.wait()
