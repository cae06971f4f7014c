"""The models that the check trains. Each one's `forward` takes what its `batch` makes, and returns the loss."""

import abc
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = tuple[Any, ...]
HEAD_WIDTH = 32


class Model(nn.Module, abc.ABC):
    """A model that makes its own batches."""

    @abc.abstractmethod
    def batch(self, seed: int) -> Batch:
        """The arguments of `forward`. They are made on the CPU, whose random numbers are the same on all hosts."""


def seeded(build: Callable[[], Model]) -> Model:
    """Builds a model on the CPU, with the same weights on every rank."""
    torch.manual_seed(0)
    with torch.device("cpu"):
        return build()


def batch_on(device: torch.device, model: Model, seed: int) -> Batch:
    with torch.device("cpu"):
        return tuple(part.to(device) if isinstance(part, Tensor) else part for part in model.batch(seed))


class TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norms[0](x)).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))  # type: ignore[no-any-return]


class Transformer(Model):
    """A language model whose head is tied to its embedding."""

    def __init__(self, width: int = 96, depth: int = 3, words: int = 701, tokens: tuple[int, int] = (2, 16)) -> None:
        super().__init__()
        self.tokens = tokens
        self.embedding = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(TransformerBlock(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, words, bias=False)
        self.embedding.weight = self.head.weight

    def batch(self, seed: int) -> Batch:
        sequences, length = self.tokens
        text = torch.randint(self.head.out_features, (sequences, length + 1), generator=_generator(seed))
        return text[:, :-1].contiguous(), text[:, 1:].flatten()

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), targets)


class Convolutions(Model):
    """An image classifier whose batch norms write to their buffers."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(self._block(channels, 87) for channels in (3, 87, 87)))
        self.head = nn.Linear(87, 5)

    def batch(self, seed: int) -> Batch:
        generator = _generator(seed)
        return torch.randn(4, 3, 4, 4, generator=generator), torch.randint(5, (4,), generator=generator)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.blocks(images).mean((2, 3))), labels)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.Tanh())


class VaryingPaths(Model):
    """A model that each batch takes its own path through. Its rows are a prime number, and one weight is a scalar."""

    WIDTH = 257

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(self.WIDTH, self.WIDTH) for _ in range(5))
        self.head = nn.Linear(self.WIDTH, 1)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def batch(self, seed: int) -> Batch:
        generator = _generator(seed)
        path = torch.randint(len(self.blocks), (2 + seed % 3,), generator=generator).tolist()
        return torch.randn(8, self.WIDTH, generator=generator), path

    def forward(self, x: Tensor, path: list[int]) -> Tensor:
        target = x[:, :1]
        for number in path:
            x = x + self.gain * self.blocks[number](x).tanh()
        return (self.head(x) - target).square().mean()  # type: ignore[no-any-return]


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
