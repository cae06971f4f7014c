"""An unchanged LightningModule, under the real Trainer, ends where it does under DDP."""

import functools
import operator
import os
import pickle
import re
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.plugins import FSDPPrecision, MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

import functional_fsdp as ff
from functional_fsdp.integrations.lightning import FunctionalFSDPStrategy
from tests.adopt.test_adopt import run_example
from tests.blocks.test_compile import Counting
from tests.harness.ranks import device, on_ranks, rank, world_size
from tests.harness.reference import WIDTH, Tower, assert_same, mlp

MOVES_ITS_TENSORS = True
DATA = Path(__file__).parents[1] / "data"


def settled():
    if device() == "cuda":
        torch.cuda.synchronize()


class SettledDDP(DDPStrategy):
    """Lightning sets up DDP on a new stream, which waits for no other."""

    def _setup_model(self, model):
        settled()
        model = super()._setup_model(model)
        settled()
        return model


class RunningRanks(LightningEnvironment):
    """The test's workers, which have their process group already."""

    creates_processes_externally = True
    main_port = 0

    def local_rank(self):
        return rank()


def data(rows=24):
    return DataLoader(torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(rows)), batch_size=4)


def trainer_for(strategy, plugins=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "max_epochs": 2}
    plugins = [RunningRanks(), *plugins]
    return pl.Trainer(accelerator=device(), devices=world_size(), strategy=strategy, plugins=plugins, **quiet | options)


def fit(make, strategy, options=dict, ckpt_path=None):
    torch.manual_seed(rank())  # Rank 0's weights must win.
    model, trainer = make(), trainer_for(strategy, **options())
    trainer.fit(model, data(), data(16), ckpt_path=ckpt_path)
    return model, trainer


def fit_both(make, options=dict, tolerance=1e-5, ckpt_path=None, **ours):
    """`options()` are the Trainer's. Compares the weights, the buffers, the metrics and what the module saw."""
    want, ddp = fit(make, SettledDDP(find_unused_parameters=True), options, ckpt_path)
    got, trainer = fit(make, FunctionalFSDPStrategy(**ours), options, ckpt_path)
    assert got.was_sharded and all(type(weight) is nn.Parameter for weight in got.parameters())
    assert_same(got.state_dict(), want.state_dict(), tolerance)
    assert_same(trainer.callback_metrics, ddp.callback_metrics, tolerance)
    assert_same(dict(enumerate(got.seen)), dict(enumerate(want.seen)), tolerance)
    return got, trainer


class Automatic(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen, self.was_sharded = self.build(), [], False

    def build(self):
        return Tower()

    def forward(self, x, path=None):
        return self.net(x, path)

    def training_step(self, batch, index):
        loss = self(batch, [0, 1 + (self.global_rank + index) % 2]).square().mean()  # No rank uses the last block.
        self.log("loss", loss, sync_dist=True, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("error", self(batch).abs().mean(), sync_dist=True)

    test_step = validation_step

    def on_train_end(self):
        self.was_sharded = isinstance(next(self.parameters()).data, DTensor)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=1e-4)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Watchful(Automatic):
    """Reads its weights and gradients in the middle of the optimizer's step."""

    def on_before_optimizer_step(self, optimizer):
        norms = {name: norm.to(self.device) for name, norm in grad_norm(self.net.head, 2).items()}
        self.log_dict(norms, sync_dist=True)
        self.log("slope", self.net.stem.weight.grad.norm())
        self.log("size", self.net.stem.weight.norm())


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("algorithm", ["norm", "value"])
@on_ranks(2)
def test_automatic_optimization_with_accumulation_and_clipping(algorithm):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm}
    fit_both(Watchful, lambda: options)


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        for scale in (1, 2):
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch * scale, index))
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
        self.lr_schedulers().step()
        self.seen.append(self(batch).detach())


class ManualCheckpointed(Manual):
    def build(self):
        return Tower(run=functools.partial(checkpoint, use_reentrant=False))


