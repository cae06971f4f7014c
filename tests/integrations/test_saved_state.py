"""The two kinds of checkpoint that all frameworks share: one streamed file, and a sharded folder."""

import argparse
import copy
import inspect
import io
import os
import pickle
import weakref
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import functional_fsdp as ff
from functional_fsdp._adopt.optimizer_state import load_optimizer_state
from functional_fsdp._adopt.whole import gathered, load_whole, save_whole
from functional_fsdp._sharded import Sharded
from functional_fsdp._storage.checkpoints import lazy, torch_file
from functional_fsdp._storage.tensor_file import OnDisk
from functional_fsdp.integrations._sharded_state import is_sharded, load_state, save_state
from tests.harness.ranks import on_ranks, rank, world_size
from tests.harness.reference import assert_same
from tests.optim.test_low_bit_optimizers import class_of

DATA = Path(__file__).parents[1] / "data"
KINDS = ["whole", "sharded"]
LOW_BIT = ["bitsandbytes.optim.AdamW8bit", "torchao.optim.AdamW8bit"]
WIDE = 128  # A square weight is then large enough to be read lazily.


def all_lazy(body):
    """A tiny model's weights are then read as those of a real one are."""
    patched = mock.patch.object(lazy, "SMALLEST_BYTES", 64)(body)
    patched.__signature__ = inspect.signature(vars(patched).pop("__wrapped__"))  # `on_ranks` would unwrap it.
    return patched


def network(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(WIDE, WIDE), nn.Linear(WIDE, WIDE), nn.Linear(WIDE, 67), nn.BatchNorm1d(67), nn.Linear(67, 1)]
    layers[1].weight = layers[0].weight
    return nn.Sequential(*layers)


def started(seed=0, optimizer="torch.optim.AdamW", adopts=True):
    model = network(seed)
    if adopts:
        ff.adopt(model)
    return model, class_of(optimizer)(model.parameters(), lr=0.01, eps=1e-3)


def step(model, optimizer, number):
    """All ranks have the same batch, so their number makes no difference."""
    x = torch.randn(4, WIDE, generator=torch.Generator().manual_seed(number), device="cpu").to(model[0].bias.device)
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def write(kind, path, state):
    return save_state(path, state) if kind == "sharded" else save_whole(state, path, rank() == 0)


def barrier():
    if world_size() > 1:
        dist.barrier()


def spy_on_reads(sizes):
    """Notes how many bytes each read of a tensor from either kind of checkpoint takes."""

    def spy(cls):
        def read_into(self, out, rows=None, original=cls.read_into):
            sizes.append(out.nbytes)
            return original(self, out, rows)

        return mock.patch.object(cls, "read_into", read_into)

    return spy(OnDisk), spy(torch_file._InRecord)


