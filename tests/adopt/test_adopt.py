"""An ordinary loop with one added line ends where the unsharded loop does."""

import contextlib
import copy
import inspect
import io
import operator
import os
import pathlib
import re
import runpy
import types
from unittest import mock

import pytest
import torch
from torch import nn

import functional_fsdp as ff
from benchmarks.meters import peak_bytes
from tests.harness.programs import PROGRAMS, Net, normed
from tests.harness.ranks import device, on_ranks, rank
from tests.harness.reference import (
    RATE,
    STEPS,
    Tower,
    assert_same,
    average_gradients,
    batch,
    build,
    mlp,
    seed,
    squared,
    train_unsharded,
    whole,
)


@pytest.mark.sample(cpu=4)
@pytest.mark.parametrize("name", PROGRAMS)
@on_ranks(3)
def test_trains_as_the_unsharded_model_does(name):
    want, want_state = train_unsharded(PROGRAMS[name])
    program = build(PROGRAMS[name])
    model = program.model
    adopted = ff.adopt(model, **program.options)
    program.late_change(model)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step in range(STEPS):
        seed(step)
        optimizer.zero_grad()
        program.loss(model, step).backward()
        optimizer.step()
        names = [
            n.replace("_checkpoint_wrapped_module.", "") for n, w in model.named_parameters() if w.grad is not None
        ]
        assert sorted(names) == sorted(want[step][1])
    state = ff.full_state_dict(adopted.params)
    if rank() == 0:
        assert_same(state, want_state, program.tolerance)


def run_both(loop, make=Tower, **options):
    """Runs `loop(model, tools)` plainly and adopted, and compares the weights and what the loop returns."""
    results = []
    for is_sharded in (False, True):
        model = build(make)
        tools = types.SimpleNamespace(
            adopt=(lambda model: ff.adopt(model, **options)) if is_sharded else lambda model: None,
            average=(lambda model: None) if is_sharded else average_gradients,
        )
        seed(0)
        seen = loop(model, tools) or []
        results.append((seen, {name: whole(value) for name, value in model.named_parameters()}))
    (want_seen, want), (seen, got) = results
    assert seen == pytest.approx(want_seen, rel=1e-4)
    assert_same(got, want)


OPTIMIZERS = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, 0.01),
    "AdamW foreach": lambda weights: torch.optim.AdamW(weights, 0.01, foreach=True),
    "AdamW fused": lambda weights: torch.optim.AdamW(weights, 0.01, fused=True),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9, nesterov=True, foreach=True),
    "Adagrad": lambda weights: torch.optim.Adagrad(weights, 0.05),
    "Adafactor": lambda weights: torch.optim.Adafactor(weights, 0.05),
}


@pytest.mark.sample(cpu=2)
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("optimizer_first", [False, True])
@on_ranks(3)
def test_ordinary_loop(kind, optimizer_first):
    def loop(model, tools):
        optimizer = optimizer_first and OPTIMIZERS[kind](model.parameters())
        tools.adopt(model)
        optimizer = optimizer or OPTIMIZERS[kind](model.to(device()).parameters())
        schedule, seen = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), []
        for step in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                model(batch(), [0, 1 + (rank() + step) % 2]).square().mean().backward()
            tools.average(model)
            assert model.blocks[3][0].weight.grad is None
            seen += [model.head.weight.grad.norm().item(), float(model.stem.bias.grad.abs().mean())]
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3).item())
            optimizer.step()
            schedule.step()
        return seen

    run_both(loop)


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2)
def test_grad_scaler_skips_the_step_on_every_rank(fused):
    def loop(model, tools):
        tools.adopt(model)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
        scaler, scales = torch.amp.GradScaler(device(), 256), []
        for step in range(4):
            optimizer.zero_grad()
            # The last row belongs to the last rank, so only that rank's shard overflows.
            spike = model.bias()[-1] * (float("inf") if step == 1 and rank() == 0 else 0)
            scaler.scale(squared(model) + spike).backward()
            tools.average(model)
            if not fused:  # A fused step unscales by itself.
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [256, 128, 128, 128]

    class Spiked(Tower):
        def bias(self):
            return self.head.bias * 1

    run_both(loop, Spiked)


