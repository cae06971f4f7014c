"""A script for Accelerate ends where it does under DDP, with only the import changed."""

import contextlib
import copy
import io
import sys
import types
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor

import functional_fsdp as ff
from functional_fsdp.integrations.accelerate import Accelerator
from tests.blocks.test_compile import Counting
from tests.harness.ranks import device, on_ranks, rank, shared_pool, world_size
from tests.harness.reference import assert_same, whole
from tests.integrations.test_trainer import launched, llama

MOVES_ITS_TENSORS = True
ROOT = Path(__file__).parents[2]


class Average:
    def __init__(self, model):
        self.values = [weight.detach().clone() for weight in model.parameters()]

    def step(self, model):
        torch._foreach_lerp_(self.values, [weight.detach() for weight in model.parameters()], 0.5)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = [value.to(self.values[0].device) for value in state["values"]]


def networks():
    torch.manual_seed(0)
    maker = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7))
    maker[5].weight = maker[3].weight
    return maker, nn.Sequential(nn.Linear(7, 4), nn.Tanh(), nn.Linear(4, 1))


def set_up(cls, **options):
    run = types.SimpleNamespace(accelerator=cls(cpu=device() == "cpu", gradient_accumulation_steps=2, **options))
    maker, critic = networks()
    optimizers = [torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3) for model in (maker, critic)]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizers[0], total_iters=20)
    run.maker, run.critic, run.schedule, *run.optimizers = run.accelerator.prepare(maker, critic, schedule, *optimizers)
    run.average = Average(run.maker)
    run.accelerator.register_for_checkpointing(run.average)
    return run


def train(run, steps):
    accelerator, norms = run.accelerator, {}
    for step in steps:
        for part in range(2):
            x = torch.randn(6, 5, generator=torch.Generator().manual_seed(100 * step + 10 * part + rank()))
            with accelerator.accumulate(run.maker, run.critic):
                accelerator.backward(run.critic(run.maker(x.to(accelerator.device))).square().mean())
                if accelerator.sync_gradients:
                    norms[f"norm {step}"] = accelerator.clip_grad_norm_(run.maker.parameters(), 0.05)
                if accelerator.sync_gradients and not accelerator.scaler:  # Each clip would unscale.
                    accelerator.clip_grad_value_(run.critic.parameters(), 0.02)
                for optimizer in run.optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                run.schedule.step()
        run.average.step(run.maker)
    return norms


def state_of(run):
    states = {"maker": run.maker, "critic": run.critic}
    state = {f"{at}.{k}": v for at, it in states.items() for k, v in run.accelerator.get_state_dict(it).items()}
    return state | {f"average.{index}": whole(value).cpu() for index, value in enumerate(run.average.values)}


def on_cpu(state):
    return {name: value.detach().cpu().clone() for name, value in state.items()}


def result_of(cls, **options):
    with launched():
        run = set_up(cls, **options)
        return on_cpu(train(run, range(3)) | state_of(run))


SETTINGS = {
    "plain": ({}, {}, 1e-4),
    "bf16": ({"mixed_precision": "bf16"}, {}, 2e-2),
    "holding": ({}, {"hold_gradients": True}, 1e-4),
    "offload": ({}, {"offload": True, "remat": True}, 1e-4),
    "replicas": ({}, {"mesh": (3, 1)}, 1e-4),
}


@pytest.mark.sample(cpu=3)
@pytest.mark.parametrize("setting", SETTINGS)
@on_ranks(3)
def test_two_models_train_as_under_ddp(setting):
    shared, ours, tolerance = SETTINGS[setting]
    assert_same(result_of(Accelerator, **shared, **ours), result_of(accelerate.Accelerator, **shared), tolerance)


@on_ranks(2, device="cuda")
def test_float16_scales_the_loss():
    options = {"mixed_precision": "fp16"}
    assert_same(result_of(Accelerator, **options), result_of(accelerate.Accelerator, **options), 2e-2)


@pytest.mark.slow
@on_ranks(1, device="cpu")
def test_one_process():
    assert_same(result_of(Accelerator), result_of(accelerate.Accelerator), 1e-4)


@on_ranks(2)
def test_a_prepared_model_looks_as_under_ddp_and_is_sharded():
    with launched():
        run = set_up(Accelerator, mixed_precision="bf16")
        accelerator, model = run.accelerator, run.accelerator.unwrap_model(run.maker)
        train(run, [0])
        assert type(model) is nn.Sequential and run.maker.module is model
        assert accelerator.prepare(run.maker) is run.maker and len(accelerator._models) == 2
        assert all(isinstance(state["exp_avg"], DTensor) for state in run.optimizers[0].state.values())
        x = torch.ones(3, 5, device=accelerator.device)
        twin = accelerator.prepare(copy.deepcopy(run.maker))
        assert torch.equal(twin(x), run.maker(x)) and twin(x).dtype == torch.float32
        want = accelerator.get_state_dict(run.maker)
        accelerator.unwrap_model(run.maker, keep_fp32_wrapper=False)
        assert_same(on_cpu(accelerator.adopted(run.maker).release().state_dict()), want, 0)


