"""One rank runs out of memory. Every rank gets the error, so all can retry with smaller micro-batches.

torchrun --nproc-per-node 2 examples/retry_after_oom.py
"""

import os

import torch
from torch import nn

import functional_fsdp as ff


class Cramped(nn.Module):
    """Plays a GPU that has room for 8 rows on rank 0, so that the example runs anywhere."""

    def forward(self, x):
        if len(x) > 8 and os.environ.get("RANK", "0") == "0":
            raise torch.OutOfMemoryError(f"no room for {len(x)} rows")
        return x


def main():
    shard_fn = ff.shard(nn.Sequential(nn.Linear(4, 16), Cramped(), nn.Linear(16, 1)))
    params, batch = shard_fn.init(), torch.randn(32, 4, device=shard_fn.device)
    gradients = ff.accumulate(ff.value_and_grad(lambda params, x: shard_fn(params, x).square().mean()))
    for size in (32, 16, 8, 4):
        try:
            loss, grads = gradients(params, batch.split(size))
        except torch.OutOfMemoryError as error:
            print(f"micro-batches of {size}: {error}")
        else:
            print(f"micro-batches of {size}: loss {loss:.3f}, gradient norm {ff.global_norm(grads):.3f}")
            return size


if __name__ == "__main__":
    main()
