"""What `sharded_checkpoints=True` writes in any framework, and the reading of either kind of checkpoint."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from functional_fsdp._adopt.adopter import pause_all
from functional_fsdp._adopt.optimizer_state import load_optimizer_state
from functional_fsdp._adopt.whole import load_whole
from functional_fsdp._comm.world import latest_world
from functional_fsdp._storage import save
from functional_fsdp._storage.checkpoints.folder import MANIFEST, swap_in
from functional_fsdp._storage.checkpoints.lazy import read_remaining
from functional_fsdp._storage.checkpoints.save import Location, checked_path

from ._sharded_tree import read_state, tree_of


def is_sharded(folder: Location) -> bool:
    """Whether a path is a checkpoint of the sharded kind."""
    return os.path.isfile(os.path.join(os.path.expanduser(folder), MANIFEST))


def save_state(path: Location, state: Mapping[str, Any]) -> None:
    """Saves each rank's rows of the sharded tensors in any structure, with all else in it. Collective.

    As the save of one file would, it replaces a file or a link to another checkpoint that is at `path`.
    """
    pause_all()
    checked_path(path)
    world = latest_world()
    with world.coordinator.together():
        tree = tree_of(state)
    target = Path(path).expanduser().absolute()
    is_in_the_way = world.rank == 0 and (target.is_file() or (target.is_symlink() and is_sharded(target)))
    if not world.coordinator.meet("a sharded checkpoint", {"replaces": int(is_in_the_way)}).get("replaces"):
        return save(target, tree)
    save(new := target.with_name(f".{target.name}.new"), tree)
    with world.coordinator.together():
        if world.rank == 0:
            swap_in(new, target)
    world.coordinator.meet("the end of a sharded checkpoint")
    return None


def load_state(path: Location, weights_only: bool | None = True, like: object = None) -> Any:
    """What `save_state` or `torch.save` wrote, with lazy tensors. Call `read_remaining` when it has been used."""
    return read_state(checked_path(path), weights_only, like) if is_sharded(path) else load_whole(path, weights_only)


def save_sharded(folder: Location, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
    """Saves the state dicts as `model`, `model_1`, ... and `optimizer`, `optimizer_1`, ... Collective."""
    save_state(folder, {key: owner.state_dict() for key, owner in _by_key(models, optimizers).items()})


def load_sharded(
    folder: Location, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], strict: bool = True
) -> None:
    """Loads what `save_sharded` wrote, in place, on any number of ranks. `strict` is for the models. Collective."""
    pause_all()
    owners = _by_key(models, optimizers)
    coordinator = latest_world().coordinator
    with coordinator.together():
        state = read_state(checked_path(folder), weights_only=True)
        if missing := [key for key in owners if key not in state]:
            raise ValueError(f"the checkpoint in {folder} has {', '.join(state)}, and lacks {', '.join(missing)}")
        for key, owner in owners.items():
            if isinstance(owner, nn.Module):
                owner.load_state_dict(state[key], strict)
            else:
                load_optimizer_state(owner, state[key])
        del state
        read_remaining()
    coordinator.meet("the end of a load")


def _by_key(models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> dict[str, nn.Module | Optimizer]:
    kinds: dict[str, Sequence[nn.Module | Optimizer]] = {"model": models, "optimizer": optimizers}
    return {f"{kind}_{at}" if at else kind: it for kind, owners in kinds.items() for at, it in enumerate(owners)}
