"""`named_weights`: an export without the disk, on every rank."""

import gc
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from functional_fsdp._comm.world import World
from functional_fsdp._params.params import Params, require_params

from ..sources import naming
from ..stored import DeferredTensor, InMemory
from .contents import Selection


def named_weights(
    params: Params, *, dtype: torch.dtype | None = None, rename: naming.Rename = None, merge: bool = False
) -> "NamedWeights":
    """Returns an iterator of the names and whole tensors that `export` would write, on every rank. Collective.

    The names are those of the published files, which the `load_weights` of vLLM and SGLang take. A weight is gathered
    when its turn comes, on the device that calls run on, and is the consumer's to keep. So the iterator holds one
    weight at a time, or one layer's in a merge. Finish with it before the next optimizer step.

    A rank that stops early, or raises, serves the others as soon as it drops the iterator or calls its `close()`. If
    it keeps the iterator and goes on to other collective work while the others read, all ranks get an error.

    Args:
        params: The weights, such as `adopted.params`. As for `export`, their model must still exist.
        dtype: For the floating weights. Buffers keep theirs.
        rename: As for `export`. A rank may drop names that others keep.
        merge: Gives a model that has peft adapters as its base model, with the active ones merged in. Otherwise it
            gives the active adapter alone.

    Examples:
        >>> import torch, functional_fsdp as ff
        >>> shard_fn = ff.shard(torch.nn.Linear(4, 3), device="cpu")
        >>> for name, tensor in ff.named_weights(shard_fn.init(), dtype=torch.bfloat16):
        ...     print(name, tuple(tensor.shape), tensor.dtype)
        weight (3, 4) torch.bfloat16
        bias (3,) torch.bfloat16
    """
    world = require_params(params, "named_weights' first argument")._world
    with world.coordinator.together(), torch.no_grad():
        selection = Selection(params, "reading from named_weights", dtype, rename, merge)
        tensors = dict(selection.contents(is_folder=False).tensors)
    world.coordinator.meet(f"named_weights of Params #{selection.checksum:08x}")
    return NamedWeights(world, selection, tensors)


class NamedWeights(Iterator[tuple[str, Tensor]]):
    """Not a generator, since one that never started has no way to serve the other ranks when it is dropped."""

    def __init__(self, world: World, selection: Selection, tensors: dict[str, DeferredTensor]) -> None:
        self._world = world
        self._selection: Selection | None = selection  # None once no rank can be waiting for this one.
        self._waiting = list(reversed(tensors.items()))
        self._meetings = _meetings(world)

    def __next__(self) -> tuple[str, Tensor]:
        selection = self._selection
        if selection is None:
            raise StopIteration
        self._selection = None  # All ranks hear of an error.
        if not self._waiting:
            selection.gatherer.serve()
            raise StopIteration
        name, deferred = self._waiting.pop()
        with self._world.coordinator.together(), torch.no_grad():
            tensor = deferred.read().to(
                self._world.fastest_topology.device, selection.dtype_of(deferred), copy=isinstance(deferred, InMemory)
            )
            tensor = tensor.contiguous()
        self._selection = selection
        self._meetings = _meetings(self._world)
        return name, tensor

    def close(self) -> None:
        """Stops early, and serves the other ranks until they have finished too."""
        selection = self._selection
        self._selection = None
        self._waiting.clear()
        if selection is not None:
            selection.gatherer.serve()

    def __del__(self) -> None:
        """Closes it, unless the ranks have met since, and so none is waiting here.

        The collector of cycles, which marks an object first, comes at another time on each rank, and so must not meet.
        """
        world = self._world
        if sys.is_finalizing() or gc.is_finalized(self) or world.parent is not dist.group.WORLD:
            return
        if _meetings(world) == self._meetings and not world.watchdog.fatal_error:
            self.close()


def _meetings(world: World) -> int:
    return world.watchdog.counters.handshakes + world.watchdog.skipped