@pytest.mark.slow
@on_ranks(2, device="cpu")
def test_a_dynamo_backend_compiles_the_blocks():
    backend = Counting()
    with launched(), mock.patch.object(accelerate.utils.TorchDynamoPlugin, "to_kwargs", lambda _: {"backend": backend}):
        accelerator = Accelerator(cpu=True, dynamo_backend="eager")
        tokens = torch.arange(6)[None]
        assert_same({"": accelerator.prepare(llama())(tokens).logits}, {"": llama()(tokens).logits})
    assert backend.runs


@pytest.mark.slow
@on_ranks(2, device="cpu")
def test_a_compiled_model_gets_mixed_precision():
    tokens = torch.arange(6)[None]
    with launched():
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        compiled = torch.compile(llama(), backend="eager")
        logits = accelerator.prepare(compiled)(tokens).logits
        assert accelerator._models == [compiled]
    with torch.autocast("cpu"):
        assert_same({"": logits}, {"": llama()(tokens).logits.float()})


@on_ranks(1, device="cpu")
def test_a_patch_on_a_compiled_wrapper_is_not_skipped_silently():
    compiled = torch.compile(networks()[1], backend="eager")
    compiled.forward = torch.autocast("cpu")(compiled.forward)
    ff.adopt(compiled)
    with pytest.raises(ValueError, match="_orig_mod"):
        compiled(torch.ones(7))


# ---- Files

SAVERS = {
    "ddp": (accelerate.Accelerator, {}),
    "whole": (Accelerator, {}),
    "sharded": (Accelerator, {"sharded_checkpoints": True}),
}


@pytest.mark.parametrize(
    ("saver", "loader", "is_safe"),
    [("ddp", "whole", True), ("whole", "ddp", True), ("whole", "sharded", False), ("sharded", "whole", True)],
)
@on_ranks(3)
def test_a_run_resumes(saver, loader, is_safe, tmp_path):
    with launched():
        stale = set_up(Accelerator, sharded_checkpoints=saver == "whole")
        if saver != "ddp":
            stale.accelerator.save_state(tmp_path)
    with launched():
        run = set_up(SAVERS[saver][0], **SAVERS[saver][1])
        train(run, range(2))
        run.accelerator.save_state(tmp_path, is_safe)
        run.accelerator.wait_for_everyone()
        want = on_cpu(train(run, [2]) | state_of(run))
    with launched():
        run = set_up(SAVERS[loader][0], **SAVERS[loader][1])
        run.accelerator.load_state(tmp_path)
        assert isinstance(run.average.values[0], DTensor) == (loader != "ddp")
        assert_same(on_cpu(train(run, [2]) | state_of(run)), want, 1e-4 * ("ddp" in (saver, loader)))


@on_ranks(3)
def test_a_part_that_a_sharded_checkpoint_lacks_is_named(tmp_path):
    with launched():
        accelerator, model = Accelerator(cpu=device() == "cpu", sharded_checkpoints=True), networks()[1]
        accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()
        accelerator.prepare(torch.optim.SGD(model.parameters()))
        with pytest.raises(ValueError, match="lacks optimizer_1"):
            accelerator.load_state(tmp_path)


def save_or_load(folder, is_sharded, saves):
    with launched():
        run = set_up(Accelerator, sharded_checkpoints=is_sharded)
        if saves:
            train(run, range(2))
            run.accelerator.save_state(folder)
        else:
            run.accelerator.load_state(folder)
        moments = {str(at): whole(state["exp_avg"]) for at, state in enumerate(run.optimizers[0].state.values())}
        return {name: value.tolist() for name, value in (state_of(run) | moments).items()}


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_checkpoint_loads_on_another_number_of_ranks(is_sharded, tmp_path):
    want = shared_pool(3).run(save_or_load, folder=tmp_path, is_sharded=is_sharded, saves=True)[0]
    assert shared_pool(2).run(save_or_load, folder=tmp_path, is_sharded=is_sharded, saves=False)[1] == want


@on_ranks(3, device="cpu")
def test_a_stored_sharded_checkpoint_resumes():
    """Two ranks wrote it after two steps, in layout 1. Never write it again."""
    with launched():
        run = set_up(Accelerator)
        run.accelerator.load_state(ROOT / "tests/data/accelerate-sharded")
        assert_same(state_of(run), load_file(ROOT / "tests/data/accelerate-sharded/expected.safetensors"), 0)
        assert {state["step"].item() for each in run.optimizers for state in each.state.values()} == {2}


