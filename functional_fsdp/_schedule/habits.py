"""Learns which calls are followed straight by their own backward pass, so that its plan can begin without asking."""

from collections.abc import Callable, Mapping

from .plans import MOST_PLANS

MOST_PROOF = 8
MOST_CALLS = 64  # Later calls of a step are not told apart.


class Habit:
    """What follows one call of a step. All ranks expect the same, since they learn it from handshakes."""

    def __init__(self) -> None:
        self._bits: Mapping[str, int] | None = None  # Those of the backward plan that followed last time, if one did.
        self._streak = 0
        self._proof = 1  # The streak that settles it. Each wrong guess costs a handshake, and doubles this.
        self._passes = 0
        self._ends_pass = False

    @property
    def expected(self) -> Mapping[str, int] | None:
        """The bits of the backward plan that is expected to follow, if one is."""
        return self._bits if self._streak >= self._proof else None

    def ends_pass(self, look: Callable[[], bool]) -> bool:
        """Whether autograd usually has nothing to run after the call, on this rank. It looks ever more rarely."""
        self._passes += 1
        if self._passes.bit_count() == 1:
            self._ends_pass = look()
        return self._ends_pass

    def note(self, bits: Mapping[str, int] | None) -> None:
        """What followed this time: the call's backward plan with these bits, or something else."""
        if bits != self._bits:
            if self.expected is not None:
                self._proof = min(2 * self._proof, MOST_PROOF)
            self._bits = bits
            self._streak = self._passes = 0
        self._streak += 1


class Habits:
    """A call is known by its key and its place in the step, since a backward pass follows only the last of several."""

    def __init__(self) -> None:
        self._habits: dict[tuple[str, int], Habit] = {}
        self._calls = 0

    def after_call(self, key: str) -> Habit:
        self._calls = min(self._calls + 1, MOST_CALLS)
        if (habit := self._habits.get((key, self._calls))) is None:
            if len(self._habits) >= MOST_PLANS:
                self._habits.clear()
            habit = self._habits[key, self._calls] = Habit()
        return habit

    def start_step(self) -> None:
        self._calls = 0
