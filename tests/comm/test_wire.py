"""Each transport, with packed and with direct messages. NCCL's runs on gloo too."""

import pytest
import torch

import functional_fsdp as ff
from functional_fsdp._comm.messages import MessageLayout, Weight
from functional_fsdp._comm.topology import Topology
from functional_fsdp._comm.transport import Collectives, PointToPoint
from functional_fsdp._layout.leaves import Leaf
from functional_fsdp._schedule.pending import PendingCollective
from tests.harness.ranks import on_ranks, rank, world_size
from tests.harness.reference import Tower, total

SHAPES = [(), (0, 3), (3, 0), (1,), (2, 5), (7, 3, 2), (12, 4)]
KINDS = ["point to point", "collectives", "collectives between hosts"]


@pytest.mark.parametrize("direct_bytes", [0, 64, 2**20])
@pytest.mark.every_case
@pytest.mark.parametrize("kind", KINDS[1:])
@on_ranks(2, 3, device="cuda")
def test_round_trip_over_nccl(kind, direct_bytes):
    check_round_trip(kind, direct_bytes)


def check_round_trip(kind, direct_bytes):
    world = ff.shard(Tower()).init()._world
    hosts = [at // 2 * (kind == KINDS[2]) for at in range(world_size())]
    transport = (PointToPoint if kind == KINDS[0] else Collectives)(
        world.transport.backend, rank(), hosts, world.watchdog
    )
    check_wire(Topology(world.device, transport, None, world.topology.replicas, None), direct_bytes)


def check_wire(wire, direct_bytes):
    wire.direct_bytes = direct_bytes
    for stored, compute in [
        (torch.float32, torch.bfloat16),
        (torch.float64, torch.float64),
        (torch.complex64, torch.complex64),
        (torch.int16, torch.int16),
        (torch.float32, torch.float8_e4m3fn),
    ]:
        torch.manual_seed(0)
        wholes = [(torch.randn(shape) * 9).to(stored) for shape in SHAPES]
        leaves = [Leaf((str(shape),), shape, is_weight=True) for shape in SHAPES]
        weights = [
            Weight(at, 0, it, torch.empty(it.shape, dtype=compute, device="meta"), stored)
            for at, it in enumerate(leaves)
        ]
        route = MessageLayout(weights, wire)
        parts = [it.part(whole, rank(), world_size()) for it, whole in zip(leaves, wholes, strict=True)]
        got = PendingCollective(route.gather(parts)).wait()
        for at, whole in enumerate(wholes):
            assert torch.equal(got[at].to(stored), whole.to(compute).to(stored))
        if compute in (torch.int16, torch.float8_e4m3fn):
            continue
        torch.manual_seed(rank())
        grads = {at: torch.randn(shape).to(compute) for at, shape in enumerate(SHAPES) if (at, rank()) != (5, 1)}
        wants = [total(grads.get(at, torch.zeros(shape)).to(stored)) / world_size() for at, shape in enumerate(SHAPES)]
        for chosen in (weights, weights[1:]):  # With the scalar, NCCL never uses a reduce-scatter.
            means = PendingCollective(MessageLayout(chosen, wire).reduce(grads)).wait()
            for weight in chosen:
                want = weight.leaf.part(wants[weight.index], rank(), world_size())
                torch.testing.assert_close(means[weight.index], want)


@pytest.mark.parametrize("direct_bytes", [0, 64, 2**20])
@pytest.mark.parametrize("kind", KINDS)
@on_ranks(3, device="cpu")
def test_round_trip(kind, direct_bytes):
    check_round_trip(kind, direct_bytes)


@on_ranks(2)
def test_a_steady_step_sends_six_bytes_a_weight_and_negotiates_nothing():
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(20)))
    shard_fn = ff.shard(model, compute_dtype=torch.bfloat16)
    params = shard_fn.init()

    def counters():
        ff.grad(shard_fn.method(lambda model: model(torch.ones(256)).sum()))(params)  # A fresh lambda on each step.
        now = shard_fn.counters()
        return torch.tensor([now.bytes_sent, now.gathers + now.reductions, now.negotiations])

    before = [counters(), counters()][1]
    # Backward gathers neither the last two units, which are still there, nor the first, whose input has no gradient.
    events = 20 + 17 + 20
    assert (counters() - before).tolist() == [events * 257 * 256 * 2 // 2, events, 0]


@on_ranks(3)
def test_a_handshake_of_any_length():
    control = ff.shard(Tower()).init()._world.handshaker
    assert control.collect("é" * 3000 * rank() or None) == {1: "é" * 3000, 2: "é" * 6000}
