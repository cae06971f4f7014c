"""An optimizer's state as a value, and a leaf's part of it as the plain tensors that a step works on."""

import copy
import dataclasses
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from .. import _internals
from .._errors import listed
from .._internals import pytree
from .._layout import refuse_differences, wrong_shape
from .._piece import converted
from .._sharded import check_alive, placement_of, wrap
from .targets import Target


@dataclasses.dataclass(frozen=True, eq=False)
class OptState:
    """An optimizer's state, as a pytree. As in `torch.optim`, a leaf has state from its first update on."""

    step: Tensor  # How many steps were taken.
    leaves: dict[str, dict[str, Any]]  # By the weight's name. What has a weight's shape is sharded as it is.

    def __repr__(self) -> str:
        keys = listed(dict.fromkeys(key for state in self.leaves.values() for key in state))
        return f"OptState(step={int(self.step)}, {len(self.leaves)} leaves{' with ' * bool(keys)}{keys})"


pytree.register_pytree_node(
    OptState,
    lambda state: ([state.step, state.leaves], None),
    lambda children, _: OptState(*children),
    serialized_type_name="functional_fsdp.OptState",
    flatten_with_keys_fn=lambda s: ([(pytree.GetAttrKey(name), getattr(s, name)) for name in ("step", "leaves")], None),
)


def local_state(target: Target, state: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """This rank's part of a leaf's state, and the keys of what is split."""
    split = {key: value for key, value in state.items() if isinstance(value, DTensor)}
    shape = target.leaf.shape
    if wrong := [wrong_shape(f"{target.name}'s {key}", t.shape, shape) for key, t in split.items() if t.shape != shape]:
        refuse_differences("the optimizer state is for other Params", (), (), wrong)
    for value in split.values():
        check_alive(value)
    return state | {key: _local(value, target) for key, value in split.items()}, set(split)


def _local(value: DTensor, target: Target) -> Tensor:
    """State from a checkpoint of another mesh may be cut otherwise than its weight."""
    if target.world and target.leaf.is_split and value.placements != placement_of(target.leaf, target.world):
        return converted(value, target.leaf, target.world).local
    return _internals.local_of(value)


def shown_state(target: Target, local: dict[str, Any], split: set[str], old: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `local_state`. A `DTensor` is slow to make, so one that was updated in place is used again."""
    state = dict(local)
    for key in split & local.keys():
        if isinstance(old.get(key), DTensor) and _internals.local_of(old[key]) is local[key]:
            state[key] = old[key]
        elif target.world:
            state[key] = wrap(local[key], target.leaf, target.world)
    return state


def copied(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value.clone() if isinstance(value, Tensor) else copy.deepcopy(value) for key, value in state.items()}
