"""What a running `grad` learns of the calls that are made under it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ._engine import Activity, Engine


class Tape:
    def __init__(self, scopes: contextlib.ExitStack) -> None:
        self.engines: list[Engine] = []
        self.calls: list[tuple[Any, Tensor | None]] = []  # Each call's binding and token.
        self.is_recording = True
        self._scopes = scopes

    def join(self, engine: Engine) -> None:
        """From here on, an exception under the `grad` is raised on all of that engine's ranks."""
        if self.is_recording and engine not in self.engines:
            self.engines.append(engine)
            engine.current.reap()
            scope = Activity("grad")
            scope.has_phases = False
            self._scopes.enter_context(engine.inside(scope))


running: list[Tape] = []


@contextlib.contextmanager
def record() -> Iterator[Tape]:
    with contextlib.ExitStack() as scopes:
        running.append(Tape(scopes))
        try:
            yield running[-1]
        finally:
            running.pop().calls.clear()


def join(engine: Engine) -> None:
    for tape in running:
        tape.join(engine)
