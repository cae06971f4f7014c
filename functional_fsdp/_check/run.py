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
from .models import Convolutions, Transformer, VaryingPaths
from .report import Outcome, Report
from .resuming import resumes
from .setting import Setting, join
from .step_timer import StepTimer
from .training import adopted, functional, jitted, large_weight_trains_alike, trains_alike

FRAMES = 3  # Of a traceback, in the report.


class Check(NamedTuple):
    """One line of the report. `run` returns its text, or raises, which gives the outcome `failure`."""

    name: str
    run: Callable[[], str]
    failure: Outcome = Outcome.FAILED


def checks(setting: Setting, folder: Path | None) -> list[Check]:
    """The checks in their order.

    A capture that fails can leave the device unusable, so `jit` is late. FSDP2 is last, and so can spoil nothing.
    """
    alike = partial(trains_alike, setting=setting)
    timer = StepTimer(setting)
    half = torch.bfloat16
    return [
        Check("Transformer with tied weights", partial(alike, functional, Transformer)),
        Check("Batch norm's buffers", partial(alike, functional, Convolutions)),
        Check("Uneven shards, a path per rank", partial(alike, functional, VaryingPaths)),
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
        Check("A step", timer.time_ours),
        Check("jit", partial(alike, jitted, Transformer)),
        Check("The same step on FSDP2", timer.time_fsdp2, Outcome.PEER_FAILED),
    ]


def check(device: str | None, folder: Path | None, small: bool, timeout: float) -> int:
    """Try the library on these ranks, and print a page for a bug report."""
    device_type = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device_type == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but PyTorch sees no GPU")
    if folder and not folder.is_dir():
        raise ValueError(f"--folder must be a folder that exists, and {folder} is not")
    if not 0 < timeout < threading.TIMEOUT_MAX:
        raise ValueError(f"--timeout must be a positive number of seconds, not {timeout:g}")
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else int(os.environ.get("RANK", "0"))
    report = Report(is_shown=rank == 0)
    try:
        setting = _join_and_describe(report, device_type, small, timeout)
        with _full_precision():
            for next_check in checks(setting, folder):
                with report.line(next_check.name, timeout, next_check.failure):
                    _run_check(next_check, setting, report)
    except RankLost:
        report.give_verdict(is_whole=False)
        return report.status
    report.give_verdict()
    setting.world.coordinator.meet("the verdict")  # torchrun kills rank 0 as soon as another exits with a failure.
    return report.status


def _join_and_describe(report: Report, device_type: str, is_small: bool, timeout: float) -> Setting:
    """Connects the ranks, and writes the head of the report."""
    versions = facts.versions(device_type)
    report.write_facts(versions)
    with report.line("Joining the ranks", timeout, Outcome.FAILED):
        try:
            setting = join(device_type, is_small)
            hardware = facts.hardware(setting)
            differences = facts.differences(setting, versions | hardware)
        except Exception as error:
            report.finish_line(Outcome.FAILED, _described(error))
            raise RankLost from error
        report.finish_line(Outcome.OK, "")
    report.write_facts(hardware)
    for difference in differences:
        report.write_facts({"But": difference})
    report.write()
    return setting


def _run_check(check: Check, setting: Setting, report: Report) -> None:
    """Runs a check and finishes its line with the outcome on all ranks. Raises `RankLost` if they cannot go on."""
    outcome = Outcome.OK
    is_from_peer = False
    try:
        text = check.run()
    except Skip as skip:
        outcome = Outcome.SKIPPED
        text = str(skip)
    except Exception as error:
        outcome = check.failure
        text = _described(error)
        is_from_peer = isinstance(error, RankError)
    try:
        _resynchronise(setting, check.name)
        failures = setting.world.handshaker.collect([is_from_peer, text] if outcome == check.failure else None)
    except Exception as error:
        report.finish_line(check.failure, text if outcome == check.failure else _described(error))
        raise RankLost from error
    if failures:
        # A rank that raised says more than those that only heard of it.
        raised_on = [rank for rank, (is_from_peer, _) in failures.items() if not is_from_peer] or list(failures)
        where = f"on {ranks_named(raised_on)}, " if len(raised_on) < setting.ranks else ""
        outcome = check.failure
        text = where + failures[raised_on[0]][1]
    report.finish_line(outcome, text)


def _resynchronise(setting: Setting, name: str) -> None:
    """Brings all ranks to the end of a check.

    A rank that failed alone meets the others in the middle of their check, which ends it with an error, so it tries
    again.
    """
    while True:
        with contextlib.suppress(RankError):
            setting.world.coordinator.meet(f"the end of the check {name!r}")
            return


def _described(error: Exception) -> str:
    """An error's text for the report, with its innermost frames unless it is a plain wrong result."""
    if isinstance(error, Mismatch):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-FRAMES:]
    places = [
        f"at {os.path.join(*Path(frame.filename).parts[-2:])}:{frame.lineno}, in {frame.name}" for frame in frames
    ]
    return "\n".join([f"{type(error).__name__}: {error}", *reversed(places)])


def _full_precision() -> contextlib.AbstractContextManager[object]:
    """Turns off cuDNN's TF32, whose rounding would magnify a difference in the last bit of a weight."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
