"""Runs one optimizer step over many leaves, for `ff.optimizer` and for `adopt`.

Each leaf has a `Task`. Most run on this rank's rows, batched by optimizer class. The rest run whole on one rank.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from functional_fsdp._comm.world import World

from .experiment import OptimizerClass
from .state import Task, note_split
from .update import updates_for
from .whole import step_whole


def prepare_step(tasks: Sequence[Task], skip: Tensor | None = None) -> Callable[[], None]:
    """Checks the options and changes nothing. Returns a function that takes the step."""
    by_class: dict[OptimizerClass, list[Task]] = {}
    by_world: dict[World, list[Task]] = {}
    for task in tasks:
        if task.strategy.is_whole and task.target.world and task.target.is_distributed:
            by_world.setdefault(task.target.world, []).append(task)
        else:
            by_class.setdefault(task.cls, []).append(task)
    updates = [
        update for cls, alike in by_class.items() for update in updates_for(cls, [task.job for task in alike], skip)
    ]

    def run() -> None:
        for update in updates:
            update()
        for alike in by_class.values():
            for task in alike:
                note_split(task)
        for world, whole in by_world.items():
            if skip is None or not skip.item():
                step_whole(world, whole)

    return run