@pytest.mark.parametrize("name", ["torch.optim.AdamW", *(pytest.param(it, marks=pytest.mark.slow) for it in LOW_BIT)])
@pytest.mark.parametrize("kind", KINDS)
@on_ranks(3, device="cpu")
def test_a_resumed_run_matches_an_unbroken_one_and_reads_only_its_rows(kind, name, tmp_path):
    with torch.compiler.set_stance("force_eager"):
        model, optimizer = started(optimizer=name)
        step(model, optimizer, 0)
        write(kind, tmp_path / "last", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        resumed, its_optimizer = started(1, name)
        state = load_state(tmp_path / "last")
        first, second = spy_on_reads(sizes := [])
        with first, second:
            resumed.load_state_dict(state["model"])
            load_optimizer_state(its_optimizer, state["optimizer"])
            del state
            lazy.read_remaining()
        own_values = [len(torch.arange(rows).chunk(3)[rank()]) * WIDE for rows in (WIDE, 67)]
        assert sizes and set(sizes) <= {count * itemsize for count in own_values for itemsize in (1, 4)}
        step(model, optimizer, 1)
        step(resumed, its_optimizer, 1)
    assert_same(resumed.state_dict(), gathered(model.state_dict(), True), 0)


@on_ranks(2, device="cpu")
def begin(folder):
    model, optimizer = started()
    step(model, optimizer, 0)
    state = {"model": model.state_dict(), "model_1": nn.Linear(2, 2).state_dict(), "optimizer": optimizer.state_dict()}
    save_state(folder, state)


@on_ranks(1, 3)
def resume(folder):
    model, optimizer = started(1)
    step(model, optimizer, 7)
    state = load_state(folder)
    model.load_state_dict(state["model"])
    nn.Linear(2, 2).load_state_dict(state["model_1"])
    load_optimizer_state(optimizer, state["optimizer"])
    del state
    lazy.read_remaining()
    assert isinstance(optimizer.state[model[0].weight]["exp_avg"], DTensor)
    plain, its_optimizer = started(adopts=False)
    step(plain, its_optimizer, 0)
    step(plain, its_optimizer, 1)
    step(model, optimizer, 1)
    assert_same(model.state_dict(), plain.state_dict(), 1e-4)


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_a_sharded_checkpoint_resumes_on_another_number_of_ranks(ranks, tmp_path):
    begin(("cpu", 2), folder=tmp_path / "last")
    assert is_sharded(tmp_path / "last") and not is_sharded(tmp_path)
    resume(("cpu", ranks), folder=tmp_path / "last")


@on_ranks(2)
def test_a_streamed_file_is_an_ordinary_one_and_needs_one_whole_tensor_at_a_time(tmp_path):
    model = network()
    want = copy.deepcopy(model).state_dict()
    ff.adopt(model)
    narrow = model[2].weight.detach().to(torch.float8_e4m3fn)
    state = {"model": model.state_dict(), "weights": list(model.parameters()), "narrow": narrow, "step": 3}
    wholes, full_tensor = [], Sharded.full_tensor

    def counted(tensor):
        assert not any(whole() is not None for whole in wholes)
        wholes.append(weakref.ref((whole := full_tensor(tensor)).untyped_storage()))
        return whole

    with mock.patch.object(Sharded, "full_tensor", counted):
        save_whole(state, tmp_path / "last.pt", rank() == 0)
    assert len(wholes) == len(state["weights"]) + 1 and os.listdir(tmp_path) == ["last.pt"]
    with zipfile.ZipFile(tmp_path / "last.pt") as archive:
        assert archive.testzip() is None
    for mmap in (False, True):
        saved = torch.load(tmp_path / "last.pt", weights_only=True, mmap=mmap)
        assert_same(saved["model"], want, 0)
        assert saved["model"]["1.weight"].is_set_to(saved["weights"][0]) and saved["model"]._metadata
        assert all(type(weight) is nn.Parameter and weight.is_cpu for weight in saved["weights"])
        assert torch.equal(saved["narrow"].float(), want["2.weight"].cpu().to(narrow.dtype).float())


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2, device="cpu")
def test_any_structure_comes_back_and_a_tensor_that_is_kept_acts_as_a_plain_one(kind, tmp_path):
    model = network()
    want = copy.deepcopy(model)
    ff.adopt(model)
    tensors = {name: model[0].weight.detach() + 0 for name in ("added", "written", "assigned", "pickled", "kept")}
    state = {"args": argparse.Namespace(net=model), "tensors": tensors, "rng": torch.get_rng_state(), "rank": rank()}
    write(kind, path := tmp_path / "last", state | {"columns": want[2].weight.detach().T})
    with pytest.raises(pickle.UnpicklingError, match="Weights only"):
        load_state(path)
    state = load_state(path, weights_only=False)
    tensors, weight = state["tensors"], want[0].weight.detach()
    assert state["rank"] == 0 and all(isinstance(tensor, lazy.LazyTensor) for tensor in tensors.values())
    torch.set_rng_state(state["rng"])
    assert torch.equal(tensors["added"] + 1, weight + 1) and type(tensors["added"]) is torch.Tensor
    tensors["written"][0] = 7
    assert torch.empty(WIDE, WIDE).copy_(tensors["written"])[0].eq(7).all()
    want[0].load_state_dict({"weight": tensors["assigned"]}, strict=False, assign=True)
    torch.save(copy.deepcopy(tensors["pickled"]), buffer := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(buffer.getvalue())), weight)
    if kind == "whole":
        want[1].weight.data = tensors["kept"]
    else:
        with pytest.raises(RuntimeError, match="full_tensor"):
            want[1].weight.data = tensors["kept"]
        want[1].weight.data = tensors["kept"].full_tensor()
    lazy.read_remaining()
    barrier()
    write(KINDS[kind == "whole"], path, {"other": model[0].weight * 2})  # Each kind replaces the other.
    assert is_sharded(path) == (kind == "whole") and os.listdir(tmp_path) == ["last"]
    assert type(tensors["kept"]) is torch.Tensor and torch.equal(tensors["kept"], weight)
    assert torch.equal(state["columns"], want[2].weight.T)
    assert all(type(weight) is nn.Parameter for weight in state["args"].net.parameters())
    assert_same(state["args"].net.state_dict(), want.state_dict(), 0)


