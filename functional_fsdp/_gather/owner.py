"""What a call asks of whoever keeps a model's shards behind the model's own Parameters."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor, nn


class ParameterOwner(Protocol):
    """Without an owner, the values are in the Params that each call is given, and nothing outlives the call.

    With one, each Parameter stands for a shard that has a `.grad` and a `requires_grad` of its own, and the owner
    decides when a call opens and ends. A weight is named by its index in the call.
    """

    @property
    def shards(self) -> Sequence[Tensor]: ...

    def pause(self) -> None:
        """Ends the open call. The next use of a weight opens another."""

    def notice_backward(self) -> None:
        """A backward pass has reached the open call."""

    def set_requires_grad(self, index: int, requires_grad: bool, is_live: bool, is_running: bool) -> None:
        """The model set this flag on a handle, whose call differentiates the weight if it `is_live`."""

    def follow_hooks(self, index: int) -> None:
        """The Parameter may have gained a hook that must run once its shard has a `.grad`."""

    def wrapped_methods(self, module: nn.Module) -> list[tuple[str, Callable[..., object] | None]]:
        """The methods that it has put in the module's `__dict__`, each with what was there before, if anything."""
