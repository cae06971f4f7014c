"""A gather or a reduction that is under way. It may have several legs, such as between hosts and then inside one."""

from collections.abc import Generator
from typing import Generic, TypeVar

T = TypeVar("T")
# Each step waits for the last leg and sends the next, and yields whether yet another follows.
Legs = Generator[bool, None, T]


class Flight(Generic[T]):
    __slots__ = ("_legs", "_result", "has_next", "moved")
    _result: T

    def __init__(self, legs: Legs[T]) -> None:
        """Sends the first leg. If that fails, nothing was sent."""
        self.has_next = next(legs)
        self._legs: Legs[T] | None = legs
        self.moved = -1  # The schedule's step at which it last sent a leg.

    def advance(self) -> None:
        """Sends the next leg, if there is one."""
        if self.has_next:
            legs, self._legs = self._legs, None
            if legs is None:
                raise RuntimeError("a message failed half way, and cannot be sent again")
            self.has_next, self._legs = next(legs), legs

    def send_all(self) -> None:
        while self.has_next:
            self.advance()

    def land(self) -> T:
        """Waits for the result. It may be asked for again."""
        self.send_all()
        if legs := self._legs:
            self._legs = None
            try:
                next(legs)
            except StopIteration as end:
                self._result = end.value
        return self._result
