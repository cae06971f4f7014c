"""A gather or a reduction that is under way. It may have several legs, such as between hosts and then inside one."""

from collections.abc import Generator
from typing import Generic, TypeVar

T = TypeVar("T", covariant=True)
# Each step waits for the last leg and sends the next, and yields whether yet another follows.
Stages = Generator[bool, None, T]


class PendingCollective(Generic[T]):
    __slots__ = ("_result", "_stages", "has_next", "moved")
    _result: T

    def __init__(self, stages: Stages[T]) -> None:
        """Sends the first leg. If that fails, nothing was sent."""
        self.has_next = next(stages)
        self._stages: Stages[T] | None = stages
        self.moved = -1  # The schedule's step at which it last sent a leg.

    def advance(self) -> None:
        """Sends the next leg, if there is one."""
        if self.has_next:
            stages = self._stages
            self._stages = None
            if stages is None:
                raise RuntimeError("a message failed half way, and cannot be sent again")
            self.has_next = next(stages)
            self._stages = stages

    def send_all(self) -> None:
        while self.has_next:
            self.advance()

    def wait(self) -> T:
        """Waits for the result. It may be asked for again."""
        self.send_all()
        if stages := self._stages:
            self._stages = None
            try:
                next(stages)
            except StopIteration as end:
                self._result = end.value
        return self._result
