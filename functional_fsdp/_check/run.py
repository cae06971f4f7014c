"""The list of checks, and the loop that runs each one whatever became of the last."""

import contextlib
import os
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from functional_fsdp._errors import RankError, RankLost, ranks_named

from . import facts, messages
from .errors import Mismatch, Skip
from .models import Convolutions, Detours, Transformer
from .race import Race
from .report import Outcome, Page
from .resuming import resumes
from .setting import Setting, join
from .training import adopted, functional, jitted, large_weight_trains_alike, trains_alike

FRAMES = 3  # Of a traceback, on the page.


class Check(NamedTuple):
    name: str
    run: Callable[[], str]
    failure: Outcome = Outcome.FAILED


def checks(setting: Setting, folder: Path | None) -> list[Check]:
    """A capture that fails can leave the device unusable, so `jit` is late. FSDP2 is last, and can spoil nothing."""
    alike = partial(trains_alike, setting=setting)
    race = Race(setting)
    half = torch.bfloat16
    return [
        Check("Transformer with tied weights", partial(alike, functional, Transformer)),
        Check("Batch norm's buffers", partial(alike, functional, Convolutions)),
        Check("Uneven shards, a path per rank", partial(alike, functional, Detours)),
        Check("A large weight", partial(large_weight_trains_alike, setting)),
        Check("bfloat16", partial(alike, functional, Transformer, compute_dtype=half)),
        Check("remat", partial(alike, functional, Transformer, remat=True)),
        Check("offload", partial(alike, functional, Transformer, offload=True)),
        Check("adopt, with buffers", partial(alike, adopted, Convolutions)),
        Check("adopt, with bfloat16 and remat", partial(alike, adopted, Transformer, compute_dtype=half, remat=True)),
        Check("Save and resume", partial(resumes, setting, folder)),
        Check("Wire: handshake", partial(messages.handshake, setting)),
        Check("Wire: gather", partial(messages.gather, setting)),
        Check("Wire: average of bfloat16", partial(messages.average, setting, half)),
        Check("Wire: average of float32", partial(messages.average, setting, torch.float32)),
        Check("A step", race.ours),
        Check("jit", partial(alike, jitted, Transformer)),
        Check("The same step on FSDP2", race.theirs, Outcome.PEER_FAILED),
    ]


def check(device: str | None, folder: Path | None, small: bool, timeout: float) -> int:
    """Try the library on these ranks, and print a page for a bug report."""
    kind = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if kind == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but PyTorch sees no GPU")
    if folder and not folder.is_dir():
        raise ValueError(f"--folder must be a folder that exists, and {folder} is not")
    if not 0 < timeout < threading.TIMEOUT_MAX:
        raise ValueError(f"--timeout must be a positive number of seconds, not {timeout:g}")
    is_launched = torch.distributed.is_initialized()
    page = Page(is_shown=(torch.distributed.get_rank() if is_launched else int(os.environ.get("RANK", "0"))) == 0)
    try:
        setting = _introduce(page, kind, small, timeout)
        with _full_precision():
            for one in checks(setting, folder):
                with page.line(one.name, timeout, one.failure):
                    _attempt(one, setting, page)
    except RankLost:
        page.give_verdict(is_whole=False)
        return page.status
    page.give_verdict()
    setting.world.coordinator.meet("the verdict")  # torchrun kills rank 0 as soon as another exits with a failure.
    return page.status


def _introduce(page: Page, kind: str, is_small: bool, timeout: float) -> Setting:
    versions = facts.versions(kind)
    page.state(versions)
    with page.line("Joining the ranks", timeout, Outcome.FAILED):
        try:
            setting = join(kind, is_small)
            hardware = facts.hardware(setting)
            differences = facts.differences(setting, versions | hardware)
        except Exception as error:
            page.finish_line(Outcome.FAILED, _described(error))
            raise RankLost from error
        page.finish_line(Outcome.OK, "")
    page.state(hardware)
    for difference in differences:
        page.state({"But": difference})
    page.say()
    return setting


def _attempt(check: Check, setting: Setting, page: Page) -> None:
    outcome = Outcome.OK
    is_echo = False
    try:
        text = check.run()
    except Skip as skip:
        outcome = Outcome.SKIPPED
        text = str(skip)
    except Exception as error:
        outcome = check.failure
        text = _described(error)
        is_echo = isinstance(error, RankError)
    try:
        _regroup(setting, check.name)
        failures = setting.world.handshaker.collect([is_echo, text] if outcome == check.failure else None)
    except Exception as error:
        page.finish_line(check.failure, text if outcome == check.failure else _described(error))
        raise RankLost from error
    if failures:
        # A rank that raised says more than those that only heard of it.
        culprits = [rank for rank, (is_echo, _) in failures.items() if not is_echo] or list(failures)
        where = f"on {ranks_named(culprits)}, " * (len(culprits) < setting.ranks)
        outcome = check.failure
        text = where + failures[culprits[0]][1]
    page.finish_line(outcome, text)


def _regroup(setting: Setting, name: str) -> None:
    """A rank that failed alone meets the others in the middle of their check, and that ends it with an error."""
    while True:
        with contextlib.suppress(RankError):
            setting.world.coordinator.meet(f"the end of the check {name!r}")
            return


def _described(error: Exception) -> str:
    if isinstance(error, Mismatch):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-FRAMES:]
    places = [f"at {os.path.join(*Path(it.filename).parts[-2:])}:{it.lineno}, in {it.name}" for it in frames]
    return "\n".join([f"{type(error).__name__}: {error}", *reversed(places)])


def _full_precision() -> contextlib.AbstractContextManager[object]:
    """By default cuDNN rounds float32 to 10 bits, which would magnify a difference in the last bit of a weight."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
