"""Runs a test's body on real processes, which stay alive from test to test.

    @on_ranks(1, 2, 3)
    def test_something():
        ...  # runs on every rank, with a gloo group; one rank runs with no group at all

A test's arguments are pickled, so parametrize by names and numbers. `tmp_path` is the same on all ranks.
"""

import datetime
import functools
import gc
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

PATIENCE_S = 240
CONTEXT = multiprocessing.get_context("forkserver")
# Imported once, and not by every worker.
CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "functional_fsdp", "pytest", "transformers.models.llama.modeling_llama", "peft"]
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def on_ranks(*counts, cuda=False):
    def decorate(body):
        @functools.wraps(body)
        def test(ranks, **arguments):
            if (ranks, cuda) not in POOLS or not POOLS[ranks, cuda].workers:
                POOLS[ranks, cuda] = Pool(ranks, cuda)
            POOLS[ranks, cuda].run(body, **arguments)

        own = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature(
            [inspect.Parameter("ranks", inspect.Parameter.POSITIONAL_OR_KEYWORD), *own]
        )
        test = pytest.mark.parametrize("ranks", counts, ids=lambda count: f"{count}ranks")(test)
        return needs_gpu(test) if cuda else test

    return decorate


class Pool:
    """A test that ends ranks or their group makes a pool of its own, in a `with` block."""

    def __init__(self, ranks, cuda=False, init_method=None):
        self._folder = tempfile.TemporaryDirectory()
        self.workers, self._pipes = [], []
        for number in range(ranks):
            ours, theirs = CONTEXT.Pipe()
            arguments = number, ranks, cuda, init_method or f"file://{self._folder.name}/store", theirs
            self.workers.append(CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self.workers[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, body, may_die=(), **arguments):
        """Returns each rank's result. The ranks in `may_die` are not waited for."""
        for pipe in self._pipes:
            pipe.send((body.__module__, body.__name__, arguments))
        waiting = {pipe: number for number, pipe in enumerate(self._pipes) if number not in may_die}
        results, failures, deadline = {}, {}, time.monotonic() + PATIENCE_S
        while waiting and (ready := multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                try:
                    is_fine, value = pipe.recv()
                except EOFError:
                    is_fine, value = False, "the process died"
                (results if is_fine else failures)[waiting.pop(pipe)] = value
                deadline = deadline if is_fine else min(deadline, time.monotonic() + 1)
        failures |= dict.fromkeys(waiting.values(), "no answer")
        if failures:
            self.close()  # Its ranks may be out of step.
            pytest.fail("\n".join(f"---- rank {number}\n{text}" for number, text in failures.items()), pytrace=False)
        return results

    def close(self):
        for worker in self.workers:
            worker.kill()
        for worker, pipe in zip(self.workers, self._pipes, strict=False):
            worker.join()
            pipe.close()
        self.workers = []
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


POOLS = {}


def _serve(number, ranks, cuda, init_method, pipe):
    torch.set_num_threads(1)
    gc.freeze()  # A full collection would otherwise walk, and so copy, all that was imported.
    if hasattr(os, "SCHED_BATCH"):  # On few cores, gloo's thread otherwise preempts ours and spins on its lock.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ["LOCAL_RANK"] = str(number)
    if cuda:
        if ranks > torch.cuda.device_count():  # NCCL shares a GPU only between ranks of different hosts.
            os.environ |= {"NCCL_HOSTID": f"host{number}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        torch.cuda.set_device(number % torch.cuda.device_count())
        torch.set_default_device("cuda")
        torch.backends.cudnn.allow_tf32 = False
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if ranks > 1:
        timeout = datetime.timedelta(seconds=PATIENCE_S - 20)
        dist.init_process_group("nccl" if cuda else "gloo", init_method, timeout, ranks, number)
    while True:
        module, name, arguments = pipe.recv()
        try:
            body = inspect.unwrap(getattr(importlib.import_module(module), name))
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Model libraries warn of much. What this package causes is an error.
                warnings.filterwarnings("error", module=r"functional_fsdp\b")
                pipe.send((True, body(**arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
