"""An unchanged Fabric loop ends where it does under DDP."""

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import FSDPPrecision
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.distributed.tensor import DTensor

import functional_fsdp as ff
from functional_fsdp.integrations.fabric import FunctionalFSDPStrategy
from tests.blocks.test_compile import Counting
from tests.harness.ranks import device, on_ranks, rank, world_size
from tests.harness.reference import WIDTH, Tower, assert_same, batch, mlp, seed
from tests.integrations.test_lightning import DATA, RunningRanks, settled


class SettledDDP(DDPStrategy):
    """Fabric sets up DDP on a new stream, which waits for no other."""

    def setup_module(self, module):
        settled()
        module = super().setup_module(module)
        settled()
        return module


def launched(strategy, plugins=(), **options):
    fabric = Fabric(
        accelerator=device(), strategy=strategy, devices=world_size(), plugins=[RunningRanks(), *plugins], **options
    )
    fabric.launch()
    return fabric


def ddp():
    return SettledDDP(find_unused_parameters=True)


def normed_tower():
    return Tower(lambda: nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH)))


def train(fabric, save_to, steps, resume_from=None):
    """Returns what the loop saw."""
    torch.manual_seed(rank())
    with fabric.init_module():
        model = normed_tower()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3))
    model.mark_forward_method("features")
    state, seen = {"model": model, "optimizer": optimizer, "step": 0}, {}
    if resume_from:
        fabric.load(resume_from, state)
    if resume_from and isinstance(fabric.strategy, FunctionalFSDPStrategy):
        assert all(isinstance(moments["exp_avg"], DTensor) for moments in optimizer.state.values())
    for step in range(state["step"], steps):
        seed(step)
        for is_accumulating in (True, False):
            with fabric.no_backward_sync(model, is_accumulating):
                fabric.backward(model(batch(), [0, 1, 2]).square().mean())
        seen[f"norm {step}"] = fabric.all_reduce(fabric.clip_gradients(model, optimizer, max_norm=0.1)).float()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        seen["features"] = model.eval().features(batch())
    fabric.save(save_to, state | {"step": steps})
    return seen


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("bf16-mixed", 1e-2), ("bf16-true", 3e-2)])
@on_ranks(2)
def test_trains_saves_and_resumes_as_ddp_does(precision, tolerance, tmp_path):
    want = train(launched(ddp(), precision=precision), tmp_path / "ddp", 3)
    got = train(launched("functional_fsdp", precision=precision), tmp_path / "half", 2)
    got |= train(launched(FunctionalFSDPStrategy(), precision=precision), tmp_path / "end", 3, tmp_path / "half")
    assert_same(got, want, tolerance)
    ours, theirs = (torch.load(tmp_path / name, weights_only=True) for name in ("end", "ddp"))
    assert_same(ours["model"], theirs["model"], tolerance)
    assert_same(ours["optimizer"]["state"][0], theirs["optimizer"]["state"][0], tolerance)


@on_ranks(2, device="cpu")
def test_a_checkpoint_of_the_first_release_resumes(tmp_path):
    """That release wrote it after two steps of `train`. Never write it again."""
    old = DATA / "integrations" / "fabric.ckpt"
    got = train(launched("functional_fsdp"), tmp_path / "ours", 3, old)
    assert list(got) == ["norm 2", "features"]
    assert_same(got, train(launched(ddp()), tmp_path / "ddp", 3, old))


@on_ranks(2)
def test_two_models_set_up_before_their_optimizers():
    results = []
    for strategy in (ddp(), FunctionalFSDPStrategy()):
        torch.manual_seed(0)
        fabric = launched(strategy)
        first, second = fabric.setup_module(mlp()), fabric.setup_module(Tower(), move_to_device=False)
        optimizers = fabric.setup_optimizers(
            *(torch.optim.Adagrad(it.parameters(), eps=1e-3) for it in (first, second))
        )
        for step in range(2):
            seed(step)
            fabric.backward(second(first(batch())).square().mean())
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        results.append(first.state_dict(prefix="first.") | second.state_dict())
    assert_same(results[1], results[0])
    assert_same(ff.full_state_dict(strategy.adopted(second).params), strategy.adopted(second).release().state_dict(), 0)


@pytest.mark.slow
@pytest.mark.parametrize("by_option", [True, False])
@on_ranks(2)
def test_blocks_are_compiled(by_option):
    backend, results = Counting(), []
    for strategy in (ddp(), FunctionalFSDPStrategy(compile=by_option and backend.options, offload=True, mesh=(2, 1))):
        torch.manual_seed(0)
        fabric, model = launched(strategy), Tower()
        if results and not by_option:
            model = torch.compile(model, backend=lambda graph, inputs: backend(graph, inputs))  # Fabric copies it.
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
        for step in range(2):
            seed(step)
            with fabric.no_backward_sync(model, False):
                fabric.backward(model(batch()).square().mean())
            optimizer.step()
        results.append(model.state_dict())
    assert_same(results[1], results[0])
    assert (backend.compilations, backend.runs) == (1, 8)


@on_ranks(2)
def test_what_cannot_be_honoured_raises():
    with pytest.raises(ValueError, match="FSDPPrecision"):
        launched("functional_fsdp", [FSDPPrecision("32-true")]).setup(mlp())
    with pytest.raises(ValueError, match=r"fabric\.setup first"):
        FunctionalFSDPStrategy().adopted(mlp())
    with pytest.raises(ValueError, match="give compile to adopt"):
        launched("functional_fsdp").setup(torch.compile(ff.adopt(mlp()).model, backend="eager"))(batch())
