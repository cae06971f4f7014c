"""What one mesh saves, any other loads."""

import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import functional_fsdp as ff
from functional_fsdp.__main__ import main
from tests.harness.meshes import assert_copies_agree, moments, set_up
from tests.harness.ranks import on_ranks, rank, world_size
from tests.harness.reference import assert_same, whole
from tests.storage.test_checkpoint import run_on

FORMAT_2 = Path(__file__).parents[1] / "data" / "format-2"
RANKS = {"": (1, 3), "replicate=2 shard=2": (4,), "shard=2 tp=2": (4,), "tp=3": (3,), "replicate=2 shard=1 tp=2": (4,)}
JOBS = [(ranks, mesh) for mesh, counts in RANKS.items() for ranks in counts]
OPTIMIZER = ff.optimizer(torch.optim.AdamW, lr=0.01)


def fresh(setup):
    params = ff.tree_map(torch.zeros_like, setup.shard_fn.init())
    return {"opt": OPTIMIZER.init(params), "params": params, "own": ff.PerRank("fresh")}


def stepped(setup, params, opt):
    """With gradients that are the same on every mesh."""
    params, opt = OPTIMIZER.step(params, ff.tree_map(lambda weight: weight + 1, params.trainable()), opt)
    return {"opt": opt, "params": params, "own": ff.PerRank(setup.number)}


def known_state(setup):
    """What tests/data/format-2 holds. Eight ranks saved it, as "replicate=2 shard=2 tp=2". Never write it again."""
    params = setup.shard_fn.init()
    params |= {name: torch.arange(at, at + v.numel()).view(v.shape) for at, (name, v) in enumerate(params.items())}
    return stepped(setup, params, OPTIMIZER.init(params))


def everything(state):
    return ff.full_state_dict(state["params"]) | {name: whole(value) for name, value in moments(state["opt"]).items()}


def write(mesh, path):
    setup = set_up(mesh)
    ff.save(path, known_state(setup), background=True).wait()


def read(mesh, paths):
    setup = set_up(mesh)
    want = known_state(setup)
    now, later = everything(want), everything(stepped(setup, want["params"], want["opt"]))
    for (ranks, writer), path in paths.items():
        with mock.patch("warnings.warn") as warn:
            got = ff.load(path, fresh(setup), donate=True)
        assert_same(everything(got), now, 1e-7)
        is_alike = ranks == world_size() and ("tp" in writer) == ("tp" in mesh)
        assert got["own"].value == (setup.number if is_alike else "fresh")
        assert any("own stays" in str(call) for call in warn.call_args_list) == (rank() == 0 and not is_alike)
        for name, own in got["opt"].leaves.items():
            assert getattr(own["exp_avg"], "placements", None) in (got["params"][name].placements, None)
        alone = ff.load(path, {"opt": fresh(setup)["opt"]}, strict=False)["opt"]  # It cannot know the weights' cuts.
        assert_same(everything(stepped(setup, got["params"], alone)), later, 1e-7)
        assert_same(ff.full_state_dict(setup.shard_fn.init(path)), ff.full_state_dict(got["params"]), 0)


@pytest.mark.slow
def test_every_mesh_loads_what_every_mesh_saved(tmp_path):
    paths = {job: tmp_path / str(number) for number, job in enumerate(JOBS)}
    sizes = set()
    for (ranks, mesh), path in paths.items():
        run_on(ranks, write, mesh=mesh, path=path)
        assert json.loads((path / "functional_fsdp.json").read_text())["format"] == (2 if mesh else 1)
        files = [load_file(file) for file in path.glob("*/*.safetensors")]
        assert all(any(key.endswith("weight") for key in file) for file in files)
        sizes.add(
            sum(tensor.numel() for file in files for key, tensor in file.items() if "weight" in key and tensor.ndim)
        )
    assert len(sizes) == 1  # No row is written twice.
    for ranks, mesh in JOBS:
        run_on(ranks, read, mesh=mesh, paths=paths | {(8, "tp"): FORMAT_2})


def test_the_command_line_opens_format_2(tmp_path, capsys):
    assert main(["verify", str(FORMAT_2)]) == main(["export", str(FORMAT_2), str(tmp_path)]) == 0
    assert "8 ranks (2 replicas x 2 slices x 2 shards)" in capsys.readouterr().out
    for name, got in load_file(tmp_path / "model.safetensors").items():
        steps = got.flatten().diff()  # They were consecutive numbers before a small step.
        assert all(math.isclose(step, 1, abs_tol=0.01) for step in steps.tolist()), name


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("mesh", ["replicate=2 shard=2", "shard=2 tp=2", "tp=2 shard=2", "replicate=2 shard=1 tp=2"])
@on_ranks(4)
def test_other_ways_in_and_out(mesh, tmp_path):
    setup = set_up(mesh)
    state = known_state(setup)
    params, want = state["params"], everything(state)
    weights = ff.full_state_dict(params)
    ff.export(params, tmp_path / "export", progress=False)
    assert_same(load_file(tmp_path / "export" / "model.safetensors"), weights, 0)
    assert_same(ff.full_state_dict(setup.shard_fn.init(tmp_path / "export")), weights, 0)

    plain = torch.optim.AdamW(setup.plain.parameters())
    plain.load_state_dict(ff.to_torch_state(state["opt"], setup.plain, plain))
    assert torch.equal(plain.state[setup.plain.down.weight]["exp_avg"], want["down.weight exp_avg"])
    opt = ff.from_torch_state(plain.state_dict(), params)
    assert_same(everything({"params": params, "opt": opt}), want, 0)
    assert_copies_agree(moments(opt))

    dcp.save({"params": params}, checkpoint_id=tmp_path / "dcp")
    got = ff.load(tmp_path / "dcp", {"params": fresh(setup)["params"]})["params"]
    assert_same(ff.full_state_dict(got), weights, 0)

    loose = {"turned": params["down.weight"].T, "sum": params["up.weight"].sum(0)}
    ff.save(tmp_path / "loose", loose)
    for like in (loose, dict.fromkeys(loose)):
        assert_same(ff.load(tmp_path / "loose", like), {name: whole(value) for name, value in loose.items()}, 0)
