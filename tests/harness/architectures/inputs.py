"""Random batches, as a model's keyword arguments."""

import torch

from .table import IMAGE, SIDE, VOCAB


def ids(length=8, high=VOCAB - 5):
    return torch.randint(4, high, (2, length))


def tokens():
    return {"input_ids": ids()}


def text():
    given = ids()
    return {"input_ids": given, "labels": given}


def causal():
    return text() | {"use_cache": False}


def translation():
    return {"input_ids": ids(), "labels": ids(5), "use_cache": False}


def pixels(side=SIDE, count=2):
    return {"pixel_values": torch.randn(count, 3, side, side)}


def classes(side=SIDE, count=2):
    return pixels(side, count) | {"labels": torch.randint(2, (count,))}


def segments(side=32):
    return pixels(side) | {"labels": torch.randint(2, (2, side, side))}


def boxes(side=64):
    found = [{"class_labels": torch.randint(2, (2,)), "boxes": torch.rand(2, 4) / 2 + 0.2} for _ in range(2)]
    return pixels(side) | {"labels": found}


def speech():
    return {"input_values": torch.randn(2, 200), "labels": ids(3)}


def waveform():
    return {"input_values": torch.randn(2, 1, 64)}


def pairs():
    return tokens() | pixels() | {"return_loss": True}


def illustrated(patches, image=None):
    """Text whose first tokens stand for an image."""
    given = causal()
    given["input_ids"] = torch.cat([torch.full((2, patches), IMAGE), given["input_ids"]], 1)
    given["labels"] = torch.cat([torch.full((2, patches), -100), given["labels"]], 1)
    return given | (image or pixels())


def noise(**shapes):
    return {name: torch.randn(2, *shape) for name, shape in shapes.items()}


def denoising(**shapes):
    return lambda: noise(**shapes) | {"timestep": torch.randint(1, 50, (2,))}


def plus(inputs, **more):
    return lambda: inputs() | {name: value() if callable(value) else value for name, value in more.items()}
