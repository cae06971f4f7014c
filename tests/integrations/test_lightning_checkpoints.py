"""Lightning's Trainer and Fabric do with sharded checkpoints what they do with files under DDP."""

import argparse
import os
import pickle
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor

import functional_fsdp as ff
from functional_fsdp.__main__ import main
from functional_fsdp._storage.checkpoints import lazy
from functional_fsdp.integrations import fabric as for_fabric
from functional_fsdp.integrations._sharded_state import is_sharded
from functional_fsdp.integrations.lightning import FunctionalFSDPStrategy
from tests.harness.ranks import EXHAUSTIVE, on_ranks, rank, world_size
from tests.harness.reference import Tower, assert_same, mlp
from tests.integrations import test_fabric
from tests.integrations.test_lightning import Automatic, Late, SettledDDP, averaging, data, fit, trainer_for
from tests.integrations.test_saved_state import all_lazy

MOVES_ITS_TENSORS = True


def ddp():
    return SettledDDP(find_unused_parameters=True)


def sharded(**options):
    return FunctionalFSDPStrategy(sharded_checkpoints=True, **options)


def saving_to(folder, epochs, **options):
    def trainers_options():
        saver = ModelCheckpoint(folder, "{epoch}", monitor="error", **options)
        callbacks = [saver, Keeper(), *averaging()["callbacks"]]
        return {"callbacks": callbacks, "enable_checkpointing": True, "max_epochs": epochs}

    return trainers_options


class Keeper(pl.Callback):
    """It keeps a tensor of the checkpoint, and first uses it when that checkpoint is gone."""

    first = None

    def on_train_start(self, trainer, model):
        if self.first is None:
            self.first = model.net.stem.weight.detach().clone()

    def state_dict(self):
        return {} if self.first is None else {"first": self.first}

    def load_state_dict(self, state):
        self.first = state["first"]

    def on_train_end(self, trainer, model):
        model.seen.append(self.first.full_tensor() if isinstance(self.first, DTensor) else self.first)


@pytest.mark.parametrize("last", ["link", *[True] * EXHAUSTIVE])
@on_ranks(2)
@all_lazy
def test_the_best_and_the_last_are_kept_resumed_and_tested(last, tmp_path):
    results = []
    for name, make in {"ddp": ddp, "ours": sharded}.items():
        fit(Automatic, make(), saving_to(tmp_path / name, 2, save_last=last))
        assert (tmp_path / name / "last.ckpt").is_symlink() == (last == "link")
        model, trainer = fit(Automatic, make(), saving_to(tmp_path / name, 4, save_last=last), "last")
        result = {key: value.clone() for key, value in model.state_dict().items()} | {"first": model.seen[0]}
        (tested,) = trainer.test(Automatic(), data(12), ckpt_path="best", verbose=False)
        results.append(result | {"error": torch.tensor(tested["error"])})
    assert_same(results[1], results[0])
    names = sorted(os.listdir(tmp_path / "ours"))
    assert names == sorted(os.listdir(tmp_path / "ddp")) and "epoch=0.ckpt" not in names
    assert all(is_sharded(tmp_path / "ours" / name) for name in names)
    if rank() == 0:
        (tmp_path / "link.ckpt").symlink_to(tmp_path / "ours" / "last.ckpt")
        trainer.strategy.remove_checkpoint(tmp_path / "link.ckpt")
        assert not (tmp_path / "link.ckpt").is_symlink() and is_sharded(tmp_path / "ours" / "last.ckpt")


@on_ranks(2)
def begin(folder):
    for name, strategy in {"ddp": ddp(), "sharded": sharded(), "whole": FunctionalFSDPStrategy()}.items():
        fit(Automatic, strategy, saving_to(folder / name, 1, save_last=True))