@on_ranks(2)
def test_rank_0_saves_by_itself_inside_the_block(tmp_path):
    with launched():
        run = set_up(Accelerator)
        train(run, [0])
        run.accelerator.save_state(tmp_path / "all")
        run.accelerator.wait_for_everyone()
        run.accelerator.load_state(tmp_path / "all")
        model = run.accelerator.prepare(llama())
        with ff.whole_weights():
            if run.accelerator.is_main_process:
                run.accelerator.save_state(tmp_path / "one")
                model.module.save_pretrained(tmp_path / "llama")
            run.accelerator.wait_for_everyone()
        for name in "optimizer.bin", "custom_checkpoint_0.pkl":
            one, all_ranks = (torch.load(tmp_path / folder / name) for folder in ("one", "all"))
            key = "state" if "state" in one else "values"
            torch.testing.assert_close(one[key], all_ranks[key], rtol=0, atol=0)
        assert_same(type(model.module).from_pretrained(tmp_path / "llama").state_dict(), llama().state_dict(), 0)


@pytest.mark.parametrize("is_sharded", [False, True])
@on_ranks(2)
def test_hooks_on_rank_0_take_a_model_over_and_trim_another(is_sharded, tmp_path):
    def save(models, weights, folder):
        if rank() == 0:
            torch.save(weights.pop(), Path(folder, "critic.pt"))
            del weights[0]["0.bias"]

    def load(models, folder):
        models.pop().load_state_dict(torch.load(Path(folder, "critic.pt")))

    with launched():
        run = set_up(Accelerator, sharded_checkpoints=is_sharded)
        run.accelerator.register_save_state_pre_hook(save)
        run.accelerator.register_load_state_pre_hook(load)
        run.accelerator.save_state(tmp_path)
        want = state_of(run)
        train(run, [0])
        want["maker.0.bias"] = state_of(run)["maker.0.bias"]
        with pytest.raises(RuntimeError, match=r"Missing key.*0\.bias"):
            run.accelerator.load_state(tmp_path)
        run.accelerator.load_state(tmp_path, strict=False)
        assert_same(state_of(run), want, 0)


@on_ranks(2)
def test_the_other_ways_to_save_write_ddps_files(tmp_path):
    for name, cls in {"ddp": accelerate.Accelerator, "ours": Accelerator}.items():
        with launched():
            accelerator = cls(cpu=device() == "cpu")
            model = accelerator.prepare(llama())
            plain, folder = accelerator.unwrap_model(model), tmp_path / name
            accelerator.save_model(model, folder / "model")
            accelerator.save(plain.state_dict(), folder / "state.pt")
            state, is_main = accelerator.get_state_dict(model), accelerator.is_main_process
            plain.save_pretrained(folder / "pretrained", is_main_process=is_main, state_dict=state)
            accelerator.wait_for_everyone()
    for file in "model/model.safetensors", "pretrained/model.safetensors", "state.pt":
        read = torch.load if file == "state.pt" else load_file
        assert_same(on_cpu(read(tmp_path / "ours" / file)), on_cpu(read(tmp_path / "ddp" / file)), 0)


@on_ranks(2)
def test_the_plain_accelerator_names_this_one():
    with launched(), pytest.raises(ValueError, match=r"functional_fsdp\.integrations"):
        accelerator = accelerate.Accelerator(cpu=device() == "cpu")
        accelerator.prepare(ff.adopt(networks()[0], device=accelerator.device).model)


# ---- The example


def run_script(text, *arguments):
    with (
        launched(),
        mock.patch.object(sys, "argv", ["train.py", *map(str, arguments)]),
        mock.patch.object(accelerate.Accelerator, "end_training", accelerate.Accelerator.wait_for_everyone),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        exec(compile(text, "train.py", "exec"), {"__name__": "__main__"})
    return printed.getvalue().splitlines()


@pytest.mark.slow
@on_ranks(2)
def test_the_diffusion_example_validates_resumes_and_ends_as_under_ddp(tmp_path):
    ours = (ROOT / "examples/accelerate_diffusion.py").read_text()
    theirs = ours.replace("functional_fsdp.integrations.accelerate", "accelerate")
    want = run_script(theirs, tmp_path / "ddp")
    got = run_script(ours, tmp_path / "ours", "--steps", 2)
    got += run_script(ours, tmp_path / "ours", "--resume", tmp_path / "ours/checkpoint-2")
    assert len(got) == 2 * (rank() == 0) and world_size() == 2
    for line, wanted in zip(got, want, strict=True):
        assert float(line.split()[-1]) == pytest.approx(float(wanted.split()[-1]), abs=2e-4)
    assert_same(*(load_file(tmp_path / name / "adapter.safetensors") for name in ("ours", "ddp")), 1e-3)
