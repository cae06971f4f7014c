"""A rank that dies, stalls or leaves is named within seconds, wherever the others are waiting for it."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import functional_fsdp as ff
from tests.comm.test_faults import trapped
from tests.harness.ranks import (
    DEVICES,
    ONLY_CUDA,
    Pool,
    device,
    needs_stand_in,
    python,
    rank,
    sharing_a_gpu,
    world_size,
)
from tests.harness.reference import Program, Tower, assert_trains_alike, batch, squared

pytestmark = pytest.mark.every_case
ON_CUDA = pytest.mark.parametrize("on", ONLY_CUDA)


def until_lost(culprit, how, where):
    def spring(here):
        if here == where and rank() == culprit and steps:
            {
                "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "stalled": lambda: time.sleep(60),
                "in a barrier": dist.barrier,
                "finished": lambda: (dist.destroy_process_group(), time.sleep(60)),
            }[how]()

    shard_fn, steps = ff.shard(trapped(spring), timeout=2 if how == "stalled" else 100), []
    params = shard_fn.init()
    with pytest.raises(ff.RankLost) as caught:
        for step in range(3):
            spring("between")
            ff.grad(shard_fn.method(squared))(params)
            steps.append(step)
    with pytest.raises(ff.RankLost):
        ff.all_sum(1)
    return str(caught.value)


@pytest.mark.sample(cpu=1, cuda=0)
@pytest.mark.parametrize(
    ("how", "where", "words"),
    [
        ("killed", "backward", "rank 2 died or exited"),
        ("killed", "call", "rank 2 died or exited"),
        ("finished", "between", "rank 2 died or exited"),
        ("stalled", "call", "timed out after 2 s: rank 2 is at test_lost_ranks.py"),
        ("in a barrier", "between", "rank 2 is in torch.distributed's barrier at test_lost_ranks.py"),
    ],
)
@pytest.mark.parametrize("on", DEVICES)
def test_an_absent_rank_is_named(on, how, where, words):
    with Pool(4, on) as pool:
        messages = pool.run(until_lost, may_die=[2], culprit=2, how=how, where=where)
    if python(on):  # The stand-in's barrier waits in a file of its own.
        words = words.replace("barrier at test_lost_ranks.py", "barrier at")
    assert all(words in messages[survivor] for survivor in (0, 1, 3)), messages


def absent_from_a_steady_pass(how):
    ff.adopt(model := Tower(), timeout=100)
    with pytest.raises(ff.RankLost) as caught:
        for step in range(4):
            loss = squared(model)
            if step == 3 and rank() == 1:
                dist.barrier() if how == "in a barrier" else os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
        ff.all_sum(1)
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "words"), [("killed", "died or exited"), ("in a barrier", "is in torch.distributed")])
def test_a_rank_that_never_votes_is_named(how, words):
    with Pool(3) as pool:
        messages = pool.run(absent_from_a_steady_pass, may_die=[1], how=how)
    assert all(f"rank 1 {words}" in messages[survivor] for survivor in (0, 2)), messages


def slow_but_present():
    """Rank 1 is slow in a call. Then rank 0 is left waiting for data while rank 1 is already at a barrier."""
    shard_fn = ff.shard(Tower())
    params = shard_fn.init()
    shard_fn.method(lambda model: time.sleep(4 * rank()))(params)
    if rank() == 0:
        with params._world.watchdog:
            time.sleep(4)
    dist.barrier()
    return ff.all_sum(1).item()


@pytest.mark.slow
@pytest.mark.parametrize("on", DEVICES)
def test_a_slow_rank_is_not_taken_for_a_lost_one(on):
    with Pool(2, on) as pool:
        assert pool.run(slow_but_present) == {0: 2, 1: 2}


def in_a_second_group(folder):
    old = ff.shard(Tower()).init()
    place = {"rank": rank(), "world_size": world_size()}
    dist.destroy_process_group()
    dist.init_process_group("nccl" if device() == "cuda" else "gloo", f"file://{folder}/store", **place)
    assert_trains_alike(lambda: Program(Tower()), by_grad=(True,))
    with pytest.raises(ValueError, match="started again"):
        ff.shard(Tower())(old, batch())
    return ff.all_sum(1).item()


@pytest.mark.parametrize("on", DEVICES)
def test_the_process_group_can_be_started_again(tmp_path, on):
    with Pool(2, on) as pool:
        assert pool.run(in_a_second_group, folder=tmp_path) == {0: 2, 1: 2}


def as_rank_0_of_8():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    shard_fn = ff.shard(nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))))
    grads = ff.grad(lambda params: shard_fn(params, torch.ones(16)).sum())(shard_fn.init())
    return tuple(grads["0.weight"].to_local().shape)


def test_one_process_can_play_a_rank_of_many():
    with Pool(1) as pool:
        assert pool.run(as_rank_0_of_8) == {0: (2, 16)}


def test_the_rank_that_holds_the_store_is_named():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Pool(3, init_method=f"tcp://127.0.0.1:{port}") as pool:
        messages = pool.run(until_lost, may_die=[0], culprit=0, how="killed", where="call")
    assert all("rank 0 has died" in messages[survivor] for survivor in (1, 2)), messages


# ---- Stalls on the device


def with_a_cut_link(shape, jitted):
    """With replicas there are two communicators, and both get stuck."""
    import pretend_cuda

    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    shard_fn = ff.shard(Tower(), mesh=mesh, timeout=2)
    params, step = shard_fn.init(), ff.grad(shard_fn.method(squared))
    step = ff.jit(step) if jitted else step
    for _ in range(5):
        step(params)
    if rank() == 1:
        pretend_cuda.cut_link()
    start = time.monotonic()
    with pytest.raises(ff.RankLost, match="timed out after 2 s"):
        ff.full_state_dict(step(params))
    return time.monotonic() - start


@pytest.mark.sample(cuda=1)
@needs_stand_in
@ON_CUDA
@pytest.mark.parametrize(("shape", "jitted"), [((2,), False), ((2,), True), ((2, 2), False)])
def test_the_timeout_holds_for_a_stall_inside_nccl(on, shape, jitted):
    with Pool(2 ** len(shape), on) as pool:
        assert max(pool.run(with_a_cut_link, shape=shape, jitted=jitted).values()) < 30


def exporting_over_a_cut_link():
    import pretend_cuda

    params = ff.shard(nn.Linear(4, 4), timeout=1).init()
    pretend_cuda.cut_link()
    with pytest.raises(ff.RankLost, match="timed out"):
        ff.full_state_dict(params)


@pytest.mark.slow
@needs_stand_in
@ON_CUDA
def test_what_an_aborted_gather_leaves_is_not_exported(on):
    with Pool(2, on) as pool:
        pool.run(exporting_over_a_cut_link)


# ---- Scripts that end


def run_script(folder, on, body):
    """On two ranks, without a launcher that would end one when the other does. Returns each one's status and output."""
    script = folder / "script.py"
    start = f"""
        import sys, time, torch, torch.distributed as dist, functional_fsdp as ff
        shard_fn = ff.shard(torch.nn.Linear(4, 4), device="{on}", timeout=100)
        params, x = shard_fn.init(), torch.ones(4, device=shard_fn.device)
        shard_fn(params, x)
    """
    script.write_text(textwrap.dedent(start) + textwrap.dedent(body))
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    processes = []
    try:
        for number in range(2):
            own = {"RANK": str(number), "LOCAL_RANK": str(number), "WORLD_SIZE": "2"} | sharing_a_gpu(number, 2)
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            command = [sys.executable, *python(on), script]
            processes.append(subprocess.Popen(command, env=os.environ | shared | own, **options))
        outputs = [process.communicate(timeout=90)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


@pytest.mark.slow
@pytest.mark.parametrize("on", DEVICES)
@pytest.mark.parametrize("leave", ["sys.exit(3)", "raise SystemError"])
def test_a_rank_that_leaves_between_steps_is_named(tmp_path, on, leave):
    statuses, outputs = run_script(tmp_path, on, f"if dist.get_rank() == 1:\n    {leave}\nshard_fn(params, x)")
    assert statuses == [1, 3 if "exit" in leave else 1] and "RankLost: rank 1 died or exited" in outputs[0], outputs


@pytest.mark.slow
@ON_CUDA
@pytest.mark.parametrize("end", ["time.sleep(4 * dist.get_rank())", "dist.destroy_process_group()"])
def test_a_script_with_living_graphs_ends_quietly(tmp_path, on, end):
    body = f"""
        step = ff.jit(ff.grad(lambda params: shard_fn(params, x).sum()))
        for _ in range(5):
            step(params)
        {end}
    """
    statuses, outputs = run_script(tmp_path, on, body)
    assert statuses == [0, 0] and "Error" not in "".join(outputs), outputs


@pytest.mark.slow
@needs_stand_in
@ON_CUDA
@pytest.mark.parametrize("end", ["print(total.item())", "pass"])
def test_a_script_whose_last_collective_never_ends_fails(tmp_path, on, end):
    body = f"""
        ff.shard(torch.nn.Linear(4, 4), timeout=1)
        sys.modules["pretend_cuda"].cut_link()
        total = torch.ones((), device=shard_fn.device)
        params._world.transport.sum(total)
        {end}
    """
    statuses, outputs = run_script(tmp_path, on, body)
    assert statuses == [1, 1] and all("timed out after 1 s" in output for output in outputs), outputs
