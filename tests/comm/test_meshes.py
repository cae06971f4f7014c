"""Calls on meshes of one and two dimensions, and on some of the ranks."""

from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

import functional_fsdp as ff
from functional_fsdp._comm.mesh import grid_for
from functional_fsdp._layout.grid import Axis
from tests.harness.meshes import Net, assert_copies_agree, batch_of, mesh_named, set_up
from tests.harness.programs import PROGRAMS
from tests.harness.ranks import Pool, device, on_ranks, rank, world_size
from tests.harness.reference import Tower, assert_same, assert_trains_alike, average_gradients, batch, build, seed, used

HYBRID = "replicate=2 shard=2"


def on_mesh(program, name):
    def make():
        made = PROGRAMS[program]()
        made.options = made.options | {"mesh": mesh_named(name)}
        return made

    return make


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize(
    "program",
    [
        "expert_per_rank",
        "encoder_on_one_rank",
        "loop_length_per_rank",
        "reversed_on_one_rank",
        "no_weight_on_one_rank",
        "checkpoint_around_the_call",
        "gradient_penalty",
        "shared_across_blocks",
        "scalar_tiny_and_empty",
        "two_dtypes_in_one_block",
        "large_weights_travel_alone",
        "batch_norm",
        "weight_masked_in_place",
    ],
)
@on_ranks(4)
def test_a_program_trains_on_a_hybrid_mesh(program):
    assert_trains_alike(on_mesh(program, HYBRID))


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("name", ["shard=3", "replicate=3 shard=1", "replicate=1 shard=3"])
@on_ranks(3)
def test_meshes_of_three_ranks(name):
    for program in ("expert_per_rank", "scalar_tiny_and_empty"):
        assert_trains_alike(on_mesh(program, name), by_grad=[True])


def on_two_by_three():
    assert_trains_alike(on_mesh("reversed_on_one_rank", "replicate=2 shard=3"), by_grad=[True])
    setup = set_up("replicate=3 shard=2")
    assert_copies_agree(grads := ff.grad(setup.loss)(setup.shard_fn.init()))
    assert_same(used(grads), setup.plain_grads(setup.plain_loss()))


@pytest.mark.slow
def test_six_ranks():
    with Pool(6) as pool:
        pool.run(on_two_by_three)


def train_among(mesh, steps, path):
    """Its ranks never talk to the others."""
    members = mesh.mesh.flatten().tolist()
    model, plain = build(Net), build(Net)
    shard_fn, optimizer = ff.shard(model, mesh=mesh), ff.optimizer(torch.optim.SGD, lr=0.1)
    params, theirs = shard_fn.init(), torch.optim.SGD(plain.parameters(), 0.1)
    state = optimizer.init(params)
    for step in range(steps):
        grads, norm = ff.clip_by_global_norm(ff.grad(shard_fn)(params, batch_of(rank(), step)), 0.1)
        params, state = optimizer.step(params, grads, state)
        theirs.zero_grad()
        (sum(plain(batch_of(member, step)) for member in members) / len(members)).backward()
        torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
        theirs.step()
    assert ff.all_sum(rank()) == sum(members)
    ff.save(path, params)
    assert_same(ff.full_state_dict(ff.load(path, shard_fn.init())), plain.state_dict())