class Gan(nn.Module):
    """Backward and the optimizers run by hand, in the middle of a method."""

    def __init__(self):
        super().__init__()
        self.generator, self.critic = nn.Sequential(mlp(), mlp()), Tower()

    def training_step(self, optimizers, average):
        self.critic.requires_grad_(False)
        self.critic(self.generator(batch()), [rank() % 4]).mean().backward()
        average(self)
        optimizers[0].step()
        with torch.no_grad():
            fake = self.generator(batch())
        for weight in self.critic.parameters():
            weight.requires_grad = True
        (slope,) = torch.autograd.grad(self.critic(fake.requires_grad_()).sum(), fake, create_graph=True)
        loss = self.critic(batch()).mean() + slope.square().mean()
        self.zero_grad()
        loss.backward()
        average(self)
        optimizers[1].step()
        self.zero_grad()
        for weight in self.critic.parameters():
            weight.data.clamp_(-0.3, 0.3)
        return self.critic(fake).mean().item()


@on_ranks(1, 2, 3)
def test_backward_and_steps_inside_a_method():
    def loop(model, tools):
        optimizers = [torch.optim.Adam(part.parameters(), 0.01, eps=1e-4) for part in (model.generator, model.critic)]
        tools.adopt(model)
        return [model.training_step(optimizers, tools.average) for _ in range(3)]

    run_both(loop, Gan)


@on_ranks(3)
def test_muon_sees_whole_matrices():
    def loop(model, tools):
        tools.adopt(model)
        optimizer = torch.optim.Muon([weight for weight in model.parameters() if weight.ndim == 2], lr=0.1)
        model(torch.randn(64, 6)).square().mean().backward()
        tools.average(model)
        with pytest.MonkeyPatch.context() as patch:  # Its iteration in bfloat16 would drown a fault in rounding.
            patch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor * 1)
            patch.setattr(torch, "bfloat16", torch.float32)
            optimizer.step()

    run_both(loop, lambda: Tower(depth=1))


@on_ranks(2)
def test_several_models_coexist():
    def loop(model, tools):
        tools.adopt(model.first)
        tools.adopt(model.second)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            squared(model).backward()
            tools.average(model)
            optimizer.step()

    run_both(loop, lambda: Net(lambda net, x: net.second(net.first(net.first(x))), first=mlp(), second=Tower()))


@on_ranks(3)
def test_a_block_of_code_is_one_call():
    def loop(model, tools):
        adopted = tools.adopt(model)
        with adopted.call() if adopted else torch.enable_grad():
            loss = sum(model.blocks[index](batch()).square().mean() for index in range(1 + rank()))
        loss.backward()
        tools.average(model)
        torch.optim.SGD(model.parameters(), 0.1).step()

    run_both(loop)


@on_ranks(3)
def test_weight_average_of_a_copy():
    def loop(model, tools):
        tools.adopt(model)
        average = torch.optim.swa_utils.AveragedModel(
            model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
        )
        for _ in range(3):
            squared(model).backward()
            tools.average(model)
            torch.optim.SGD(model.parameters(), 0.1).step()
            model.zero_grad()
            average.update_parameters(model)
        with torch.no_grad():
            return squared(average).item()

    run_both(loop)


