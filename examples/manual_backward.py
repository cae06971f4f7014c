"""A training step that runs backward and the optimizer by hand, in its middle, and then goes on.

torchrun --nproc-per-node 2 examples/manual_backward.py
"""

import torch
from torch import nn

import functional_fsdp as ff


def training_step(shard_fn, optimizer, params, state, x, y):
    before = (shard_fn(params, x) - y).square().mean()
    before.backward()
    params, state = optimizer.step(params, None, state, donate=True)  # None: take each leaf's .grad.
    with torch.no_grad():
        after = (shard_fn(params, x) - y).square().mean()
    return params, state, ff.all_mean((before.detach(), after))


def main(steps=5):
    shard_fn = ff.shard(nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)))
    params = shard_fn.init()
    for leaf in params.trainable().values():
        leaf.requires_grad_()
    optimizer = ff.optimizer(torch.optim.SGD, lr=0.05)
    state, history = optimizer.init(params), []
    for _ in range(steps):
        x = torch.randn(32, 4, device=shard_fn.device)
        params, state, losses = training_step(shard_fn, optimizer, params, state, x, x.sum(1, keepdim=True))
        print("loss {:.3f} before the update, {:.3f} after".format(*losses))
        history.append(losses)
    return history


if __name__ == "__main__":
    main()
