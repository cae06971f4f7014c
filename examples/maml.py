"""MAML on sharded weights: learns a start from which one gradient step fits a new sine wave.

python examples/maml.py
torchrun --nproc-per-node 2 examples/maml.py

A gradient of Params is a mean over ranks, so all ranks adapt to the same task, each on its own examples of it.
"""

import os
import random

import torch
from torch import nn

import functional_fsdp as ff

INNER_RATE = 0.05


def main(steps=60):
    rank = int(os.environ.get("RANK", "0"))
    shard_fn = ff.shard(nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)))
    params = shard_fn.init(donate=True)

    def loss(params, amplitude):
        x = 6 * torch.rand(64, 1, device=shard_fn.device) - 3
        return nn.functional.mse_loss(shard_fn(params, x), amplitude * x.sin())

    def adapted_loss(params, amplitude):
        grads = ff.grad(loss)(params, amplitude)
        return loss(ff.tree_map(lambda weight, grad: weight - INNER_RATE * grad, params, grads), amplitude)

    def on_new_tasks(params):
        return ff.all_mean(sum(adapted_loss(params, amplitude) for amplitude in (-1.5, 1.5)) / 2).item()

    optimizer = ff.optimizer(torch.optim.Adam, lr=1e-2)
    state, tasks = optimizer.init(params), random.Random(0)  # The same tasks on all ranks,
    torch.manual_seed(rank)  # and different examples.
    before = on_new_tasks(params)
    for _ in range(steps):
        amplitudes = [tasks.uniform(-2, -1), tasks.uniform(1, 2)]
        grads = ff.accumulate(ff.grad(adapted_loss))(params, amplitudes)
        params, state = optimizer.step(params, grads, state, donate=True)
    after = on_new_tasks(params)
    if rank == 0:
        print(f"loss on a new task after one step: {before:.3f} from a random start, {after:.3f} from the learnt one")
    return before, after


if __name__ == "__main__":
    main()