class Quasi(Automatic):
    def training_step(self, batch, index):
        return self.trainer.strategy.all_gather(self(batch), sync_grads=True).square().mean()

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)


class Gan(Manual):
    def build(self):
        return nn.ModuleDict({"generator": nn.Sequential(mlp(), mlp()), "critic": Tower()})

    def forward(self, x):
        return self.net.generator(x)

    def training_step(self, real, index):
        for_generator, for_critic = self.optimizers()
        self.toggle_optimizer(for_critic)
        fake = self(torch.randn_like(real)).detach()
        between = (real + fake).div(2).requires_grad_()
        (slope,) = torch.autograd.grad(self.net.critic(between).sum(), between, create_graph=True)
        loss = self.net.critic(fake).mean() - self.net.critic(real).mean() + (slope.norm(dim=1) - 1).square().mean()
        for_critic.zero_grad()
        self.manual_backward(loss)
        for_critic.step()
        for weight in self.net.critic.parameters():
            weight.data.clamp_(-0.3, 0.3)
        self.untoggle_optimizer(for_critic)

        self.toggle_optimizer(for_generator)
        for_generator.zero_grad()
        self.manual_backward(-self.net.critic(self(torch.randn_like(real))).mean())
        for_generator.step()
        self.untoggle_optimizer(for_generator)
        self.log("critic", loss, sync_dist=True)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01, eps=1e-4) for part in self.net.values()]


class Stateful(Automatic):
    """Its training depends on a buffer, which DDP overwrites with rank 0's. It also has a metric."""

    def __init__(self):
        super().__init__()
        self.norm, self.metric = nn.BatchNorm1d(WIDTH), MeanMetric()
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, x, path=None):
        if self.training:
            self.centre.lerp_(x.mean(0), 0.5)
        self.metric.update(x.mean())
        return self.net(self.norm(x) - self.centre, path)

    def on_validation_epoch_end(self):
        self.log("mean", self.metric)


class Sampling(Automatic):
    @torch.no_grad()
    def sample(self, length):
        x = self.net.stem.bias.expand(length, -1) * length
        for _ in range(length):
            x = self.net.features(x).tanh()
        return x

    def on_validation_epoch_end(self):
        self.seen.append(self.sample(2 + self.global_rank))

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.seen += [self.sample(2), self(torch.ones(WIDTH, device=self.device)).detach()]
        self.log("epoch", float(self.current_epoch + self.global_rank), sync_dist=True)
        self.trainer.strategy.barrier()

    def validation_step(self, batch, index):
        if index != self.global_rank:
            self.seen.append(self(batch))

    def configure_callbacks(self):
        return [Sampler(), Local()] if self.global_rank == 0 else [Sampler()]


class Sampler(pl.Callback):
    @pl.utilities.rank_zero_only
    def on_train_batch_end(self, trainer, model, *_):
        model.seen += [model.sample(1), model.sample(3)]


class Local(pl.Callback):
    def on_train_epoch_start(self, trainer, model):
        model.seen.append(torch.tensor(trainer.current_epoch))


class DryRun(Automatic):
    def configure_optimizers(self):
        self(torch.zeros(1, WIDTH, device=self.net.head.weight.device))
        return super().configure_optimizers()


MODULES = {module.__name__: module for module in (Manual, ManualCheckpointed, Quasi, Gan, Stateful, Sampling, DryRun)}


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("name", MODULES)
@on_ranks(2)
def test_module_ends_at_ddps_weights(name):
    fit_both(MODULES[name], lambda: {"accumulate_grad_batches": 2} if name == "Stateful" else {})


@on_ranks(2)
def test_options_of_shard():
    fit_both(Manual, remat=True, keep=float("inf"), check_finite=True)

    class Narrow(Automatic):
        def forward(self, x, path=None):
            out = self.net(x, path)
            assert (out.dtype == torch.bfloat16) == isinstance(self.trainer.strategy, FunctionalFSDPStrategy)
            return out.float()

    fit_both(Narrow, tolerance=2e-2, compute_dtype=torch.bfloat16)