@on_ranks(1, 3)
def test_state_dicts_and_release():
    model, other = build(lambda: Tower(normed)), Tower(normed)
    plain, weights = copy.deepcopy(model), list(model.parameters())
    adopted = ff.adopt(model)
    assert all(now is before for now, before in zip(model.parameters(), weights, strict=True))
    kept, file = copy.deepcopy(model.state_dict()), io.BytesIO()
    torch.save(model.state_dict(), file)
    assert_same(torch.load(io.BytesIO(file.getvalue())), plain.state_dict(), 0)

    model.load_state_dict(other.state_dict())
    assert_same(ff.full_state_dict(adopted.params), other.state_dict(), 0)
    snapshot = adopted.params.copy()
    model.load_state_dict(kept)
    assert_same(model.state_dict(), plain.state_dict(), 0)
    adopted.load(snapshot)
    assert_same(model.state_dict(), other.state_dict(), 0)

    optimizers = [torch.optim.Adam(it.parameters(), 0.01, eps=1e-3) for it in (model, other)]
    for step in range(2):
        x = batch()
        for it, optimizer in zip((model, other), optimizers, strict=True):
            it.zero_grad()
            it(x).square().mean().backward()
            optimizer.step()
        if step == 0:
            assert adopted.release() is model
    assert_same(model.state_dict(), other.state_dict())
    assert all(type(weight) is nn.Parameter and not vars(weight) for weight in model.parameters())
    assert vars(model).keys() == vars(plain).keys()
    with pytest.raises(RuntimeError, match="released"):
        adopted.release()


@on_ranks(2)
def test_an_exception_reaches_every_rank_and_the_next_step_works():
    def loop(model, tools):
        if tools.adopt(model):
            with pytest.raises(IndexError, match="rank 1"):
                model(torch.ones(4, 6), [0, 9 if rank() else 1])
        squared(model).backward()
        tools.average(model)
        torch.optim.SGD(model.parameters(), 0.1).step()

    run_both(loop)


class Sampler(Tower):
    @torch.no_grad()
    def start(self, rows):
        return self.stem.bias.expand(rows, -1) * rows

    def scaled(self, factor):
        return self.stem.weight * factor


@on_ranks(3)
def test_a_method_without_gradients_computes_with_whole_weights():
    model = build(Sampler)
    plain = copy.deepcopy(model)
    ff.adopt(model)
    assert_same({"": model.start(1 + rank())}, {"": plain.start(1 + rank())}, 0)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same({"": model.scaled(rank())}, {"": plain.scaled(rank())}, 0)
            assert_same({"": model(x := batch())}, {"": plain(x)})


@on_ranks(2)
def test_a_moving_average_in_a_training_method_keeps_the_stored_precision():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = mlp(), mlp().requires_grad_(False)

        def follow(self):
            with torch.no_grad():
                for theirs, ours in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                    theirs.copy_(0.999 * theirs + 0.001 * ours)

    def loop(model, tools):
        tools.adopt(model)
        model.follow()

    run_both(loop, Pair, compute_dtype=torch.bfloat16)


@on_ranks(2)
def test_a_closure_may_use_the_model_after_its_backward_pass():
    class Stepping(Tower):
        def step(self, optimizer, average):
            def closure():
                self.zero_grad()
                squared(self).backward()
                average(self)
                return squared(self).item()

            return optimizer.step(closure)

    def loop(model, tools):
        tools.adopt(model)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        return [model.step(optimizer, tools.average) for _ in range(2)]

    run_both(loop, Stepping)


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("kind", OPTIMIZERS)
@on_ranks(3)
def test_an_optimizer_resumes_from_a_file(kind):
    def loop(model, tools):
        tools.adopt(model)
        saved = None
        for _ in range(3):
            optimizer, file = OPTIMIZERS[kind](model.parameters()), io.BytesIO()
            if saved:
                optimizer.load_state_dict(saved)
            optimizer.zero_grad()
            squared(model).backward()
            tools.average(model)
            optimizer.step()
            torch.save(optimizer.state_dict(), file)
            saved = torch.load(io.BytesIO(file.getvalue()))

    run_both(loop)


EDITS = {
    "flat gradients": lambda layer: [torch.cat([w.grad.view(-1) for w in layer.parameters()]).norm().item()],
    "a vector of weights": lambda layer: [nn.utils.parameters_to_vector(layer.parameters()).sum().item()],
    "weights from a vector": lambda layer: nn.utils.vector_to_parameters(torch.arange(35.0), layer.parameters()),
    "a row": lambda layer: layer.weight.data[3].zero_(),
    "a view of a view": lambda layer: layer.weight.data.view(-1)[2:29].view(3, 9)[1].mul_(2),
    "assignment by mask": lambda layer: operator.setitem(layer.weight.data, layer.weight.data > 0, 0),
    "a gradient's row": lambda layer: operator.setitem(layer.weight.grad, 4, 0),
    "a whole gradient": lambda layer: setattr(layer.weight, "grad", torch.arange(30.0).view(5, 6)),
    "initialization": lambda layer: (torch.manual_seed(1), layer.reset_parameters()),
}


