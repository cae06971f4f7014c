"""Checkpoint wrappers go on after sharding, and the full state dict is saved from rank 0's CPU.

torchrun --nproc-per-node 2 examples/late_wrappers.py
"""

import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import functional_fsdp as ff


def make_model():
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))


def main():
    shard_fn = ff.shard(model := make_model())
    params, x = shard_fn.init(), torch.randn(4, 8)
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, nn.Linear))

    grads = ff.grad(lambda params: shard_fn(params, x.to(shard_fn.device)).square().mean())(params)
    params = params | {name: params[name] - grad for name, grad in grads.items()}
    out = shard_fn(params, x.to(shard_fn.device)).cpu()

    if state := ff.full_state_dict(params, rank0_only=True):
        with tempfile.TemporaryDirectory() as folder:
            torch.save(state, Path(folder, "model.pt"))
            for target in (model, make_model()):  # With the wrappers, and without.
                target.load_state_dict(torch.load(Path(folder, "model.pt")))
                torch.testing.assert_close(target(x), out)
        print(f"saved and loaded {list(state)}")
    return list(state)


if __name__ == "__main__":
    main()
