"""Lets a Lightning hook use the model on some ranks only, as in `if trainer.is_global_zero: sample()`."""

import contextlib
import functools
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist

from functional_fsdp._adopt.adopter import Adopter
from functional_fsdp._adopt.methods import Routed

# Those that all ranks reach together, between steps.
HOOKS = ["on_fit_start", "on_sanity_check_start", "on_sanity_check_end"] + [
    f"on_{stage}_{span}{edge}"
    for stage in ("train", "validation", "test", "predict")
    for span in ("", "epoch_", "batch_")
    for edge in ("start", "end")
]


def attend_hooks(adopter: Adopter, owners: list[Any], undo: contextlib.ExitStack) -> None:
    """`owners` are the module and the callbacks. Collective."""
    found: dict[str, list[tuple[Any, str]]] = {}
    for owner in owners:
        for name in HOOKS:
            if _is_users(owner, name):
                found.setdefault(f"{type(owner).__name__}.{name}", []).append((owner, name))
    counts = {label: len(hooks) for label, hooks in found.items()}
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, counts)
    for label, hooks in found.items():
        if all(theirs.get(label) == len(hooks) for theirs in everyones):  # A callback may exist on one rank only.
            for owner, name in hooks:
                undo.callback(_put_back, owner, name, vars(owner).get(name))
                route = functools.partial(_run, adopter, label)
                vars(owner)[name] = Routed(route, owner, name, getattr(owner, name))


def _is_users(owner: Any, name: str) -> bool:
    """Lightning's own hooks never call the model, and are spared the handshake."""
    if isinstance(owner, pl.Callback) and name in vars(owner):
        return True
    author = next(cls for cls in type(owner).__mro__ if name in vars(cls)) if hasattr(owner, name) else pl.Callback
    return not author.__module__.startswith("lightning.pytorch.")


def _run(adopter: Adopter, label: str, owner: Any, name: str, hook: Any, args: Any, kwargs: Any) -> Any:
    return adopter.run_attended(label, hook, *args, **kwargs)


def _put_back(owner: Any, name: str, before: Any) -> None:
    vars(owner).pop(name, None)
    if before is not None:
        vars(owner)[name] = before
