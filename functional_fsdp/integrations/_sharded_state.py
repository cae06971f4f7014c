"""What `sharded_checkpoints=True` writes in any framework, and the reading of either kind of checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from functional_fsdp._adopt.adopter import pause_all
from functional_fsdp._adopt.whole import load_whole
from functional_fsdp._comm.world import latest_world
from functional_fsdp._storage import save
from functional_fsdp._storage.checkpoints.folder import MANIFEST, swap_in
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