class Late(Automatic):
    def build(self):
        return None

    def configure_model(self):
        if self.net is None:
            self.net = Tower()
            self.net.blocks[1][0].weight = self.net.blocks[0][0].weight


PRECISIONS = {"32-true": 1e-5, "16-mixed": 1e-5, "bf16-mixed": 1e-5, "bf16-true": 1e-2}


@on_ranks(2)
def fit_and_save(precision, folder):
    def options():
        saving = {"callbacks": [ModelCheckpoint(folder, "end", enable_version_counter=False)]}
        saving |= {"enable_checkpointing": True, "gradient_clip_val": 0.1}
        if precision == "16-mixed":  # On the CPU, Lightning takes the name for bf16. This scale overflows at first.
            return saving | {"plugins": [MixedPrecision(precision, device(), torch.amp.GradScaler(device(), 2.0**20))]}
        return saving | {"precision": precision}

    model, trainer = fit_both(Late, options, PRECISIONS[precision])
    if precision == "16-mixed":
        assert 2.0**14 < trainer.precision_plugin.scaler.get_scale() < 2.0**20
    if rank() == 0:
        torch.save(model.state_dict(), folder / "want.pt")


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_configure_model_and_a_checkpoint_for_one_plain_process(precision, tmp_path):
    fit_and_save(("cpu", 2), precision=precision, folder=tmp_path)
    want, saved = torch.load(tmp_path / "want.pt"), torch.load(tmp_path / "end.ckpt", weights_only=True)
    assert_same(saved["state_dict"], want, 0)
    assert saved["state_dict"]["net.blocks.1.0.weight"].is_set_to(saved["state_dict"]["net.blocks.0.0.weight"])
    assert saved["optimizer_states"][0]["state"][0]["exp_avg"].shape == (WIDTH, WIDTH)
    model = Late.load_from_checkpoint(tmp_path / "end.ckpt")
    assert_same(model.state_dict(), {name: value.float() for name, value in want.items()}, 0)


def averaging():
    return {"callbacks": [WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.7))]}


@on_ranks(2)
def begin_both(folder):
    class Save(pl.Callback):
        def on_train_epoch_end(self, trainer, model):
            trainer.save_checkpoint(folder / f"{type(trainer.strategy).__name__}.ckpt")

    fit_both(Automatic, lambda: {"callbacks": [*averaging()["callbacks"], Save()], "max_epochs": 1})


@on_ranks(3)
def resume_both(folder):
    options = lambda: averaging() | {"max_epochs": 3}  # noqa: E731
    want, _ = fit(Automatic, SettledDDP(find_unused_parameters=True), options, folder / "SettledDDP.ckpt")
    got, _ = fit_both(Automatic, options, ckpt_path=folder / "FunctionalFSDPStrategy.ckpt")
    assert_same(got.state_dict(), want.state_dict())


@pytest.mark.slow
def test_resuming_on_another_number_of_ranks(tmp_path):
    begin_both(("cpu", 2), folder=tmp_path)
    resume_both(("cpu", 3), folder=tmp_path)


@on_ranks(2, device="cpu")
def test_a_checkpoint_of_the_first_release_resumes():
    """That release wrote it after one epoch of `Automatic`, with `averaging()`. Never write it again."""
    _, trainer = fit_both(Automatic, averaging, ckpt_path=DATA / "integrations" / "lightning.ckpt")
    assert trainer.fit_loop.epoch_progress.total.completed == 2 and trainer.global_step == 6


@pytest.mark.slow
@on_ranks(2)
def test_weight_averaging():
    class Checked(WeightAveraging):
        def on_train_start(self, trainer, model):
            is_sharded = isinstance(next(self._average_model.parameters()).data, DTensor)
            assert is_sharded == isinstance(trainer.strategy, FunctionalFSDPStrategy)

    # On CUDA, PyTorch cannot average a buffer of integers.
    fit_both(Stateful, lambda: {"callbacks": [Checked(use_buffers=device() == "cpu")]})
    fit_both(Automatic, lambda: {"callbacks": [StochasticWeightAveraging(0.01, 1, 1, device=None)], "max_epochs": 3})