def on_subsets(path):
    halves, rest = mesh_named("job=2 shard=2")["shard"], DeviceMesh("cpu", [[1], [2], [3]])
    train_among(halves, 1 + rank() // 2, path / f"half {rank() // 2}")
    if rank():  # Rank 0 has gone home.
        train_among(rest, 2, path / "rest")


def test_two_subsets_at_once_and_then_another(tmp_path):
    with Pool(4) as pool:
        pool.run(on_subsets, path=tmp_path)


@on_ranks(4)
def test_an_exception_reaches_all_replicas():
    model = build(Tower)
    shard_fn = ff.shard(model, mesh=mesh_named(HYBRID))
    params = shard_fn.init()

    def fail(where, here):
        if where == here and rank() == 3:
            raise KeyError(where)

    def inside(model, where):
        seed(0)
        hidden = model.features(batch(), [0, 1])
        fail(where, "forward")
        hidden.register_hook(lambda grad: fail(where, "backward"))
        return model.head(hidden).square().mean()

    def loss(params, where):
        value = shard_fn.method(inside)(params, where)
        fail(where, "between")
        return value + params["stem.weight"].full_tensor().sum()

    for where in ("forward", "backward", "between"):
        with pytest.raises(KeyError, match=where):
            ff.grad(loss)(params, where)
    (inside(model, None) + model.stem.weight.sum()).backward()
    assert_same(used(ff.grad(loss)(params, None)), average_gradients(model))


@pytest.mark.parametrize("reduce_once", [False, True])
@on_ranks(4)
def test_reduced_shards_cross_once_for_an_accumulated_step(reduce_once):
    setup = set_up(HYBRID)
    params, counts = setup.shard_fn.init(), [3, 1, 0, 2]
    step = ff.accumulate(ff.value_and_grad(setup.shard_fn), reduce_once=reduce_once)
    everyones = [[batch_of(number, at) for at in range(count)] for number, count in enumerate(counts)]
    world = params._world
    with mock.patch.object(world.topology.replicas, "start_sum", wraps=world.topology.replicas.start_sum) as crossing:
        value, grads = step(params, everyones[rank()])
    want = sum(setup.plain(x) for batches in everyones for x in batches) / sum(counts)
    torch.testing.assert_close(value, want)
    assert_same(used(grads), setup.plain_grads(want))
    assert_copies_agree(grads)
    crossed = sum(tensor.numel() for call in crossing.call_args_list for tensor in call.args[0])
    padded = sum(weight.chunk(2)[0].numel() if weight.ndim else 1 for weight in setup.plain.parameters())
    assert sum(grad.to_local().numel() for grad in grads.values()) <= crossed <= padded


@on_ranks(4)
def test_a_hybrid_step_sends_the_shards_once_more_than_its_replica_alone():
    def sent(mesh, path):
        shard_fn = ff.shard(build(lambda: Tower(lambda: torch.nn.Linear(6, 6))), mesh=mesh)
        params, step = shard_fn.init().freeze("head"), ff.grad(lambda params: shard_fn(params, batch(), path).sum())
        step(params)
        before = shard_fn.counters()
        grads = step(params)
        return (shard_fn.counters() - before).bytes_sent, sum(grad.to_local().nbytes for grad in grads.values())

    for path in ([0, 1, 2, 3], [0, 1, 2, 3] * 2):
        (alone, _), (hybrid, shards) = sent(mesh_named(HYBRID)["shard"], path), sent(mesh_named(HYBRID), path)
        assert hybrid - alone == shards


@on_ranks(4)
def test_params_show_their_mesh():
    mesh = mesh_named(HYBRID)
    params = ff.shard(build(Net), mesh=mesh).init()
    assert params["up.weight"].placements == (Replicate(), Shard(0))
    assert params["up.weight"].device_mesh.mesh.tolist() == [[0, 1], [2, 3]]
    assert torch.equal(params["up.weight"].to_local(), build(Net).up.weight.chunk(2)[rank() % 2])
    assert f"on rank {rank()} of 4 (2 replicas x 2 shards), {device()}" in repr(params)


@on_ranks(4)
def test_a_split_model_takes_the_rest_of_its_mesh_in_any_form():
    mesh, setup = mesh_named(name := "outer=2 tp=2 inner=1"), set_up(name)
    for given, shape in [
        (None, (2, 2, 1)),
        (mesh, (2, 2, 1)),
        (mesh["outer"], (1, 2, 2)),
        (mesh["outer", "inner"]._flatten("both"), (1, 2, 2)),
    ]:
        grid = grid_for(given, mesh["tp"])
        assert grid.shape == shape and sorted(grid.rank_groups(Axis.SLICE)) == [(0, 1), (2, 3)]
    setup.mesh = given
    assert_same(used(ff.grad(setup.loss)(setup.shard_fn.init())), setup.plain_grads(setup.plain_loss()))


@on_ranks(4)
def test_a_mesh_that_does_not_fit_is_refused():
    def bare(ranks):
        return DeviceMesh("cpu", ranks, _init_backend=False)

    split, other = set_up("shard=2 tp=2").model, set_up("tp=2 shard=2").model
    mixed = torch.nn.Sequential(split, other)
    for model, mesh, error, words in [
        (Net(), [0, 1], TypeError, "must be a DeviceMesh"),
        (Net(), bare([(rank() + 1) % 4]), ValueError, "is not in the mesh"),
        (Net(), bare(list(range(world_size() + 1))), ValueError, "some of the ranks 0 to 3"),
        (Net(), bare([rank(), 3 - rank(), 3 - rank()]), ValueError, "each once"),
        (Net(), bare([[1, 0], [3, 2]]), ValueError, "ascending order"),
        (Net(), bare([[[0, 1]], [[2, 3]]]), ValueError, "3 dimensions to shard over"),
        (Net(), mesh_named("shard=2 replicate=2"), ValueError, "first dimension replicates"),
        (Net(), mesh_named("shard=2 tp=2"), ValueError, "no weight of the model is split over 'tp'"),
        (split, mesh_named("shard=2 tp=2")["tp"], ValueError, "split over .* already"),
        (split, mesh_named(HYBRID), ValueError, "split over .* already"),
        (split, bare([rank() % 2, rank() % 2 + 2]), ValueError, "not made of the same mesh's dimensions"),
        (mixed, None, ValueError, "split over different meshes"),
    ]:
        with pytest.raises(error, match=words):
            ff.shard(model, mesh=mesh)
    hybrid, flat = set_up(HYBRID).shard_fn, ff.shard(Net())
    with pytest.raises(ValueError, match="these Params are sharded over"):
        hybrid(flat.init(), batch())
    with pytest.raises(ValueError, match="these Params are on"):
        hybrid.init() | flat.init()


def pass_different_meshes():
    meshes = DeviceMesh("cpu", [[0, 1]]), DeviceMesh("cpu", [[0], [1]])
    with pytest.raises(ValueError, match="the ranks passed different meshes"):
        ff.shard(Net(), mesh=meshes[rank()])


def test_ranks_that_pass_different_meshes_are_told():
    with Pool(2) as pool:
        pool.run(pass_different_meshes)
