"""The state dicts of a rank that is saving an adopted model: their tensors are gathered when they are first used."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from functional_fsdp._handle.handle import Handle
from functional_fsdp._handle.precision import without_uncast_class
from functional_fsdp._optim.nested import find_in_state, is_wrapper, map_plain_tensors, unwrap_subclasses
from functional_fsdp._storage.exports.on_demand import OnDemand, whole_of
from functional_fsdp._storage.stored import Computed, DeferredTensor
from functional_fsdp._torch.typedefs import Args, Func, Kwargs

from ..identity import identity_of

StateDict = Mapping[str, Any]


class Writer:
    """Gives the library's code a stand-in for each sharded tensor. `defer` says how to gather one."""

    current: ClassVar["Writer | None"] = None

    def __init__(self, defer: Callable[[Tensor], DeferredTensor], is_in_call: bool) -> None:
        self.is_in_call = is_in_call  # The call must stay open, so the model's state dict has its handles.
        self._defer = defer
        self._known: dict[Hashable, tuple[Tensor, OnDemand]] = {}  # Holding the tensor keeps its key from being reused.

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        outer = Writer.current
        Writer.current = self
        try:
            yield
        finally:
            Writer.current = outer

    def on_demand(self, state: StateDict) -> dict[str, Any]:
        """The state dict with stand-ins. Tied weights get the same one."""
        return {name: self._stand_in(value) if isinstance(value, Tensor) else value for name, value in state.items()}

    def _stand_in(self, tensor: Tensor) -> Tensor:
        tensor = getattr(tensor, "_shard", tensor)
        if is_wrapper(tensor) and sharded_in({"": tensor}):
            whole = functools.partial(map_plain_tensors, lambda part: whole_of(self._stand_in(part)), tensor)
            return OnDemand.of(Computed(tensor, whole))
        if not isinstance(tensor, DTensor | Handle):
            return without_uncast_class(tensor)
        if (key := identity_of(tensor)) not in self._known:
            self._known[key] = tensor, OnDemand.of(self._defer(tensor))
        return self._known[key][1]


def state_dict(
    pause: Callable[[], None], module: nn.Module, _: str, method: Func, args: Args, kwargs: Kwargs
) -> object:
    """The route of `state_dict`. It gives shards, except to a method that is saving."""
    writer = Writer.current
    if not (writer and writer.is_in_call):
        pause()
    state = method(*args, **kwargs)
    if writer:  # An outer module passes the dict that it is filling, and has its own entries there.
        prefix = kwargs.get("prefix", "")
        added = itertools.takewhile(lambda name: name.startswith(prefix), reversed(state))
        state.update(writer.on_demand({name: state[name] for name in added}))
    return state


@contextlib.contextmanager
def showing(module: nn.Module, state: StateDict | None) -> Iterator[None]:
    """Makes `module.state_dict()` give this state, if there is one."""
    before = vars(module).get("state_dict")
    method = module.state_dict

    def replacement(*args: Any, **kwargs: Any) -> object:
        return method(*args, **kwargs) if args or kwargs or state is None else dict(state)

    vars(module)["state_dict"] = replacement
    try:
        yield
    finally:
        del vars(module)["state_dict"]
        if before is not None:
            vars(module)["state_dict"] = before


def sharded_in(state: StateDict) -> dict[Hashable, Tensor]:
    """By `identity_of`, the tensors that other ranks have a part of, those inside quantised weights included."""
    tensors = find_in_state(unwrap_subclasses(dict(state))).values()
    shards = (getattr(tensor, "_shard", tensor) for tensor in tensors)
    return {identity_of(shard): shard for shard in shards if isinstance(shard, DTensor | Handle)}
