"""The comparison that the other tests rely on notices a wrong tensor, however small, and lets rounding pass."""

import pytest
import torch
from torch import nn

from tests.harness.architectures import ARCHITECTURES
from tests.harness.ranks import on_ranks
from tests.harness.reference import WIDTH, Program, Tower, assert_same, rounding_noise, train_unsharded


def test_a_small_tensor_is_compared_at_its_own_scale():
    want = {"large": torch.ones(3), "small": torch.tensor([1e-9, 0, -1e-9])}
    assert_same(want | {"small": want["small"] + 1e-15}, want)
    for wrong in (torch.zeros(3), want["small"] * 1.001, want["small"] + torch.nan):
        with pytest.raises(AssertionError, match="small"):
            assert_same(want | {"small": wrong}, want)


def gradients_that_could_be_zeros(make):
    (_, want), *_ = train_unsharded(make)[0]
    noise, _ = rounding_noise(make)
    found = []
    for name, grad in want.items():
        try:
            assert_same(want | {name: torch.zeros_like(grad)}, want, noise=noise)
        except AssertionError:
            continue
        found.append(name)
    return found


@on_ranks(2)
def test_only_a_gradient_that_cancels_counts_as_noise():
    def biased_before_a_norm():
        return Program(Tower(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)), depth=1))

    assert gradients_that_could_be_zeros(biased_before_a_norm) == ["blocks.0.0.bias"]
    assert gradients_that_could_be_zeros(ARCHITECTURES["MambaForCausalLM"].program) == []
