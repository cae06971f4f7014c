"""8-bit and 4-bit optimizers, under `ff.optimizer` and under `adopt`, against the same class on the plain model."""

import copy
import importlib
import os

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.utils import _pytree as pytree

import functional_fsdp as ff
from tests.harness.ranks import on_ranks, rank, world_size
from tests.harness.reference import assert_same

# On 2 and 3 ranks: whole blocks on each, a block across two, too small a shard to be quantised, and too small a weight.
SHAPES = {"aligned": (48, 256), "straddling": (35, 128), "vector": (4096,), "small": (1, 5)}
NAMES = ["bitsandbytes.optim.AdamW8bit", "bitsandbytes.optim.AdEMAMix8bit", "torchao.optim.AdamW4bit"]


def eagerly():
    """torchao would compile its step for each shape."""
    return torch.compiler.set_stance("force_eager")


def class_of(name):
    module, _, name = name.rpartition(".")
    return getattr(importlib.import_module(module), name)


def weights(shapes=SHAPES):
    torch.manual_seed(0)
    return nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})


def gradients(model, step):
    torch.manual_seed(step)
    grads = {name: torch.randn(weight.shape) for name, weight in model.named_parameters()}
    return grads | ({"straddling": None} if step == 1 and "straddling" in grads else {})


def train(model, optimizer, steps):
    for step in steps:
        for name, grad in gradients(model, step).items():
            model.get_parameter(name).grad = grad
        optimizer.step()


def train_functionally(optimizer, params, state, model, steps):
    for step in steps:
        params, state = optimizer.step(params, gradients(model, step), state, donate=bool(step % 2))
    return params, state


def plain_after(name, steps):
    optimizer = class_of(name)((model := weights()).parameters(), lr=0.01)
    train(model, optimizer, range(steps))
    return model, optimizer


def bytes_in(state):
    total = 0
    for leaf in pytree.tree_leaves(state):
        if isinstance(leaf, DTensor):
            total += leaf.to_local().nbytes
        elif hasattr(leaf, "__tensor_flatten__"):
            total += bytes_in([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif isinstance(leaf, torch.Tensor):
            total += leaf.nbytes
    return total


@on_ranks(2, device="cpu")
def begin(name, folder):
    with eagerly():
        (plain, reference), cls, model = plain_after(name, 2), class_of(name), weights()
        params, optimizer = ff.shard(model).init(), ff.optimizer(cls, lr=0.01)
        params, state = train_functionally(optimizer, params, optimizer.init(params), model, range(2))
        ours = cls(model.parameters(), lr=0.01)
        adopted = ff.adopt(model)
        train(model, ours, range(2))
    for got in (params, adopted.params):
        assert_same(ff.full_state_dict(got), plain.state_dict(), 1e-6)
    for got in (state, list(ours.state.values())):
        assert bytes_in(got) < 0.65 * bytes_in(list(reference.state.values()))
    ff.save(folder / "functional", (params, state))
    ff.save(folder / "adopted", ours.state_dict())
    torch.save(ours.state_dict(), os.devnull if rank() else folder / "pickled")


@on_ranks(3, device="cpu")
def resume(name, folder):
    with eagerly():
        (half, reference), want, cls = plain_after(name, 2), plain_after(name, 4)[0].state_dict(), class_of(name)
        fresh, optimizer = ff.shard(half).init(), ff.optimizer(cls, lr=0.01)
        params, loaded = ff.load(folder / "functional", (fresh, optimizer.init(fresh)))
        exported, pickled = ff.to_torch_state(loaded, half, reference), torch.load(folder / "pickled")
        for state in (loaded, ff.from_torch_state(pickled, params)):
            got, _ = train_functionally(optimizer, params, state, half, range(2, 4))
            assert_same(ff.full_state_dict(got), want, 1e-6)
        for saved in (exported, pickled, ff.load(folder / "adopted", None)):
            ours = cls((model := copy.deepcopy(half)).parameters(), lr=0.01)
            adopted = ff.adopt(model)
            ours.load_state_dict(saved)
            train(model, ours, [2])
            train(adopted.release(), ours, [3])
            assert_same(model.state_dict(), want, 1e-6)


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("name", NAMES)
def test_trains_with_sharded_state_and_resumes_on_other_ranks(name, tmp_path):
    begin(("cpu", 2), name=name, folder=tmp_path)
    resume(("cpu", 3), name=name, folder=tmp_path)


@pytest.mark.parametrize("name", ["bitsandbytes.optim.Lion8bit", "torchao.optim.AdamW8bit"])
@on_ranks(2, device="cpu")
def test_shards_of_whole_blocks_are_stepped_with_no_messages(name):
    plain, model = (weights({"aligned": (48, 256), "small": (5, 3)}) for _ in range(2))
    optimizer, counters = class_of(name)(model.parameters()), ff.adopt(model).params._world.watchdog.counters
    before = counters.bytes_sent, counters.handshakes
    with eagerly():
        train(model, optimizer, range(2))
        train(plain, class_of(name)(plain.parameters()), range(2))
    assert (counters.bytes_sent, counters.handshakes) == before
    assert_same(model.state_dict(), plain.state_dict(), 1e-6)


@on_ranks(2, device="cpu")
def test_a_closure_hooks_a_scheduler_and_an_override_for_one_weight():
    import bitsandbytes as bnb

    results = []
    for is_sharded in (False, True):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(64, 67), nn.Linear(67, 64)), torch.randn(3, 64)
        optimizer = bnb.optim.AdamW8bit(model.parameters(), lr=0.01, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        optimizer.register_step_pre_hook(
            lambda *_, model=model: model[0].zero_grad() if len(results) % 3 == 1 else None
        )
        if is_sharded:
            ff.adopt(model)
        manager = bnb.optim.GlobalOptimManager.get_instance()
        manager.register_module_override(model[1], "weight", {"optim_bits": 32})

        def closure(model=model, x=x):
            model.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        try:
            for _ in range(3):
                results.append(optimizer.step(closure).detach())
                scheduler.step()
        finally:
            manager.initialize()
        assert [optimizer.state[layer.weight]["state1"].dtype for layer in model] == [torch.uint8, torch.float32]
    torch.testing.assert_close(results[3:], results[:3])


@on_ranks(2, device="cpu")
def test_a_weight_that_tensor_parallelism_cuts_by_columns():
    torch.manual_seed(0)
    plain, cls = nn.Sequential(nn.Linear(256, 40)), class_of("torchao.optim.AdamW4bit")
    mesh = init_device_mesh("cpu", (1, world_size()), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(copy.deepcopy(plain), mesh["tp"], {"0": RowwiseParallel()})
    with eagerly():
        params, optimizer = ff.shard(model, mesh=mesh["dp"]).init(), ff.optimizer(cls)
        params, _ = train_functionally(optimizer, params, optimizer.init(params), plain, range(3))
        train(plain, cls(plain.parameters()), range(3))
    assert_same(ff.full_state_dict(params), plain.state_dict(), 1e-6)


@on_ranks(2, device="cpu")
def test_the_state_of_another_optimizer_or_of_other_weights_is_refused():
    from torchao.optim import AdamW4bit, AdamW8bit

    params, larger = (ff.shard(weights({"w": (rows, 256)})).init() for rows in (32, 64))
    with eagerly():
        _, state = (optimizer := ff.optimizer(AdamW8bit)).step(params, params, optimizer.init(params))
        with pytest.raises(ValueError, match=r"state is for other Params(.|\n)*codes"):
            optimizer.step(larger, larger, state)
        with pytest.raises(ValueError, match="codes"):
            ff.optimizer(AdamW4bit).step(params, params, state)