@on_ranks(3)
@all_lazy
def resume_with_the_other_kind(folder):
    class Large(Late):
        def configure_model(self):
            with torch.device("meta"):
                self.net = Tower()
            ff.adopt(self, seed=0)

    def options(name):
        saver = ModelCheckpoint(folder / name, "{epoch}", monitor="error", save_last=True)
        return lambda: {"callbacks": [saver], "enable_checkpointing": True}

    want, _ = fit(Automatic, ddp(), options("ddp"), "last")
    for name, strategy in {"sharded": FunctionalFSDPStrategy(), "whole": sharded()}.items():
        got, _ = fit(Large, strategy, options(name), "last")
        assert_same(got.state_dict(), want.state_dict())
        assert is_sharded(folder / name / "last.ckpt") == (name == "whole")
        assert sorted(os.listdir(folder / name)) == sorted(os.listdir(folder / "ddp"))


@pytest.mark.slow
def test_either_kind_resumes_on_another_number_of_ranks_whatever_the_option_says(tmp_path):
    begin(("cpu", 2), folder=tmp_path)
    resume_with_the_other_kind(("cpu", 3), folder=tmp_path)


@pytest.mark.slow
@on_ranks(2)
def test_the_optimizers_state_stays_sharded_after_a_run_and_can_be_saved(tmp_path):
    results = []
    for name, make in {"ddp": ddp, "ours": sharded}.items():
        model, trainer = fit(Automatic, make(), lambda: {"max_epochs": 1})
        trainer.validate(model, data(8), verbose=False)
        state = trainer.optimizers[0].state[model.net.stem.weight]["exp_avg"]
        assert isinstance(state, DTensor) == (name == "ours") and type(model.net.stem.weight) is nn.Parameter
        trainer.save_checkpoint(tmp_path / name)
        results.append(fit(Automatic, make(), ckpt_path=tmp_path / name)[0].state_dict())
    assert_same(results[1], results[0])


class Configured(Automatic):
    def __init__(self, args=None, width=3):
        super().__init__()
        self.save_hyperparameters(ignore=[] if args else ["args"])


@on_ranks(2)
def save_with_hyperparameters(folder):
    model, trainer = fit(lambda: Configured(width=5), sharded(), lambda: {"max_steps": 1})
    trainer.save_checkpoint(folder / f"weights-{rank()}.ckpt", weights_only=True)  # Rank 0's path counts, as under DDP.
    model.hparams["args"] = argparse.Namespace(rate=2)
    trainer.save_checkpoint(folder / "pickled.ckpt")
    with pytest.raises(pickle.UnpicklingError, match="Namespace"):
        trainer_for(sharded()).validate(Automatic(), data(), ckpt_path=folder / "pickled.ckpt")
    loaded = Automatic()
    trainer_for(sharded()).validate(loaded, data(), folder / "pickled.ckpt", verbose=False, weights_only=False)
    assert_same(loaded.state_dict(), model.state_dict(), 0)
    if rank() == 0:
        torch.save(model.state_dict(), folder / "want.pt")


def test_one_plain_process_gets_ordinary_weights_out(tmp_path, capsys):
    save_with_hyperparameters(("cpu", 2), folder=tmp_path)
    want = torch.load(tmp_path / "want.pt")
    assert main(["consolidate", str(tmp_path / "weights-0.ckpt"), str(tmp_path / "whole.ckpt")]) == 0
    model = Configured.load_from_checkpoint(tmp_path / "whole.ckpt")
    assert model.hparams.width == 5
    assert_same(model.state_dict(), want, 0)
    assert main(["export", str(tmp_path / "pickled.ckpt"), str(tmp_path / "out.safetensors"), "--dtype=float16"]) == 0
    assert_same(load_file(tmp_path / "out.safetensors"), {name: value.half() for name, value in want.items()}, 0)
    arguments = ["consolidate", str(tmp_path / "pickled.ckpt"), str(tmp_path / "whole.ckpt")]
    assert main(arguments) == 1 and "--trust" in capsys.readouterr().err
    assert main([*arguments, "--trust"]) == 0
    assert torch.load(tmp_path / "whole.ckpt", weights_only=False)["hyper_parameters"]["args"].rate == 2


@pytest.mark.slow
@on_ranks(2, device="cpu")
@all_lazy
def test_a_restore_in_the_middle_of_a_run_with_replicas_and_offload(tmp_path):
    class Tuned(Automatic):
        lr = 0.01

    def options():
        return {"callbacks": [LearningRateFinder(1e-3, 1e-1, 4)], "default_root_dir": tmp_path, "max_epochs": 1}

    want, _ = fit(Tuned, ddp(), options)
    got, _ = fit(Tuned, sharded(mesh=(2, 1), offload=True), options)
    assert_same(got.state_dict(), want.state_dict())
    assert not os.listdir(tmp_path)