@on_ranks(2)
def test_evaluation_under_inference_mode():
    class Inferring(Sampling):
        def on_validation_start(self):
            assert torch.is_inference_mode_enabled()
            for weight in self.parameters():
                weight.data.copy_(weight.data.clone() * 0.5)

    results = []
    # Outside `fit`, Lightning uses that mode on every backend but gloo.
    with mock.patch("lightning.pytorch.loops.utilities.dist", get_backend=lambda: "nccl"):
        for strategy in (SettledDDP(), "functional_fsdp"):
            torch.manual_seed(0)
            model = Inferring()
            trainer_for(strategy).validate(model, data(), verbose=False)
            results.append(dict(enumerate([*model.seen, *model.parameters()])))
    assert not any(weight.is_inference() for weight in model.parameters())
    assert_same({at: value.detach() for at, value in results[1].items()}, results[0])


@on_ranks(2)
def test_finding_a_learning_rate(tmp_path):
    class Tuned(Automatic):
        lr = 0.01

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), self.lr, eps=1e-4)

    def options():
        finder = LearningRateFinder(1e-3, 1e-1, 4, update_attr=False)
        return {"callbacks": [finder], "default_root_dir": tmp_path, "max_epochs": 1}

    fit_both(Tuned, options)


@on_ranks(2)
def test_an_explicit_call_in_a_hook_may_hold_any_collective():
    class Bypassing(Sampling):
        def on_train_start(self):
            with self.trainer.strategy.adopted.call():
                if self.global_rank == 0:
                    self.seen.append(self.sample(2))
                torch.distributed.barrier()

    model, _ = fit(Bypassing, "functional_fsdp", lambda: {"max_steps": 1, "num_sanity_val_steps": 0})
    torch.manual_seed(0)
    assert rank() or torch.allclose(model.seen[0].cpu(), Sampling().sample(2))


@on_ranks(2)
def test_validate_test_and_predict_by_name(tmp_path):
    results = []
    for strategy in (SettledDDP(find_unused_parameters=True), "functional_fsdp"):
        callbacks = [ModelCheckpoint(tmp_path / type(strategy).__name__, monitor="error"), EarlyStopping("error")]
        model, trainer = fit(
            Automatic, strategy, functools.partial(dict, callbacks=callbacks, enable_checkpointing=True)
        )
        (validated,) = trainer.validate(model, data(8), verbose=False)
        (tested,) = trainer.test(model, data(12), ckpt_path="best", verbose=False)
        errors = torch.tensor([validated["error"], tested["error"]])
        results.append({"errors": errors, "predicted": torch.cat(trainer.predict(model, data(10)))})
    assert isinstance(trainer.strategy, FunctionalFSDPStrategy)
    assert_same(*results)


@on_ranks(2)
def test_a_module_among_the_hyperparameters_is_saved_whole(tmp_path):
    class Given(Automatic):
        def build(self):
            return Tower(run=operator.call)

        def on_train_start(self):
            self.hparams["net"] = self.net
            self.trainer.save_checkpoint(tmp_path / "start.ckpt")
            self.seen = ff.full_state_dict(self.trainer.strategy.adopted.params)

    model, _ = fit(Given, "functional_fsdp", lambda: {"max_steps": 1})
    net = torch.load(tmp_path / "start.ckpt", weights_only=False)["hyper_parameters"]["net"]
    assert_same(net.state_dict(prefix="net."), model.seen, 0)
    assert net(torch.ones(WIDTH)).shape == (5,)
    assert b"functional_fsdp" not in pickle.dumps(net)


