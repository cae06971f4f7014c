"""Runs `python -m functional_fsdp check`, then the most telling GPU tests and benchmarks, in under nine minutes.

    python benchmarks/gpu_check.py                  # or make gpu-check
    python benchmarks/gpu_check.py check 'test-*'   # some stages
    python benchmarks/gpu_check.py --rehearse       # on the tests' stand-in for CUDA, with no GPU

It uses this Python as it is, and the package from this checkout. A stage that lacks a package is skipped, and one that
outlasts its time is cut short. The exit status is 1 if a stage failed, or if the check did not run to its end.
"""

import argparse
import collections
import dataclasses
import enum
import fnmatch
import importlib.util
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import limited

ROOT = Path(__file__).resolve().parents[1]
BUDGET_S = 520  # Stopping the last stage takes up to two seconds more.
PROBE_S = 90  # For PyTorch's first import, from a cold disk.
REQUIRED = "torch", "einops", "numpy", "tqdm"
SUMMARY, CHECK, TESTS, BENCHMARKS = "summary.txt", "check.txt", "tests.txt", "benchmarks.txt"
TEST_LINE = re.compile(r"(tests/\S+::.+?) ?(?:(PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b.*)?")


class Outcome(enum.StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    CUT_SHORT = "cut short"
    SKIPPED = "skipped"


@dataclasses.dataclass
class Stage:
    name: str
    share: float  # Of the budget, in proportion to the others. A stage also gets the time that earlier ones left.
    log: str
    arguments: list[str]  # For the interpreter.
    needs: tuple[str, ...] = ()

    def missing(self) -> list[str]:
        return absent(self.needs)


def absent(packages: tuple[str, ...]) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]


def pytest_stage(name: str, share: float, files: str, *options: str) -> Stage:
    """Each word of `files` is a folder and a name, as "comm/wire" is for tests/comm/test_wire.py."""
    arguments = ["-m", "pytest", "-m", "cuda", "-v", "--tb=short", "--color=no", "-p", "no:cacheprovider", *options]
    # Without the plugin, its setting in pyproject.toml is a warning, and warnings are errors.
    arguments += (
        ["-W", "ignore::pytest.PytestConfigWarning"] if absent(("pytest_timeout",)) else ["-p", "pytest_timeout"]
    )
    arguments += [f"tests/{file.replace('/', '/test_')}.py" for file in files.split()]
    return Stage(name, share, TESTS, arguments, ("pytest",))


def stages(gpus: int, is_rehearsal: bool) -> list[Stage]:
    """The most important first. With one GPU, two ranks share it."""
    python = ["-m", "pretend_cuda"] if is_rehearsal else []
    ranks = 2 if is_rehearsal else max(2, gpus)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(ranks), *python]

    def step(name: str, share: float, size: str, engines: str, is_alone: bool = True) -> Stage:
        size = "tiny 4 --blocks 2 --repeats 1" if is_rehearsal else size
        arguments = f"benchmarks/step.py {size} --engines {engines}".split()
        command = [*python, *arguments, "--simulate", "8"] if is_alone else [*torchrun, *arguments]
        return Stage(name, share, BENCHMARKS, command, ("transformers", "psutil"))

    wire = "--sizes 1024 --repeats 1" if is_rehearsal else f"--sizes {2**17} {2**22} {2**24} --repeats 3"
    peers = "fsdp2-prefetch functional adopt"
    return [
        Stage(
            "check", 110, CHECK, [*torchrun, "-m", "functional_fsdp", "check", "--device", "cuda", "--timeout", "60"]
        ),
        # The programs on one rank would come first, and take the time of those that use NCCL.
        pytest_stage("test-programs", 65, "comm/cuda call/programs", "-k", "not (test_programs and 1ranks)"),
        step("bench-8b", 55, "8b 2048", f"unsharded {peers}"),
        step("bench-8b-8192", 55, "8b 8192 --repeats 5", f"unsharded {peers}"),
        step("bench-nccl", 45, "135m 512 --repeats 5", peers, is_alone=False),
        pytest_stage("test-streams", 50, "gather/streams gather/host_waits comm/wire"),
        step("bench-graph", 40, "135m 512", f"unsharded {peers} functional-graph"),
        pytest_stage("test-jit", 40, "function_transforms/jit"),
        Stage(
            "bench-wire", 25, BENCHMARKS, [*torchrun, "benchmarks/wire.py", "--no-sends", *wire.split()], ("psutil",)
        ),
        pytest_stage("test-faults", 45, "comm/lost_ranks comm/faults"),
        pytest_stage("test-adopt", 45, "comm/offload adopt/adopt blocks/compile"),
    ]


def variables() -> dict[str, str]:
    paths = [str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    ours = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    # Whatever other plugins this Python has, their warnings would be errors.
    return {"OMP_NUM_THREADS": "1"} | os.environ | ours | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def count_gpus(is_rehearsal: bool) -> int:
    """In another process, so that this one holds no GPU, and a driver that hangs cannot stop it."""
    if missing := absent(REQUIRED):
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Name a Python that has them: make gpu-check PYTHON=...")
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count() * torch.cuda.is_available())"]
    try:
        found = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=PROBE_S, check=True).stdout
    except subprocess.SubprocessError as error:
        sys.exit(f"PyTorch did not say how many GPUs it sees: {error}")
    gpus = int(found.split()[-1])
    if not gpus and not is_rehearsal:
        sys.exit(f"PyTorch sees no GPU in {sys.executable}. To use the stand-in: make gpu-check ARGS=--rehearse")
    if gpus and is_rehearsal:
        sys.exit("--rehearse is for PyTorch's CPU build, and this one sees a GPU")
    return gpus


