"""`adopt`, and what it returns."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._params import Params, require_params
from .._piece import Piece
from .._quantised import Flattened, Quantised
from .._shard import ShardFn, shard
from .._split import Split
from .._state_dict import whole_leaves
from . import optimizers
from .adopter import Adopter
from .methods import route_methods
from .parameter import hollow_out, refill, restore


class Adopted:
    """A model that is sharded in place. `adopt` makes one, and the model keeps it alive."""

    def __init__(self, shard_fn: ShardFn, params: Params) -> None:
        slots = self._slots = shard_fn._slots
        buffers = slots.read().buffers
        self._buffers = [(table, name, leaf) for _, table, name, leaf in buffers if leaf is not None]
        on_device = {leaf: params[leaf].to(shard_fn.device) for _, _, leaf in self._buffers}
        for _, table, name, leaf in buffers:
            table[name] = slots.placed(table, name, shard_fn.device) if leaf is None else on_device[leaf]
        slots.disown_buffers()
        self._adopter: Adopter = Adopter(shard_fn, params)
        adopter = slots.adopter = self._adopter
        adopter.adopted = self
        for index, (name, weight) in enumerate(zip(slots.names, slots.weights, strict=True)):
            wrapper, first = slots.wrappers.get(index), adopter.shards[index]
            if isinstance(wrapper, Flattened):
                vars(weight)["_adopter"] = adopter
            else:
                hollow_out(weight, name, first, adopter)
                first = weight
            if isinstance(wrapper, Quantised):  # Outside a call, its parts are their shards.
                wrapper.fill([first, *adopter.shards[index + 1 : index + wrapper.leaves]])
        self._undo = contextlib.ExitStack()
        self._undo.callback(route_methods(self.model, adopter.run))
        self._undo.callback(optimizers.watch_steps(adopter))

    @property
    def model(self) -> nn.Module:
        """The model that was adopted."""
        return self._slots.model

    @property
    def params(self) -> Params:
        """The model's state as Params, for `full_state_dict`, `export` and `save`. They share the model's memory.

        Under offload the buffers are copies, since the model keeps its own on the device.
        """
        adopter, names = self._live(), self._slots.names
        adopter.pause()
        pieces = {name: Piece(adopter.params._piece(name).local.detach()) for name in names}
        pieces |= {
            leaf: Piece(table[name].detach().to(adopter.params._world.device)) for table, name, leaf in self._buffers
        }
        trainable = [name for name, leaf in zip(names, adopter.shards, strict=True) if leaf.requires_grad]
        return adopter.params._replace(pieces, trainable=trainable)

    def load(self, params: Params) -> None:
        """Copies Params into the model."""
        self._live().shard_fn._check(require_params(params, "load's argument"))
        mine = self.params
        with torch.no_grad():
            for name in self._slots.names:
                mine._piece(name).local.copy_(params._piece(name).local)
            for table, name, leaf in self._buffers:
                table[name].detach().copy_(params._piece(leaf).local)

    @contextlib.contextmanager
    def call(self, name: str = "call") -> Iterator[None]:
        """Makes a block of code one call, as a method of the model is: in it, each rank may take its own path."""
        adopter = self._live()
        adopter.serve()
        with adopter.scoped(name):
            adopter.begin()
            yield

    def release(self, device: torch.device | str | None = None) -> nn.Module:
        """Gives back the plain model, whole on every rank, on its present device or on `device`. Collective.

        Gradients, and the state of optimizers that have stepped, become whole too. What tensor parallelism had split
        is split again.
        """
        params, adopter, slots = self.params, self._adopter, self._slots
        world, members = params._world, [member for unit in adopter.shard_fn._units for member in unit]
        device = device or world.device

        def mine(index: int, whole: Tensor) -> Tensor:
            leaf, strides = members[index]
            part = world.place.slice_of(leaf, whole)
            return torch.empty_strided(part.shape, strides, dtype=part.dtype, device=device).copy_(part)

        def unsharded(index: int, value: DTensor) -> Tensor:
            if (whole := value.full_tensor()).shape != members[index][0].shape:
                return whole.to(device, copy=True)
            wrapper = slots.wrappers.get(index)
            return wrapper.of(mine(index, whole)) if isinstance(wrapper, Split) else mine(index, whole)

        indices = {name: index for index, name in enumerate(slots.names)}
        wholes = whole_leaves(params, None, "release")
        values = {indices[name]: mine(indices[name], whole) for name, whole in wholes if name in indices}
        self._undo.close()
        slots.adopter = None
        for index, (weight, leaf) in enumerate(zip(slots.weights, adopter.shards, strict=True)):
            if isinstance(wrapper := slots.wrappers.get(index), Flattened):
                del vars(weight)["_adopter"]
            else:
                restore(weight, DTensor if isinstance(wrapper, Split) else slots.classes[index])
            if wrapper:
                wrapper.fill([values[at] for at in range(index, index + wrapper.leaves)])
            else:
                refill(weight, values[index], leaf.requires_grad)
            weight.grad = None if leaf.grad is None else unsharded(index, leaf.grad)
        optimizers.make_whole(slots.weights, unsharded)
        adopter.shards.clear()
        del adopter.params  # Whoever still holds this object must not hold the shards.
        return self.model.to(device)

    def __repr__(self) -> str:
        return f"Adopted({self._adopter.shard_fn!r})"

    def _live(self) -> Adopter:
        if self._slots.adopter is None:
            raise RuntimeError("the model was released. Adopt it again to shard it.")
        return self._adopter


def adopt(model: nn.Module, *, source: Any = None, **options: Any) -> Adopted:
    """Shards a model in place, for a loop that owns it. Collective.

    `model(x)` and its other methods, `.backward()`, `torch.optim` and state dicts then work as they are. The
    options are those of `shard`, and `source`, `seed`, `rename`, `missing` and `unexpected` of `ShardFn.init`.

    >>> import torch, functional_fsdp as ff
    >>> model = torch.nn.Linear(4, 3)
    >>> adopted = ff.adopt(model, device="cpu")
    >>> model(torch.ones(4)).sum().backward()
    >>> torch.optim.SGD(model.parameters(), lr=0.1).step()
    >>> adopted.release().bias.grad
    tensor([1., 1., 1.])
    """
    for_init = {name: options.pop(name) for name in ("seed", "rename", "missing", "unexpected") if name in options}
    shard_fn = shard(model, **options)
    return Adopted(shard_fn, shard_fn.init(source, **for_init))