@pytest.mark.slow
@on_ranks(2)
def test_a_module_that_adopts_itself_from_meta_resumes_and_stays_sharded(tmp_path):
    torch.manual_seed(0)
    source = Automatic().state_dict()

    class Large(Late):
        def configure_model(self):
            with torch.device("meta"):
                self.net = Tower()
            self.adopted = ff.adopt(self, source=source)

    want, _ = fit(Automatic, SettledDDP(find_unused_parameters=True))
    _, trainer = fit(Large, "functional_fsdp", lambda: {"max_epochs": 1})
    trainer.save_checkpoint(tmp_path / "half.ckpt")
    got, _ = fit(Large, "functional_fsdp", ckpt_path=tmp_path / "half.ckpt")
    assert_same(ff.full_state_dict(got.adopted.params), want.state_dict())
    with pytest.raises(ValueError, match="give remat to adopt"):
        fit(Large, FunctionalFSDPStrategy(remat=True))


@on_ranks(2)
def test_the_example_learns():
    variables = {"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "2", "RANK": str(rank()), "GROUP_RANK": "0"}
    with mock.patch.dict(os.environ, variables | {"TORCHELASTIC_RUN_ID": "example"}):
        printed = run_example("lightning_module")
    if rank() == 0:
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
        assert losses[-1] < losses[0] / 10 and "Regression(" in printed


@on_ranks(2)
def test_an_exception_reaches_every_rank_and_the_next_fit_works():
    class Failing(Automatic):
        fails = True

        def training_step(self, batch, index):
            loss = super().training_step(batch, index) if not self.fails else self(batch).sum()
            if self.fails and self.global_rank == 1:
                raise KeyError("no such column")
            return loss

    torch.manual_seed(rank())
    model = Failing()
    with pytest.raises(Exception, match="no such column"):
        trainer_for("functional_fsdp").fit(model, data())
    model.fails = False
    trainer_for("functional_fsdp").fit(model, data(), data(16))
    want, _ = fit(Automatic, SettledDDP(find_unused_parameters=True))
    assert_same(model.state_dict(), want.state_dict())


@pytest.mark.slow
@on_ranks(2)
def test_blocks_are_compiled():
    backend = Counting()
    want, _ = fit_both(Automatic, compile=backend.options)
    compilations, runs = backend.compilations, backend.runs
    got, _ = fit(lambda: torch.compile(Automatic(), backend=backend), "functional_fsdp")
    assert_same(got._orig_mod.state_dict(), want.state_dict())
    assert runs and (backend.compilations, backend.runs) == (2 * compilations, 2 * runs)
    assert got._compiler_ctx is not None and hasattr(got.training_step, "_torchdynamo_orig_callable")


class Straight(Automatic):
    def training_step(self, batch, index):
        return self(batch).square().mean()


@pytest.mark.slow
@on_ranks(4)
def test_replicas_offload_prefetch_and_the_same_paths(tmp_path):
    def options():
        return {"callbacks": [WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.5))], "gradient_clip_val": 0.05}

    ours = {"mesh": (2, 2), "offload": True, "prefetch": 2**20, "same_paths": True}
    fit_both(Straight, options, **ours)
    fit(Straight, SettledDDP(), lambda: {"max_epochs": 1})[1].save_checkpoint(tmp_path / "half.ckpt")
    fit_both(Straight, ckpt_path=tmp_path / "half.ckpt", **ours)


@on_ranks(2)
def test_what_cannot_be_honoured_raises_at_set_up():
    with pytest.raises(TypeError, match="cpu_offload"):
        FunctionalFSDPStrategy(cpu_offload=True)
    with pytest.raises(TypeError, match="timedelta"):
        FunctionalFSDPStrategy(timeout=60)
    with pytest.raises(RuntimeError, match="only while the Trainer runs"):
        _ = FunctionalFSDPStrategy().adopted
    with pytest.raises(ValueError, match="FSDPPrecision"):
        trainer_for("functional_fsdp", [FSDPPrecision("32-true")]).fit(Automatic(), data())
    with pytest.raises(TypeError, match="replicas, shards"):
        FunctionalFSDPStrategy(mesh=(2,))
    with pytest.raises(ValueError, match="mesh has 4 ranks"):
        trainer_for(FunctionalFSDPStrategy(mesh=(2, 2))).fit(Automatic(), data())
    with pytest.raises(ValueError, match="keep"):
        trainer_for(FunctionalFSDPStrategy(keep=-1)).fit(Automatic(), data())
