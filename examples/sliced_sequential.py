"""A diffusion UNet that calls slices of a Sequential apart, and has its own checkpoint function.

torchrun --nproc-per-node 2 examples/sliced_sequential.py
"""

import torch
from einops import rearrange, repeat
from torch import nn

import functional_fsdp as ff


class Checkpoint(torch.autograd.Function):
    """Takes the inputs and then the block's parameters, and runs the block again in backward."""

    @staticmethod
    def forward(ctx, run, image, time, *weights):
        ctx.run, ctx.inputs, ctx.weights = run, (image, time), weights
        return run(image, time)

    @staticmethod
    def backward(ctx, grad):
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.inputs]
        with torch.enable_grad():
            out = ctx.run(*inputs)
        return None, *torch.autograd.grad(out, [*inputs, *ctx.weights], grad)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.film = nn.Linear(width, 2 * width)
        self.layers = nn.Sequential(nn.GroupNorm(2, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))

    def modulated(self, image, time):
        gain, bias = rearrange(self.film(time), "b (pair c) -> pair b c 1 1", pair=2)
        return image + self.layers[1:](self.layers[0](image) * (1 + gain) + bias)

    def forward(self, image, time):
        return Checkpoint.apply(self.modulated, image, time, *self.parameters())


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.time, self.first, self.last = nn.Linear(1, width), nn.Conv2d(1, width, 1), nn.Conv2d(width, 1, 1)
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))

    def forward(self, image, time):
        time = self.time(time).tanh()
        skip = self.blocks[0](self.first(image), time)
        small = self.blocks[1](nn.functional.avg_pool2d(skip, 2), time)
        return self.last(self.blocks[2](skip + repeat(small, "b c h w -> b c (h 2) (w 2)"), time))


def denoising_loss(model, device="cpu"):
    noise, time = torch.randn(8, 1, 8, 8, device=device), torch.rand(8, 1, device=device)
    return (model(0.5 + rearrange(time, "b 1 -> b 1 1 1") * noise, time) - noise).square().mean()


def main(steps=20):
    shard_fn = ff.shard(UNet())
    params = shard_fn.init(donate=True)
    optimizer = ff.optimizer(torch.optim.Adam, lr=0.02)
    state, losses = optimizer.init(params), []
    for _ in range(steps):
        loss, grads = ff.value_and_grad(shard_fn.method(denoising_loss))(params, shard_fn.device)
        params, state = optimizer.step(params, grads, state, donate=True)
        losses.append(ff.all_mean(loss).item())
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
