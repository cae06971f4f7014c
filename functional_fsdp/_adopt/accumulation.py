"""An adopted model's `no_sync`, and the whole gradients that it holds back if the user has asked for that."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from functional_fsdp._sharded import Sharded, gathered

from .methods import RoutedMethod


class Accumulation:
    """As under DDP, a pass sends nothing only if both its call and the pass itself are in `no_sync`."""

    def __init__(self, may_hold: bool) -> None:
        self.may_hold = may_hold
        self.is_syncing = True
        self.grads: dict[int, Tensor] = {}  # This rank's own, by weight. Each is that weight's `.grad` meanwhile.

    @property
    def is_holding(self) -> bool:
        return self.may_hold and not self.is_syncing

    @contextlib.contextmanager
    def syncing(self, is_syncing: bool) -> Iterator[None]:
        before = self.is_syncing
        self.is_syncing = is_syncing
        try:
            yield
        finally:
            self.is_syncing = before

    @torch.no_grad()
    def take_over(self, shards: Sequence[Sharded]) -> None:
        """Makes whole the gradients that were averaged already, so that no weight has two. Collective.

        The mean over the ranks of what all have is that again.
        """
        for index, shard in enumerate(shards):
            if isinstance(shard.grad, Sharded):
                whole = gathered(shard.grad).clone()
                self.grads[index] = whole.add_(self.grads[index]) if index in self.grads else whole
                shard.grad = None


class NoSync(RoutedMethod):
    """The `no_sync` that an adopted model gains. A copy that is not adopted has nothing to hold back."""

    def __init__(self, model: nn.Module, accumulation: Accumulation) -> None:
        super().__init__(lambda *_: accumulation.syncing(False), model, "no_sync", contextlib.nullcontext)

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial, (contextlib.nullcontext,)
