"""Lets a Lightning hook use the model on some ranks only, as in `if trainer.is_global_zero: sample()`."""

import contextlib
import functools
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist

from functional_fsdp._adopt.adopter import Adopter
from functional_fsdp._adopt.methods import RoutedMethod
from functional_fsdp._torch.typedefs import Args, Func, Kwargs

# Those that all ranks reach together, between steps.
HOOKS = ["on_fit_start", "on_sanity_check_start", "on_sanity_check_end"] + [
    f"on_{stage}_{span}{edge}"
    for stage in ("train", "validation", "test", "predict")
    for span in ("", "epoch_", "batch_")
    for edge in ("start", "end")
]


def make_hooks_collective(adopter: Adopter, owners: list[Any], undo: contextlib.ExitStack) -> None:
    """Runs each of the user's hooks in a collective scope, until `undo` closes. Collective.

    `owners` are the LightningModule and the callbacks.
    """
    by_label: dict[str, list[tuple[Any, str]]] = {}
    for owner in owners:
        for name in HOOKS:
            if _is_users(owner, name):
                by_label.setdefault(f"{type(owner).__name__}.{name}", []).append((owner, name))
    counts = {label: len(hooks) for label, hooks in by_label.items()}
    all_counts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(all_counts, counts)
    for label, hooks in by_label.items():
        if all(theirs.get(label) == len(hooks) for theirs in all_counts):  # A callback may exist on one rank only.
            for owner, name in hooks:
                undo.callback(_put_back, owner, name, vars(owner).get(name))
                route = functools.partial(_run, adopter, label)
                vars(owner)[name] = RoutedMethod(route, owner, name, getattr(owner, name))


def _is_users(owner: object, name: str) -> bool:
    """Whether the user wrote this hook. Lightning's own never call the model, and are spared the handshake."""
    if isinstance(owner, pl.Callback) and name in vars(owner):
        return True
    if not hasattr(owner, name):
        return False
    author = next(cls for cls in type(owner).__mro__ if name in vars(cls))
    return not author.__module__.startswith("lightning.pytorch.")


def _run(adopter: Adopter, label: str, owner: object, name: str, hook: Func, args: Args, kwargs: Kwargs) -> object:
    return adopter.run_collective(label, hook, *args, **kwargs)


def _put_back(owner: object, name: str, before: object) -> None:
    vars(owner).pop(name, None)
    if before is not None:
        vars(owner)[name] = before
