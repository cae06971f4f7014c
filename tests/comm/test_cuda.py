"""What only CUDA can get wrong: kernels that write without a trace, other devices, and NCCL's communicators."""

import io
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import functional_fsdp as ff
from tests.harness.ranks import ONLY_CUDA, Pool, needs_stand_in, on_ranks, rank, world_size
from tests.harness.reference import Tower, assert_same, build, squared

pytestmark = pytest.mark.every_case


def fused_step(buffer, x):
    weight = nn.Parameter(buffer.data)
    weight.grad = -x
    torch.optim.SGD([weight], lr=0.5, fused=True).step()


WRITES = {
    "foreach": lambda buffer, x: torch._foreach_add_([buffer], [x], alpha=0.5),
    "foreach, through .data": lambda buffer, x: torch._foreach_add_([buffer.data], [x], alpha=0.5),
    "fused": fused_step,
    "through .data": lambda buffer, x: buffer.data.add_(x, alpha=0.5),
}


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.average, self.still = nn.Buffer(torch.zeros(4)), nn.Buffer(torch.tensor([float("nan")]))

    def forward(self, x, write=None):
        if write:
            WRITES[write](self.average, x)
        return super().forward(x) + self.average


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("write", WRITES)
@on_ranks(2)
def test_a_write_to_a_buffer_is_returned_or_refused_whichever_kernel_makes_it(write, offload):
    shard_fn, x = ff.shard(Averaging(), offload=offload), torch.ones(4)
    old = shard_fn.init()
    _, new = ff.with_state(shard_fn)(old, x, write)
    with pytest.raises(RuntimeError, match="wrote to average, and a pure function"):
        shard_fn(old, x, write)
    assert (old["average"].tolist(), new["average"].tolist()) == ([0] * 4, [0.5] * 4)


@on_ranks(2)
def test_a_buffer_from_inference_mode_does_not_count_as_written():
    shard_fn = ff.shard(Averaging())
    params = shard_fn.init()
    with torch.inference_mode():
        changed = params | {"average": torch.ones(4)}
        torch.testing.assert_close(shard_fn(changed, torch.ones(4)), shard_fn(params, torch.ones(4)) + 1)


@on_ranks(2, device="cuda")
def test_a_write_whose_check_is_not_waited_for_is_reported_by_a_later_call():
    shard_fn, x = ff.shard(Averaging()), torch.ones(4)
    params = shard_fn.init()
    with mock.patch.object(torch.cuda.Event, "query", lambda event: False):  # The device is far behind the host.
        for write in (None, None, "fused"):
            shard_fn(params, x, write)
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="an earlier call wrote to a buffer"):
        shard_fn(params, x)
    with (
        mock.patch.object(torch.cuda.Event, "query", lambda event: False),
        pytest.raises(RuntimeError, match="the call wrote to average"),
    ):
        shard_fn(params, x, "fused")
    assert not params["average"].any()


@pytest.mark.parametrize("write", ["foreach", "fused"])
@on_ranks(2)
def test_jit_leaves_an_argument_that_is_not_donated(write):
    params, x = ff.shard(Averaging()).init(), torch.ones(4)
    step = ff.jit(lambda params: (WRITES[write](params["average"], x), params["average"][0] + 0)[1])
    assert [step(params).item() for _ in range(5)] == [0.5] * 5 and not params["average"].any()


MOVES = {
    "cpu": lambda tensor: tensor.cpu(),
    "to": lambda tensor: tensor.to("cpu", torch.float64).float(),
    "to a tensor's": lambda tensor: tensor.to(torch.ones(1, device="cpu")),
    "data": lambda tensor: tensor.data.cpu(),
}


@pytest.mark.parametrize("move", MOVES)
@on_ranks(1, 3, device="cuda")
def test_a_weight_that_moves_to_the_host_is_whole(move):
    model = build(Tower)
    want = {name: value.cpu() for name, value in model.state_dict().items()}
    params = ff.shard(model).init()
    ff.adopt(model)
    for tensors in (params, model.state_dict(), dict(model.named_parameters())):
        moved = {name: MOVES[move](tensor.detach()) for name, tensor in tensors.items()}
        torch.save(moved, file := io.BytesIO())
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), want)
        assert (moved["head.weight"].numpy() == want["head.weight"].numpy()).all()


@on_ranks(3, device="cuda")
def test_a_gradient_comes_back_from_the_host_and_an_offloaded_weight_moves_to_the_device():
    params = ff.shard(model := build(Tower)).init()
    grads = ff.grad(lambda params: params["head.bias"].cpu().sum() * rank())(params)
    assert grads["head.bias"].tolist() == [1] * 5
    torch.testing.assert_close(ff.shard(model, offload=True).init()["head.weight"].cuda(), model.head.weight.data)


@pytest.mark.sample(cuda=1)
@needs_stand_in
@pytest.mark.parametrize(("shape", "offload"), [((4,), False), ((2, 2), False), ((4,), True)])
@on_ranks(4, device="cuda")
def test_nccl_has_made_its_connections_before_the_first_call(shape, offload):
    import pretend_cuda

    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    shard_fns = [ff.shard(Tower(), mesh=mesh, offload=offload, compute_dtype=it) for it in (None, torch.bfloat16)]
    before = pretend_cuda.connections()
    for shard_fn in shard_fns:
        ff.clip_by_global_norm(ff.grad(shard_fn.method(squared))(shard_fn.init()), 1.0)
    assert pretend_cuda.connections() == before > 0


def on_a_pair_of_three(folder):
    place = {"rank": rank(), "world_size": world_size(), "device_id": torch.empty(0).device}
    dist.destroy_process_group()
    dist.init_process_group("nccl", f"file://{folder}/store", **place)
    pair = dist.new_group([0, 1])
    if rank() == 2:
        return time.sleep(1)
    params = ff.shard(model := build(Tower), mesh=DeviceMesh.from_group(pair, "cuda")).init()
    assert_same(ff.full_state_dict(params), model.state_dict(), 0)
    assert dist.group.WORLD.bound_device_id == place["device_id"]


@pytest.mark.parametrize("on", ONLY_CUDA)
def test_a_mesh_of_some_ranks_needs_no_others_though_the_group_has_a_device(tmp_path, on):
    with Pool(3, on) as pool:
        pool.run(on_a_pair_of_three, folder=tmp_path)
