"""A diffusion model of points on a ring. Its weight average is a second Params, which the same `shard_fn` samples.

python examples/diffusion_ema.py
torchrun --nproc-per-node 2 examples/diffusion_ema.py
"""

import math
import os

import torch
from torch import nn

import functional_fsdp as ff

RADIUS = 3.0


class Denoiser(nn.Module):
    """With `noisy = cos(angle) * clean + sin(angle) * noise`, it predicts the derivative by the angle."""

    def __init__(self, width=64):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 2)
        )

    def forward(self, noisy, angle):
        return self.layers(torch.cat([noisy, angle], 1))

    def sample(self, x, steps=16):
        """DDIM, from pure noise."""
        turn = math.pi / 2 / steps
        for step in range(steps, 0, -1):
            x = math.cos(turn) * x - math.sin(turn) * self(x, torch.full_like(x[:, :1], step * turn))
        return x


def main(steps=200):
    rank = int(os.environ.get("RANK", "0"))
    shard_fn = ff.shard(Denoiser())
    params = shard_fn.init(donate=True)
    average = params.copy()

    def loss(params, clean):
        noise, angle = torch.randn_like(clean), torch.rand_like(clean[:, :1]) * math.pi / 2
        noisy = angle.cos() * clean + angle.sin() * noise
        return nn.functional.mse_loss(shard_fn(params, noisy, angle), angle.cos() * noise - angle.sin() * clean)

    def distance_from_ring(params):
        samples = shard_fn.method("sample")(params, torch.randn(512, 2, device=shard_fn.device))
        return ff.all_mean((samples.norm(dim=1) - RADIUS).abs().mean()).item()

    optimizer = ff.optimizer(torch.optim.AdamW, lr=2e-2)
    state = optimizer.init(params)
    torch.manual_seed(rank)  # Each rank has its own data.
    distances = {"untrained": distance_from_ring(params)}
    for step in range(steps):
        clean = RADIUS * nn.functional.normalize(torch.randn(256, 2, device=shard_fn.device))
        params, state = optimizer.step(params, ff.grad(loss)(params, clean), state, donate=True)
        average = ff.moving_average(average, params, min(0.99, (1 + step) / (10 + step)), donate=True)
    distances |= {"last": distance_from_ring(params), "averaged": distance_from_ring(average)}
    for name, distance in distances.items() if rank == 0 else ():
        print(f"samples of the {name} weights are {distance:.2f} from the ring")
    return distances


if __name__ == "__main__":
    main()