@on_ranks(2, device="cpu")
def test_a_failed_write_reaches_every_rank_and_keeps_the_old_file(tmp_path):
    model, _ = started()
    save_whole({"model": model.state_dict(), "step": 1}, tmp_path / "last.pt", rank() == 0)
    read, reads = torch_file.TorchWriter._read, iter(range(99))

    def until_full(writer, tensor):
        if next(reads) == 2:
            raise OSError("No space left on device")
        return read(writer, tensor)

    with mock.patch.object(torch_file.TorchWriter, "_read", until_full), pytest.raises(Exception, match="No space"):
        save_whole({"model": model.state_dict(), "step": 2}, tmp_path / "last.pt", rank() == 0)
    assert os.listdir(tmp_path) == ["last.pt"] and load_whole(tmp_path / "last.pt")["step"] == 1
    with pytest.raises(Exception, match="not a checkpoint") as raised:
        save_whole(model.state_dict(), tmp_path, rank() == 0)
    with mock.patch.object(Sharded, "full_tensor") as full_tensor:  # The traceback holds what was to be gathered.
        lazy.read_remaining()
    assert raised.tb and not full_tensor.called
    ff.save(tmp_path / "tree", {"step": 1})
    with pytest.raises(ValueError, match=r"Read it with ff\.load"):
        load_state(tmp_path / "tree")


def first_layout():
    """What two ranks saved as `framework-layout-1`. Never write it again."""
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight = nn.Parameter(torch.arange(6.0).view(3, 2))
    ff.adopt(model)
    return {
        "model": model.state_dict(),
        "average": [model[0].weight.detach() * 2],
        "own": ff.PerRank(rank()),
        "step": 7,
    }


@on_ranks(2, device="cpu")
def test_the_first_sharded_layout_opens():
    got, want = load_state(DATA / "framework-layout-1"), gathered(first_layout(), keep=True)
    assert_same(got.pop("model") | {"": got.pop("average")[0]}, want.pop("model") | {"": want.pop("average")[0]}, 0)
    assert got == want == {"own": ff.PerRank(rank()), "step": 7}


def test_files_that_cannot_be_mapped_are_read_at_once(tmp_path):
    state = {"weight": torch.randn(WIDE, WIDE)}
    torch.save(state, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.save(state, tmp_path / "new.pt")
    with zipfile.ZipFile(tmp_path / "new.pt") as new, zipfile.ZipFile(tmp_path / "packed.pt", "w", 8) as packed:
        for name in new.namelist():
            packed.writestr(name, new.read(name))
    for name in ("old.pt", "new.pt", "packed.pt"):
        assert torch.equal(load_whole(tmp_path / name)["weight"], state["weight"])
