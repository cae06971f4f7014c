"""One model on meshes of every kind, and its plain twin, which sees all ranks' data."""

import dataclasses
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import functional_fsdp as ff
from tests.harness.ranks import device, rank, world_size
from tests.harness.reference import WIDTH, build


class Net(nn.Module):
    """No size divides evenly. Beside the layers that can be split are a scalar, a buffer and a weight of one row."""

    def __init__(self):
        super().__init__()
        self.norm, self.gate = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1)
        self.up, self.down, self.head = nn.Linear(WIDTH, 7), nn.Linear(7, WIDTH), nn.Linear(WIDTH, 5)
        self.scale, self.shift = nn.Parameter(torch.tensor(0.5)), nn.Buffer(torch.rand(WIDTH))

    def forward(self, x):
        x = self.norm(x + self.shift)
        x = x * self.gate(x) + self.down(self.up(x).tanh())
        return (self.head(x) * self.scale).square().mean()


@functools.cache
def mesh_named(name):
    """`name` is such as "replicate=2 shard=2"."""
    names, sizes = zip(*(part.split("=") for part in name.split()), strict=True)
    return init_device_mesh(device(), tuple(map(int, sizes)), mesh_dim_names=names)


def batch_of(number, step=0):
    return torch.randn(4, WIDTH, generator=torch.Generator(device()).manual_seed(100 * step + number))


@dataclasses.dataclass
class Setup:
    model: nn.Module
    mesh: object
    number: int  # Of this rank's data.
    count: int  # Of the different data.

    def __post_init__(self):
        self.plain = build(Net)

    @functools.cached_property
    def shard_fn(self):
        return ff.shard(self.model, mesh=self.mesh)

    def loss(self, params, step=0):
        return self.shard_fn(params, batch_of(self.number, step))

    def mean(self, loss):
        """The objective, from a function of the data's number."""
        return sum(loss(number) for number in range(self.count)) / self.count

    def plain_loss(self, step=0):
        return self.mean(lambda number: self.plain(batch_of(number, step)))

    def plain_grads(self, loss, **options):
        weights = dict(self.plain.named_parameters())
        return dict(zip(weights, torch.autograd.grad(loss, list(weights.values()), **options), strict=True))


def set_up(name):
    """With no name, all ranks shard."""
    model, mesh = build(Net), mesh_named(name) if name else None
    if "tp" not in name:
        return Setup(model, mesh, rank(), world_size())
    plan = {
        "up": ColwiseParallel(use_local_output=False),
        "down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh["tp"], plan)
    groups = mesh.mesh.movedim(mesh.mesh_dim_names.index("tp"), -1).reshape(-1, mesh["tp"].size()).tolist()
    rest = mesh[tuple(name for name in mesh.mesh_dim_names if name != "tp")] if mesh.ndim > 1 else None
    return Setup(model, rest, next(at for at, group in enumerate(groups) if rank() in group), len(groups))


def moments(state):
    return {f"{name} {key}": value for name, own in state.leaves.items() for key, value in own.items()}


def assert_copies_agree(tensors):
    """Bit for bit, on all ranks that should hold the same part."""
    mine = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            pairs = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
            part = tuple(at for placement, at in pairs if placement.is_shard())
            mine[name, part] = tensor.to_local().detach().cpu().numpy().tobytes()
    assert mine
    dist.all_gather_object(everyones := [None] * world_size(), mine)
    assert not [key for theirs in everyones for key in mine if theirs.get(key, mine[key]) != mine[key]]
