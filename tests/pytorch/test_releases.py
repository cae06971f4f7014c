"""A release of PyTorch that lacks a private call gives one clear error, at `shard`."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from functional_fsdp import _releases

ROOT = Path(__file__).parents[2]


def test_this_release_has_them_all():
    assert _releases.missing() == _releases.missing(compiler=True) == []


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and re.match(r"torch\b", node.module or ""):
            is_private = "._" in node.module
            yield from (it.name for it in node.names if is_private or it.name.startswith("_"))
        elif isinstance(node, ast.Attribute) and re.fullmatch(
            r"(torch|dist|_C)(\.\w+)*\._[a-zA-Z]\w*", ast.unparse(node)
        ):
            yield node.attr


def test_the_lists_have_every_private_name_in_the_source():
    tables = [*_releases.CORE.items(), *_releases.COMPILER.items()]
    listed = {word for owner, names in tables for word in re.findall(r"\w+", f"{owner} {names}")}
    files = [*(ROOT / "functional_fsdp").rglob("*.py"), *(ROOT / "transforms").rglob("*.py")]
    used = {name for path in files for name in private_names(path)}
    assert len(used) > 50 and used - listed == {"_to_copy"}  # An operator.


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("torch._C._current_graph_task_id", ""),  # Needed to import the package.
        ("torch._C._set_throw_on_mutable_data_ptr", ""),  # Needed in a call.
        ("torch._C._pop_torch_function_stack", "compile=True"),
    ],
)
def test_the_error_names_what_is_missing(name, options):
    script = f"""
import torch, torch.distributed.tensor, torch._dynamo
del {name}
import functional_fsdp as ff
print("imported")
ff.shard(torch.nn.Sequential(torch.nn.Linear(2, 2)), device="cpu", {options})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "imported\n" and done.stderr.count("Traceback") == 1, done.stderr
    assert re.search(rf"RuntimeError: PyTorch \S+ lacks {name}, which functional_fsdp needs", done.stderr)
