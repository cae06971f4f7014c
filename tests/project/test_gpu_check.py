"""`make gpu-check` keeps to its time, says what became of each stage, and runs on the stand-in."""

import importlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.harness import ranks

ROOT = Path(__file__).parents[2]


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_check")


def make(arguments, **variables):
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)


def stage(gpu_check, name, share, code, needs=()):
    return gpu_check.Stage(name, share, gpu_check.CHECK, ["-c", code], needs)


@pytest.mark.slow
@pytest.mark.skipif(ranks.HAS_GPU or ranks.NO_CUDA, reason="the stand-in needs PyTorch's CPU build")
def test_a_rehearsal_on_the_stand_in(tmp_path):
    done = make("--rehearse check bench-graph", OUT=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    summary, page = (tmp_path / "summary.txt").read_text(), (tmp_path / "check.txt").read_text()
    assert "stand-in, which is no GPU" in summary and "Verdict of the rehearsal: PASSED (2 passed)" in summary
    assert "over nccl" in page and "Verdict: PASSED" in page and page in done.stdout
    assert not re.search("skipped|failed", page, re.IGNORECASE), page
    assert "| `functional-graph` |" in (tmp_path / "benchmarks.txt").read_text()


@pytest.mark.slow
def test_without_a_gpu_it_fails_and_runs_nothing(tmp_path):
    done = make("", OUT=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    assert done.returncode and "sees no GPU" in done.stderr
    assert not list(tmp_path.iterdir())


STUBBORN = """
import signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
print("worker", worker.pid, end="")
time.sleep(600)
"""


@pytest.mark.slow
def test_a_stage_that_hangs_is_killed_with_its_workers_and_the_others_run(gpu_check, tmp_path):
    stages = [
        stage(gpu_check, "stuck", 1, STUBBORN),
        stage(gpu_check, "lacking", 1000, "", needs=("no_such_package",)),
        stage(gpu_check, "broken", 1, "raise SystemExit(3)"),
        stage(gpu_check, "sound", 9, "print('the last word')"),
    ]
    results = gpu_check.run_all(stages, time.monotonic() + 44, tmp_path)
    assert [outcome for outcome, _ in results.values()] == ["cut short", "skipped", "FAILED", "passed"]
    summary, log = (tmp_path / "summary.txt").read_text(), (tmp_path / "check.txt").read_text()
    assert "it needs no_such_package" in summary and "exit status 3" in summary
    assert "stuck, for up to 4 s" in log and log.endswith("the last word\n")
    worker = int(re.search(r"^worker (\d+)", log, re.MULTILINE)[1])
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE


def test_no_stage_starts_after_the_deadline(gpu_check, tmp_path):
    results = gpu_check.run_all([stage(gpu_check, "late", 1, "")], time.monotonic() - 1, tmp_path)
    assert results["late"][0] == "cut short" and not (tmp_path / "check.txt").exists()


PASSED, FAILED = "tests/test_a.py::test_a[cuda-2ranks-a b] PASSED [ 50%]", "tests/test_a.py::test_b FAILED [ 75%]"


@pytest.mark.parametrize(
    ("status", "lines", "expected"),
    [
        (0, [PASSED, PASSED], ("passed", "2 passed")),
        (0, ["tests/test_a.py::test_c SKIPPED (needs peft) [100%]"], ("skipped", "1 skipped")),
        (None, [PASSED, "tests/test_a.py::test_c "], ("cut short", "1 passed, was in tests/test_a.py::test_c")),
        (None, [PASSED, FAILED], ("FAILED", "1 passed, 1 failed")),
        (5, ["no tests ran"], ("FAILED", "exit status 5")),
    ],
)
def test_what_pytest_printed_is_counted(gpu_check, status, lines, expected):
    assert gpu_check.judge(status, lines) == expected


@pytest.mark.parametrize(
    ("check", "tests", "word", "status"),
    [
        ("passed", "passed", "PASSED", 0),
        ("passed", "cut short", "NO FAILURE IN WHAT RAN", 0),
        ("passed", "FAILED", "FAILED", 1),
        ("cut short", "passed", "FAILED", 1),
    ],
)
def test_the_verdict(gpu_check, check, tests, word, status):
    text, found = gpu_check.verdict({"check": check, "test-jit": tests})
    assert text.startswith(f"{word} (") and found == status


def test_every_stage_names_files_that_exist(gpu_check):
    files = [word for one in gpu_check.stages(1, False) for word in one.arguments if word.endswith(".py")]
    assert files and [file for file in files if not (ROOT / file).exists()] == []
