"""`auto_find_batch_size`: if any rank runs out of memory, all ranks start again with the same smaller batch.

accelerate retries on each rank that gets such an error. Here every rank gets it, and a step that only some ranks
finished is undone.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from accelerate.utils.memory import should_reduce_batch_size  # type: ignore[import-untyped]
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from functional_fsdp import _torch
from functional_fsdp._adopt.adopter import Adopter
from functional_fsdp._optim.cloning import options_of
from functional_fsdp._optim.nested import find_in_state, map_state, unwrap_subclasses
from functional_fsdp._sharded import note_edit

from .._buffers import BufferSync


class BatchSize(transformers.Trainer):
    """The Trainer's methods that look for a batch size that fits."""

    _adopter: Callable[[], Adopter]
    _buffer_sync: BufferSync
    _start: "_Start | None" = None  # Kept from one attempt of a `train` to the next.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            self._start = None

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """One attempt."""
        if not self.args.auto_find_batch_size:
            return super()._inner_training_loop(batch_size, *args, **kwargs)
        self.create_optimizer()
        adopter = self._adopter()
        if adopter.shard_fn._options.same_paths:
            raise ValueError("auto_find_batch_size cannot be used with same_paths, under which no error can be shared.")
        coordinator = adopter.shard_fn._world.coordinator
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)  # accelerate may have wrapped it.
        with _counting_steps(optimizer) as steps:
            try:
                # In this block the ranks also meet before each collective of the Trainer's, and hear of errors there.
                with coordinator.together():
                    self._start = self._start or _Start(optimizer, self._own_scheduler(), self.accelerator.scaler)
                    output = super()._inner_training_loop(batch_size, *args, **kwargs)
                    coordinator.meet("the end of training")
                return output
            except RuntimeError as error:
                if should_reduce_batch_size(error):
                    progress = [steps["begun"], steps["ended"], getattr(self._own_scheduler(), "last_epoch", None)]
                    self._clean_up(list(coordinator.handshaker.collect(progress).values()))
                raise

    def _own_scheduler(self) -> Any:
        """The user's scheduler, if there is one. The Trainer makes its own anew for each attempt."""
        return None if self._created_lr_scheduler else self.lr_scheduler

    def _clean_up(self, progress: list[list[int]]) -> None:
        """Leaves all ranks alike. Steps that all have finished stay, as they do in the plain Trainer."""
        model: Any = self.model
        model.zero_grad()
        self._buffer_sync = BufferSync(self.args.ddp_broadcast_buffers is not False)
        if scaler := self.accelerator.scaler:  # It would refuse to unscale the next gradients.
            scaler.scale(torch.zeros((), device=self.args.device))
            scaler.update(scaler.get_scale())
        begun, ended, _ = progress[0]
        if self._start and (begun != ended or any(theirs != progress[0] for theirs in progress)):
            self._start.restore()


class _Start:
    """This rank's shards of what an optimizer's step changes, on the host, as they were when `train` began.

    Half a step cannot be undone, and a copy before every step would slow training down.
    """

    def __init__(self, optimizer: Optimizer, *others: Any) -> None:
        """`others` have a `state_dict`, or are None."""
        self._optimizer = optimizer
        self._options = [copy.deepcopy(options_of(group)) for group in optimizer.param_groups]
        self._state = {weight: _same_tensors(state) for weight, state in optimizer.state.items()}
        self._others = [(other, copy.deepcopy(other.state_dict())) for other in others if other is not None]
        tensors = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
        tensors += [part for state in self._state.values() for part in find_in_state(unwrap_subclasses(state)).values()]
        self._values = [(tensor, _local(tensor).to("cpu", copy=True)) for tensor in tensors]

    def restore(self) -> None:
        for tensor, value in self._values:
            note_edit(_local(tensor).copy_(value))
        self._optimizer.state.clear()
        self._optimizer.state.update({weight: _same_tensors(state) for weight, state in self._state.items()})
        for group, options in zip(self._optimizer.param_groups, self._options, strict=True):
            for name in options_of(group):
                del group[name]
            group.update(copy.deepcopy(options))
        for other, state in self._others:
            other.load_state_dict(copy.deepcopy(state))


def _same_tensors(state: dict[str, object]) -> Any:
    return map_state(lambda _, tensor: tensor, state)


def _local(tensor: Tensor) -> Tensor:
    shard = getattr(tensor, "_shard", tensor)
    return (_torch.local_of(shard) if isinstance(shard, DTensor) else shard).detach()


@contextlib.contextmanager
def _counting_steps(optimizer: Optimizer) -> Iterator[dict[str, int]]:
    steps = {"begun": 0, "ended": 0}
    with (
        optimizer.register_step_pre_hook(lambda *_: steps.update(begun=steps["begun"] + 1)),
        optimizer.register_step_post_hook(lambda *_: steps.update(ended=steps["ended"] + 1)),
    ):
        yield steps
