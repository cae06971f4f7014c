"""An ordinary training loop, sharded by one added line.

python examples/existing_loop.py
torchrun --nproc-per-node 2 examples/existing_loop.py
"""

import os

import torch
from torch import nn

import functional_fsdp as ff

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

adopted = ff.adopt(model)  # The added line.

rank, device = int(os.environ.get("RANK", "0")), next(model.parameters()).device
torch.manual_seed(rank)  # Each rank has its own data.
for step in range(31):
    x = torch.randn(32, 8, device=device)
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and step % 10 == 0:
        print(f"step {step}: loss {loss:.3f}, gradient norm {norm:.3f}")

adopted.release()  # A plain model again, whole on every rank.
