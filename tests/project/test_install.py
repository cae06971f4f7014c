"""The wheel is whole, and trains under torchrun outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
import sys, torch, functional_fsdp as ff
from functional_fsdp.transforms import grad

shard_fn = ff.shard(torch.nn.Linear(3, 1), device="cpu")
rank = torch.distributed.get_rank()
grads = grad(lambda params: shard_fn(params, torch.full((3,), float(rank))).sum())(shard_fn.init())
found = ff.full_state_dict(grads)["weight"].tolist()
if rank == 0:
    print(ff.__file__, found, sorted({"transformers", "lightning"} & set(sys.modules)))
"""


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_trains_under_torchrun(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"functional_fsdp"}
        wheel.extractall(tmp_path / "site")
    (tmp_path / "train.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "train.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "site"}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert done.stdout.strip() == f"{tmp_path / 'site/functional_fsdp/__init__.py'} [[0.5, 0.5, 0.5]] []"