def write(file: Path, line: str, is_shown: bool = True) -> None:
    with file.open("a", encoding="utf-8") as log:
        print(line, file=log)
    if is_shown:
        print(line, flush=True)


def execute(stage: Stage, seconds: float, folder: Path) -> tuple[Outcome, str]:
    log, lines = folder / stage.log, []

    def take(line: str) -> None:
        lines.append(line)
        write(log, line, is_shown=not ((test := TEST_LINE.fullmatch(line)) and test[2] == "PASSED"))

    write(log, f"\n==== {stage.name}, for up to {seconds:.0f} s: python {shlex.join(stage.arguments)}")
    status = limited.run([sys.executable, *stage.arguments], seconds, take, cwd=ROOT, env=variables())
    return judge(status, lines)


def judge(status: int | None, lines: list[str]) -> tuple[Outcome, str]:
    """A failure counts even if the stage was cut short after it."""
    tests = [test for line in lines if (test := TEST_LINE.fullmatch(line))]
    counts = collections.Counter(test[2].lower() for test in tests if test[2])
    details = [f"{count} {word}" for word, count in counts.items()]
    if status is None and tests and not tests[-1][2]:
        details.append(f"was in {tests[-1][1]}")
    if status or counts["failed"] or counts["error"]:
        return Outcome.FAILED, ", ".join(details + [f"exit status {status}"] * bool(status))
    if status is None:
        return Outcome.CUT_SHORT, ", ".join(details)
    return Outcome.SKIPPED if tests and not counts["passed"] else Outcome.PASSED, ", ".join(details)


def run_all(chosen: list[Stage], deadline: float, folder: Path) -> dict[str, tuple[Outcome, str]]:
    """The line of the summary for each stage, with its outcome."""
    waiting = [stage for stage in chosen if not stage.missing()]
    seconds_per_share = (deadline - time.monotonic()) / (sum(stage.share for stage in waiting) or 1)
    results = {}
    for stage in chosen:
        start = time.monotonic()
        if stage not in waiting:
            outcome, details = Outcome.SKIPPED, f"it needs {' and '.join(stage.missing())}"
        else:
            waiting.remove(stage)
            seconds = deadline - start - seconds_per_share * sum(later.share for later in waiting)
            outcome, details = (
                execute(stage, seconds, folder) if seconds > 0 else (Outcome.CUT_SHORT, "no time was left")
            )
        line = f"{stage.name:15}{outcome:11}{time.monotonic() - start:4.0f} s  {details}".rstrip()
        results[stage.name] = outcome, line
        write(folder / SUMMARY, line)
    return results


def verdict(outcomes: dict[str, Outcome]) -> tuple[str, int]:
    counts = collections.Counter(outcomes.values())
    is_checked = outcomes.get("check", Outcome.PASSED) == Outcome.PASSED
    if counts[Outcome.FAILED] or not is_checked:
        word = "FAILED"
    else:
        word = "PASSED" if counts[Outcome.PASSED] == len(outcomes) else "NO FAILURE IN WHAT RAN"
    return f"{word} ({', '.join(f'{count} {outcome.lower()}' for outcome, count in counts.items())})", int(
        word == "FAILED"
    )


def parse() -> argparse.Namespace:
    names = [stage.name for stage in stages(1, False)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", default=["*"], help=f"names or patterns, of {', '.join(names)}")
    parser.add_argument("--seconds", type=int, default=BUDGET_S, help=f"for all stages together; {BUDGET_S} by default")
    parser.add_argument("--folder", type=Path, help="for the results; by default $OUT, or else out/gpu-check")
    parser.add_argument("--rehearse", action="store_true", help="use the stand-in for CUDA, and tiny sizes")
    options = parser.parse_args()
    for pattern in options.stages:
        if not fnmatch.filter(names, pattern):
            parser.error(f"there is no stage {pattern}. The stages are {', '.join(names)}")
    if options.seconds < 1:
        parser.error("--seconds must be positive")
    options.stages = {name for pattern in options.stages for name in fnmatch.filter(names, pattern)}
    options.folder = options.folder or Path(os.environ.get("OUT") or ROOT / "out/gpu-check")
    return options


def main() -> int:
    start, options = time.monotonic(), parse()
    # A stage has a session of its own, and is stopped only if this process unwinds. With a handler here, it also does
    # not inherit the deafness to SIGINT of a shell's background job.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    gpus, folder = count_gpus(options.rehearse), options.folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in SUMMARY, CHECK, TESTS, BENCHMARKS:
            (folder / name).write_text("")
    except OSError as error:
        sys.exit(f"cannot write the results: {error}")
    where = f"On {gpus} GPU{'s' * (gpus > 1)}" if gpus else "A rehearsal on the CUDA stand-in, which is no GPU"
    heading = f"{where}, with {sys.executable}, in up to {options.seconds} s. The results go to {folder}."
    write(folder / SUMMARY, heading)
    if absent(("pytest_timeout",)):
        write(folder / SUMMARY, "There is no pytest-timeout, so only its stage's limit stops a test.")
    chosen = [stage for stage in stages(gpus, options.rehearse) if stage.name in options.stages]
    results = run_all(chosen, start + options.seconds, folder)
    print("\n==== Summary", heading, *(line for _, line in results.values()), sep="\n")
    text, status = verdict({name: outcome for name, (outcome, _) in results.items()})
    write(
        folder / SUMMARY,
        f"Verdict{' of the rehearsal' * options.rehearse}: {text}, in {time.monotonic() - start:.0f} s.",
    )
    return status


if __name__ == "__main__":
    sys.exit(main())