@pytest.mark.sample(cpu=2)
@pytest.mark.parametrize("name", EDITS)
@on_ranks(3)
def test_hand_written_code_sees_whole_weights(name):
    def loop(model, tools):
        tools.adopt(model)
        squared(model).backward()
        tools.average(model)
        seen = EDITS[name](model.head)
        torch.optim.SGD(model.parameters(), 0.1).step()
        return seen if isinstance(seen, list) else None

    run_both(loop)


@on_ranks(3)
def test_loads_a_weight_with_fewer_rows_than_ranks():
    model, other = nn.Linear(6, 1), nn.Linear(6, 1)
    ff.adopt(model)
    model.load_state_dict(other.state_dict())
    assert_same(model.state_dict(), other.state_dict(), 0)


@on_ranks(2)
def test_methods_look_and_copy_as_before():
    model = mlp()
    model[0].forward = types.MethodType(lambda layer, x: 2 * nn.Linear.forward(layer, x), model[0])
    x = torch.ones(6)
    want, signature = model(x), inspect.signature(model.forward)
    adopted = ff.adopt(model)
    kept = model.forward
    assert inspect.ismethod(kept) and inspect.signature(kept) == signature
    assert_same({"": copy.deepcopy(model)(x)}, {"": want})
    adopted.release()
    assert_same({"": kept(x)}, {"": want})


@pytest.mark.slow
@on_ranks(3)
def test_peak_memory_is_the_functional_calls():
    def make():
        return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(24)))

    x, block = torch.randn(2, 256), 4 * 256 * 257
    shard_fn, model = ff.shard(make()), make()
    params = shard_fn.init()
    ff.adopt(model)

    def adopted_step():
        model(x).sum().backward()
        model.zero_grad()

    def peak(step):
        step()  # The plans are learnt.
        return peak_bytes(step, shard_fn.device)

    functional = peak(lambda: ff.grad(lambda params: shard_fn(params, x).sum())(params))
    adopted = peak(adopted_step)
    assert 7 * block < adopted <= functional + block / 2 < 18 * block  # A rank's gradients are 8 blocks.
    assert sum(weight.to_local().nbytes for weight in model.parameters()) < 8.1 * block


@on_ranks(3)
def test_fills_a_meta_model_from_a_seed_and_checkpoints_as_params(tmp_path):
    with torch.device("meta"):
        first, second = Tower(normed), Tower(normed)
    source, target = ff.adopt(first, seed=1), ff.adopt(second, seed=2)
    squared(first).backward()
    torch.optim.SGD(first.parameters(), 0.1).step()
    ff.save(tmp_path / "checkpoint", source.params)
    target.load(ff.load(tmp_path / "checkpoint", target.params))
    assert_same(dict(second.named_parameters()), {name: whole(w) for name, w in first.named_parameters()}, 0)


def run_example(name):
    """Returns what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    return printed.getvalue()


@pytest.mark.slow
@on_ranks(1, 2)
def test_the_example_learns():
    with mock.patch.dict(os.environ, RANK=str(rank())):
        losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", run_example("existing_loop"))]
    assert rank() or losses[-1] < losses[0] / 10


@on_ranks(2)
def test_bad_input():
    model = Tower()
    ff.adopt(model)
    with pytest.raises(ValueError, match="adopted already"):
        ff.adopt(model.head)
    with pytest.raises(ValueError, match="adopted"):
        ff.shard(model)
    with pytest.raises(RuntimeError, match="compute_dtype"):
        model.to("meta")
    model.adapter = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match=r"adapter\.weight"):
        squared(model)
