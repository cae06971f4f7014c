"""What a row of the table is."""

import dataclasses
import functools
import random
from collections.abc import Callable

import numpy as np
import torch

from tests.harness.reference import Program

VOCAB, WIDE, INNER, HEADS, SIDE = 61, 16, 24, 2, 16
IMAGE = VOCAB - 1  # The token that stands for a patch.
BOTH, NON_REENTRANT, NEITHER = ("non_reentrant", "reentrant"), ("non_reentrant",), ()


def own_loss(out):
    """The model's loss if it has one, or else the distance of its first output from noise."""
    if getattr(out, "loss", None) is not None:
        return out.loss.mean()
    return from_noise(out[0])


def from_noise(*outputs):
    return sum((out.float() - torch.randn(out.shape)).square().mean() for out in outputs)


@dataclasses.dataclass
class Architecture:
    family: str
    build: Callable
    inputs: Callable  # Draws the model's keyword arguments.
    loss: Callable = own_loss  # Of the model's output.
    checkpoints: tuple = BOTH  # The kinds of activation checkpointing that the unsharded model trains with.

    def model(self, checkpoint=None):
        _seed_the_other_generators()
        with torch.device("cpu"):  # Some draw their weights from a generator on the CPU.
            model = self.build().train()
        model.to(torch.get_default_device())
        with torch.no_grad():  # A weight that starts at zero would hide the gradients behind it.
            for weight in model.parameters():
                if weight.requires_grad:
                    weight += 0.03 * torch.randn_like(weight)
        if checkpoint:
            _enable_checkpointing(model, use_reentrant=checkpoint == "reentrant")
        return model

    def draw(self):
        _seed_the_other_generators()
        return self.inputs()

    def program(self, checkpoint=None):
        return Program(self.model(checkpoint), lambda model, step: self.loss(model(**self.draw())))


def _seed_the_other_generators():
    seed = int(torch.randint(2**31, ()))
    random.seed(seed)
    np.random.seed(seed)


def _enable_checkpointing(model, **options):
    if hasattr(model, "gradient_checkpointing_enable"):
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
    else:
        model.enable_gradient_checkpointing(functools.partial(torch.utils.checkpoint.checkpoint, **options))


ARCHITECTURES = {}


def rows(family, build, usual_inputs=None):
    def row(name, inputs=usual_inputs, *, loss=own_loss, checkpoints=BOTH, **settings):
        assert name not in ARCHITECTURES
        make = functools.partial(build, name, **settings)
        ARCHITECTURES[name] = Architecture(family, make, inputs, loss, checkpoints)

    return row