@pytest.mark.slow
@on_ranks(2, device="cpu")
def test_a_checkpoint_plugin_gets_whole_tensors_and_cannot_be_sharded(tmp_path):
    class InMemory(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            self.saved = checkpoint

    class Save(pl.Callback):
        def on_train_end(self, trainer, model):
            trainer.save_checkpoint(tmp_path / "last.ckpt")

    plugin = InMemory()
    model, _ = fit(Automatic, "functional_fsdp", lambda: {"plugins": [plugin], "callbacks": [Save()], "max_steps": 1})
    if rank() == 0:
        assert_same(plugin.saved["state_dict"], model.state_dict(), 0)
    with pytest.raises(ValueError, match="InMemory writes one file"):
        fit(Automatic, sharded(), lambda: {"plugins": [plugin]})


# ---- Fabric


def fabric(**options):
    return test_fabric.launched(for_fabric.FunctionalFSDPStrategy(sharded_checkpoints=True, **options))


@on_ranks(2)
def begin_with_fabric(folder):
    test_fabric.train(test_fabric.launched(test_fabric.ddp()), folder / "ddp", 2)
    test_fabric.train(fabric(), folder / "ours", 2)
    fabric().save(folder / "own", {"seed": ff.PerRank(rank()), "step": rank()})
    state = {"seed": ff.PerRank(None), "step": None}
    fabric().load(folder / "own", state)
    assert state == {"seed": ff.PerRank(rank()), "step": 0}
    with pytest.raises(TypeError, match="seed is PerRank"):
        test_fabric.launched("functional_fsdp").save(folder / "own", state)


@on_ranks(3)
@all_lazy
def resume_with_fabric(folder):
    want = test_fabric.train(test_fabric.launched(test_fabric.ddp()), folder / "ddp", 3, folder / "ddp")
    got = test_fabric.train(fabric(), folder / "ours", 3, folder / "ours")
    assert list(got) == ["norm 2", "features"] and is_sharded(folder / "ours")
    assert_same(got, want)
    state = {"seed": ff.PerRank(7)}
    with mock.patch("warnings.warn") as warn:
        fabric().load(folder / "own", state)
    assert state["seed"].value == 7 and warn.call_count == (rank() == 0)


@pytest.mark.slow
def test_fabric_resumes_on_another_number_of_ranks(tmp_path):
    begin_with_fabric(("cpu", 2), folder=tmp_path)
    resume_with_fabric(("cpu", 3), folder=tmp_path)


@on_ranks(2, device="cpu")
@all_lazy
def test_fabrics_filter_strictness_and_what_it_returns(tmp_path):
    launched, path = fabric(), tmp_path / "last"
    model = launched.setup(nn.Sequential(mlp(), mlp()))
    want = {name: weight.full_tensor() for name, weight in model.state_dict().items()}
    launched.save(path, {"model": model, "ranks": world_size()}, filter={"model": lambda name, _: name[0] == "1"})
    with pytest.raises(KeyError, match="optimizer"):
        launched.load(path, {"optimizer": None})
    with pytest.raises(RuntimeError, match="Missing key"):
        launched.load(path, {"model": model})
    other = launched.setup(nn.Sequential(mlp(), mlp()))
    assert launched.load(path, {"model": other}, strict=False) == {"ranks": 2}
    assert_same(other.module[1].state_dict(), {name[2:]: want[name] for name in want if name[0] == "1"}, 0)
    returned = launched.load(path)["model"]
    assert isinstance(returned["1.0.weight"], lazy.LazyTensor)
    launched.save(path, {"step": 1})
    assert_same(returned, {name: want[name] for name in want if name[0] == "1"}, 0)
    if rank() == 0:
        torch.save(want, tmp_path / "raw.pt")
    launched.barrier()
    launched.load_raw(tmp_path / "raw.pt", other)
    assert_same(other.state_dict(), want, 0)
