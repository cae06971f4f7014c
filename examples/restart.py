"""A run that loses a rank comes back from its checkpoint, and ends at the weights of an unbroken run, bit for bit.

torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/restart.py out/restart --kill-at 7

`--kill-at` plays the failure. docs/guides/launching.md has the commands for several nodes.
"""

import argparse
import contextlib
import os
import signal
from pathlib import Path

import torch
from torch import nn

import functional_fsdp as ff

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def main(folder, steps=12, save_every=5, kill_at=None):
    torch.manual_seed(0)
    shard_fn = ff.shard(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 1)))
    device, params = shard_fn.device, shard_fn.init()
    optimizer = ff.optimizer(torch.optim.AdamW, lr=lambda step: 0.03 * (1 - step / steps))
    generators = torch.cuda if device.type == "cuda" else torch
    torch.manual_seed(RANK)

    def snapshot(step, params, opt_state):
        """All that the next step depends on. Here one generator makes both the batches and the dropout."""
        return {"step": step, "params": params, "opt": opt_state, "random": ff.PerRank(generators.get_rng_state())}

    def loss(params, x):
        return (shard_fn(params, x) - x.sum(1, keepdim=True)).square().mean()

    state = snapshot(0, params, optimizer.init(params))
    with contextlib.suppress(FileNotFoundError):  # The first attempt has no checkpoint.
        state = ff.load(folder / "last", state)
    first, params, opt_state = state["step"], state["params"], state["opt"]
    generators.set_rng_state(state["random"].value)
    if RANK == 0:
        print(f"starting at step {first}", flush=True)

    for step in range(first, steps):
        if step == kill_at and first == 0 and RANK == RANKS - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        grads = ff.grad(loss)(params, torch.randn(16, 8, device=device))
        params, opt_state = optimizer.step(params, grads, opt_state, donate=True)
        if (step + 1) % save_every == 0:
            ff.save(folder / "last", snapshot(step + 1, params, opt_state))
    ff.export(params, folder / "final.safetensors", progress=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoint and the final weights; all hosts must share it")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="the last rank kills itself there, unless resumed")
    main(**vars(parser.parse_args()))
