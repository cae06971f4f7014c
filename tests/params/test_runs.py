"""Neighbours in one buffer are taken as one tensor, and nothing else is."""

import torch
from torch.autograd import forward_ad

from functional_fsdp._params.runs import LONGEST_RUN, runs_of


def lengths(tensors):
    return [len(run.parts) for run in runs_of(tensors)]


def test_a_run_has_just_the_elements_of_its_parts():
    flat, other = torch.arange(40.0), torch.arange(40.0)
    tensors = [flat[2:8].view(2, 3), flat[8], flat[9:9], flat[9:12], flat[13:15], other[15:17], other[17:23:2]]
    tensors += [other[20:22], other[22:24].view(torch.int32), torch.eye(2).to_sparse()]
    assert lengths(tensors) == [4, 1, 1, 1, 1, 1, 1]
    doubled = [part for run in runs_of(tensors) for part in run.split(run.joined * 2)]
    torch.testing.assert_close(doubled, [tensor * 2 for tensor in tensors])


def test_large_tensors_and_those_with_a_derivative_stay_apart():
    assert lengths(torch.empty(3, LONGEST_RUN // 2, dtype=torch.uint8).unbind()) == [2, 1]
    parts = [part.detach() for part in torch.ones(2, 3)]
    assert lengths(parts) == [2]
    with forward_ad.dual_level():
        assert lengths(parts) == [1, 1]
    assert lengths([parts[0], parts[1].requires_grad_()]) == [1, 1]
