"""The report that rank 0 prints, a line for each check, and the verdict at its end."""

import contextlib
import enum
import faulthandler
import os
import sys
import textwrap
import threading
import time
from collections.abc import Iterator

FACT_WIDTH = 11
NAME_WIDTH = 36
EXIT_DELAY_S = 2  # torchrun kills all ranks when one exits, so none exits before all have had time to speak.


class Outcome(enum.StrEnum):
    OK = "ok"
    FAILED = "FAILED"
    SKIPPED = "skipped"
    PEER_FAILED = "failed, in FSDP2 and not in this library"


class Report:
    """The outcomes so far. All ranks keep one, so that all know the verdict, and only one of them prints."""

    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._outcomes: list[tuple[str, Outcome]] = []
        self._name = ""
        self._start = time.monotonic()

    @property
    def status(self) -> int:
        """The process's exit status."""
        return int(bool(self._named(Outcome.FAILED)))

    def write(self, text: str = "", end: str = "\n") -> None:
        if self._is_shown:
            print(text, end=end, flush=True)

    def write_facts(self, facts: dict[str, str]) -> None:
        for name, value in facts.items():
            self.write(f"{name:{FACT_WIDTH}}{value}")

    @contextlib.contextmanager
    def line(self, name: str, seconds: float, on_timeout: Outcome) -> Iterator[None]:
        """Starts a check's line with its name, so that a crash leaves that.

        If the block outlasts `seconds`, the check gets the outcome `on_timeout`, and the process ends.
        """
        self._name = name
        self.write(f"{name:{NAME_WIDTH}}", end="")
        timer = threading.Timer(seconds, self._time_out, (seconds, on_timeout))
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def finish_line(self, outcome: Outcome, text: str) -> None:
        self._outcomes.append((self._name, outcome))
        first, _, rest = text.partition("\n")
        self.write(f"{outcome}: {first}" if first else outcome)
        if rest:
            self.write(textwrap.indent(rest, "    "))

    def give_verdict(self, is_whole: bool = True) -> None:
        passed, failed, skipped = map(self._named, (Outcome.OK, Outcome.FAILED, Outcome.SKIPPED))
        seconds = time.monotonic() - self._start
        self.write(f"\nVerdict: {'FAILED' if failed else 'PASSED'}. {len(passed)} ok in {seconds:.0f} s.")
        for heading, names in ("Failed", failed), ("Skipped", skipped):
            if names:
                self.write(f"{heading}: {'; '.join(names)}.")
        if self._named(Outcome.PEER_FAILED):
            self.write("FSDP2 did not run here, so there is no comparison. That does not count against this library.")
        elif not is_whole:
            self.write("The ranks could not go on, so any later checks did not run.")

    def _named(self, wanted: Outcome) -> list[str]:
        return [name for name, outcome in self._outcomes if outcome == wanted]

    def _time_out(self, seconds: float, outcome: Outcome) -> None:
        """Runs on the timer's thread. It finishes the report, prints this rank's stacks, and exits."""
        self.finish_line(outcome, f"no result after {seconds:g} s. Each rank's stack follows on stderr")
        self.give_verdict(is_whole=False)
        print(f"Rank {os.environ.get('RANK', '0')} is at:", file=sys.stderr, flush=True)
        faulthandler.dump_traceback(sys.__stderr__ or 2)
        time.sleep(EXIT_DELAY_S)
        os._exit(self.status)  # The main thread may be in a wait that no exception reaches.
