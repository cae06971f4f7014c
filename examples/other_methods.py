"""Methods other than `forward`: a child's `forward_features`, trainable or frozen, and `generate`.

torchrun --nproc-per-node 2 examples/other_methods.py
"""

import torch
from torch import nn

import functional_fsdp as ff


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.position = nn.Embedding(10, 16), nn.Parameter(torch.randn(16))
        self.blocks = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))

    def forward_features(self, digits):
        return self.blocks(self.embedding(digits) + self.position)


class Counter(nn.Module):
    """Learns which digit comes next."""

    def __init__(self):
        super().__init__()
        self.backbone, self.head = Backbone(), nn.Linear(16, 10)

    def forward(self, digits):
        return self.head(self.backbone.forward_features(digits))

    def loss(self, digits):
        return nn.functional.cross_entropy(self(digits), (digits + 1) % 10)

    def generate(self, digit, count):
        return [int(digit := self(digit).argmax()) for _ in range(count)]


def main(steps=30):
    shard_fn = ff.shard(Counter())
    params, digits = shard_fn.init(), torch.arange(10, device=shard_fn.device)
    optimizer = ff.optimizer(torch.optim.Adam, lr=0.03)
    state = optimizer.init(params)
    for step in range(steps):
        if step == steps // 2:
            params = params.freeze("backbone")
        params, state = optimizer.step(params, ff.grad(shard_fn.method("loss"))(params, digits), state)
    features = shard_fn.method("backbone.forward_features")(params, digits)
    counted = shard_fn.method("generate")(params, digits[3], count=5)
    print(f"features {tuple(features.shape)}; after 3 come {counted}")
    return counted


if __name__ == "__main__":
    main()
