"""What a running `grad` learns of the calls that are made under it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from functional_fsdp._comm.coordinator import Activity, Coordinator


class Tape:
    def __init__(self, scopes: contextlib.ExitStack) -> None:
        self.name = ""  # Of the transform.
        self.coordinators: list[Coordinator] = []
        self.calls: list[tuple[Any, Tensor | None]] = []  # Each call's binding and token.
        self.takers: dict[int, Callable[[Tensor], None]] = {}  # By a leaf's id: who holds its gradient, unreduced.
        self.uncrossed: set[int] = set()  # The ids of the leaves whose gradients go to the replicas later.
        # Autograd skips a node that leads to no input. One that all ranks must run is linked to this one.
        self.anchor = torch.empty((), device="cpu", requires_grad=True)
        self.meets_other_graphs = False  # Its graph runs into that of a `vjp`, which its pass must leave alone.
        self.is_recording = True
        self._scopes = scopes

    def join(self, coordinator: Coordinator) -> None:
        """From here on, an exception under the `grad` is raised on all of that engine's ranks."""
        if self.is_recording and coordinator not in self.coordinators:
            self.coordinators.append(coordinator)
            coordinator.current.abandon_if_left()
            scope = Activity("grad")
            scope.has_phases = False
            self._scopes.enter_context(coordinator.inside(scope))


running: list[Tape] = []


@contextlib.contextmanager
def record() -> Iterator[Tape]:
    with contextlib.ExitStack() as scopes:
        running.append(Tape(scopes))
        try:
            yield running[-1]
        finally:
            running.pop().calls.clear()


def recording() -> list[Tape]:
    return [tape for tape in running if tape.is_recording]


def join(coordinator: Coordinator) -> None:
    for tape in running:
        tape.join(coordinator)
