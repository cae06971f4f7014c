"""The compute dtype is given as float32, alone or under autocast, and the export is float32.

torchrun --nproc-per-node 2 examples/float32_export.py
"""

import torch
from torch import nn

import functional_fsdp as ff


def loss(model, x, autocast):
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        return model(x).float().square().mean()


def main():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    shard_fn = ff.shard(model, compute_dtype=torch.float32)
    params, optimizer = shard_fn.init(), ff.optimizer(torch.optim.AdamW)
    state, exported = optimizer.init(params), []
    for autocast in (None, torch.float16, torch.bfloat16):
        grads = ff.grad(shard_fn.method(loss))(params, torch.randn(4, 8, device=shard_fn.device), autocast)
        params, state = optimizer.step(params, grads, state)
        model.load_state_dict(weights := ff.full_state_dict(params))
        exported.append({weight.dtype for weight in weights.values()})
        print(f"autocast {autocast}: exported {exported[-1]}")
    return exported


if __name__ == "__main__":
    main()
