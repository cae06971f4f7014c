"""A model that `parallelize_module` has split, sharded over the other mesh dimension, against the plain model."""

import copy
import functools

import pytest
import torch
from ranks import on_ranks, rank
from reference import assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import functional_fsdp as ff

WORDS, WIDTH, RATE = 11, 6, 0.1


@functools.cache
def mesh_of(shape=(2, 2), names=("dp", "tp")):
    return init_device_mesh(torch.get_default_device().type, shape, mesh_dim_names=names)


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, hidden=10, width=WIDTH, depth=3):
        super().__init__()
        self.embed = nn.Embedding(WORDS, width)
        self.blocks = nn.ModuleList(Block(width, hidden) for _ in range(depth))
        self.head = nn.Linear(width, WORDS)

    def forward(self, tokens, path=None):
        x = self.embed(tokens)
        for index in range(len(self.blocks)) if path is None else path:
            x = self.blocks[index](x)
        return self.head(x)


PLANS = {
    "columns and rows": lambda: {
        "embed": ColwiseParallel(output_layouts=Replicate()),
        "blocks.*.up": ColwiseParallel(),
        "blocks.*.down": RowwiseParallel(),
    },
    "uneven": lambda: {  # Local outputs would lose the sizes.
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "blocks.*.up": ColwiseParallel(use_local_output=False),
        "blocks.*.down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    },
    "sequence": lambda: {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate(), use_local_output=False),
    },
}


def pair(plan="uneven", mesh=None, **sizes):
    """The plain model, and a split copy."""
    torch.manual_seed(0)
    plain = Net(**{"hidden": 7 if plan == "uneven" else 10} | sizes)
    return plain, parallelize_module(copy.deepcopy(plain), (mesh or mesh_of())["tp"], PLANS[plan]())


def tokens(step, data_rank):
    generator = torch.Generator().manual_seed(10 * step + data_rank)
    return torch.randint(WORDS, (3, 4), generator=generator, device="cpu").to(torch.get_default_device())


def loss_of(model, step, data_rank, paths=False):
    path = [[0, 1, 2], [2, 0, 2], [1], []][(step + data_rank) % 4] if paths else None
    out = model(tokens(step, data_rank), path)
    return (out.full_tensor() if isinstance(out, DTensor) else out).float().square().mean()


def plain_step(plain, step, loss=loss_of, data_ranks=2):
    plain.zero_grad()
    losses = [loss(plain, step, data_rank) for data_rank in range(data_ranks)]
    (sum(losses) / data_ranks).backward()
    grads = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in plain.named_parameters()}
    torch.optim.SGD(plain.parameters(), RATE).step()
    return losses, grads


def assert_trains_alike(plain, split, loss=loss_of, data=None, steps=3, tolerance=1e-5, **options):
    data_rank, data_ranks = data or (mesh_of().get_local_rank("dp"), 2)
    shard_fn = ff.shard(split, **options)
    params = shard_fn.init(donate=True)
    for step in range(steps):
        losses, want = plain_step(plain, step, loss, data_ranks)
        value, grads = ff.value_and_grad(lambda p, s: loss(functools.partial(shard_fn, p), s, data_rank))(params, step)
        assert_same({"loss": value}, {"loss": losses[data_rank]}, tolerance)
        assert_same(ff.full_state_dict(grads), want, tolerance)
        params = params | {name: params[name] - RATE * grad for name, grad in grads.items()}
    assert_same(ff.full_state_dict(params), plain.state_dict(), tolerance)


@pytest.mark.parametrize("plan", PLANS)
@on_ranks(4)
def test_training_matches_the_plain_model(plan):
    mesh = {"columns and rows": mesh_of()["dp"], "uneven": mesh_of(), "sequence": None}[plan]
    assert_trains_alike(*pair(plan), mesh=mesh)


@pytest.mark.parametrize("plan", ["uneven", "sequence"])
@on_ranks(4)
def test_data_ranks_take_different_paths(plan):
    assert_trains_alike(*pair(plan), functools.partial(loss_of, paths=True), steps=4)


@on_ranks(4)
def test_init():
    plain, split = pair()
    want = copy.deepcopy(plain.state_dict())
    if mesh_of().get_local_rank("dp"):  # Only the first rank with each slice counts.
        with torch.no_grad():
            for weight in split.parameters():
                weight.add_(1)
    shard_fn = ff.shard(split)
    assert_same(ff.full_state_dict(shard_fn.init()), want, 0)
    doubled = {name: 2 * value for name, value in want.items()}
    assert_same(ff.full_state_dict(shard_fn.init(doubled if rank() == 0 else {})), doubled, 0)
    sliced = {name: 2 * value for name, value in split.state_dict().items()}
    params = shard_fn.init(sliced)
    assert_same(ff.full_state_dict(params), doubled, 0)
    assert_same(ff.full_state_dict(shard_fn.init(dict(params))), doubled, 0)
    with pytest.raises(ValueError, match="only its own slice of embed"):
        shard_fn.init(sliced if rank() == 0 else {})
    shard_fn.init(donate=True)
    assert split.embed.weight.is_meta and split.embed.weight.to_local().is_meta
    with pytest.raises(Exception, match="have no values"):
        shard_fn.init()


@on_ranks(4)
def test_a_seed_gives_the_values_that_it_gives_the_plain_model():
    with torch.device("meta"):
        plain, split = Net(7), Net(7)
    parallelize_module(split, mesh_of()["tp"], PLANS["uneven"]())
    got, want = (ff.full_state_dict(ff.shard(model).init(seed=3)) for model in (split, plain))
    assert_same(got, want, 0)
