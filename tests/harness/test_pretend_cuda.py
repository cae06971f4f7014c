"""The stand-in notices what the other tests rely on it to notice, and its own kernels agree with the CPU's."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness.ranks import needs_stand_in, on_ranks, rank

pytestmark = [needs_stand_in, pytest.mark.every_case]


@on_ranks(1, device="cuda")
def test_faults_are_noticed():
    import pretend_cuda

    x, side = torch.ones(3), torch.cuda.Stream()
    assert torch.empty(3).isnan().all()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3, device="cpu")
    with torch.cuda.stream(side):
        y = x + 1
    with pytest.raises(RuntimeError, match="race: add on stream 0 does not wait"):
        y + 1
    del x
    torch.ones(3)
    assert len(pretend_cuda.take_early_frees()) == 1
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        y.tolist()
    torch.cuda.set_sync_debug_mode("default")


@on_ranks(1, device="cuda")
def test_backward_has_its_own_thread_and_list_kernels_leave_the_mark_of_sharing():
    x, threads = torch.ones(3, requires_grad=True), []
    (y := x * 2).register_hook(lambda _: threads.append(threading.get_ident()))
    y.sum().backward()
    assert threads != [threading.get_ident()]
    lazy = torch._lazy_clone(x.detach())
    torch._foreach_add_([lazy], 1)
    assert x.tolist() == [2] * 3


@on_ranks(2, device="cuda")
def test_a_wait_for_a_collective_holds_up_the_stream_and_not_the_host():
    backend, host = dist.group.WORLD._get_backend(torch.device("cuda")), dist.new_group(backend="gloo")
    x, event = torch.ones(2), torch.cuda.Event()
    if rank() == 1:
        dist.barrier(host)
    backend.allreduce([x]).wait()
    if rank() == 0:
        event.record()
        assert not event.query()
        dist.barrier(host)
    assert x.tolist() == [2, 2] and event.query()


@on_ranks(1, device="cuda")
def test_a_graph_runs_only_when_replayed_and_on_the_same_memory():
    x, graph = torch.ones(64), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.add_(1) + torch.rand(64)
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            y.sum().item()
    assert x[0] == 1 and y.isnan().all()
    torch.manual_seed(1)
    graph.replay()
    torch.manual_seed(1)
    assert x[0] == 2 and torch.equal(y, 2 + torch.rand(64))
    del x
    with pytest.raises(RuntimeError, match="memory that has been freed"):
        graph.replay()


def results(module, x):
    x = x.clone().requires_grad_()
    out = module(x)
    out = out[0] if isinstance(out, tuple) else out
    grads = torch.autograd.grad(out.sin().sum(), [x, *module.parameters()])
    return [tensor.cpu() for tensor in (out, *grads, *module.buffers())]


@pytest.mark.parametrize("cls", ["LSTM", "GRU"])
@on_ranks(1, device="cuda")
def test_fused_cells(cls):
    module, x = getattr(nn, cls)(3, 4), torch.randn(5, 2, 3)
    got = results(module, x)
    with torch.device("cpu"):
        torch.testing.assert_close(got, results(copy.deepcopy(module).cpu(), x.cpu()))


@on_ranks(2, device="cuda")
def test_sync_batch_norm():
    x, mine = torch.randn(7, 3, 2), slice(3) if rank() else slice(3, 7)
    out, of_x, of_weight, of_bias, *buffers = results(nn.SyncBatchNorm(3), x[mine])
    want = results(nn.BatchNorm1d(3), x)
    dist.all_reduce(of_weights := torch.stack([of_weight, of_bias]).cuda())
    torch.testing.assert_close([out, of_x, *of_weights.cpu(), *buffers], [want[0][mine], want[1][mine], *want[2:]])
