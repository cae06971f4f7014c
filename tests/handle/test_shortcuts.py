"""The short routes for a linear layer and a norm's scale give the values and the strides that PyTorch gives."""

import itertools

import pytest
import torch
from torch import nn

import functional_fsdp as ff
from tests.harness.programs import Net
from tests.harness.ranks import on_ranks
from tests.harness.reference import assert_same

USES = {
    "weight_first": lambda net, x: net.scale * x,
    "weight_last": lambda net, x: torch.mul(x, net.scale),
    "matrix_broadcast": lambda net, x: x.unsqueeze(-2) * net.column,
    "both_broadcast": lambda net, x: net.column * x[..., None, :1],
    "scalar_weight": lambda net, x: x * net.gain,
    "edited_in_place": lambda net, x: (x * net.scale).add_(1),
    "linear": lambda net, x: net.layer(x).relu_(),
    "linear_without_bias": lambda net, x: nn.functional.linear(x, net.layer.weight),
}
INPUTS = [
    lambda: torch.randn(3, 5),
    lambda: torch.randn(5, 2, 3).permute(2, 1, 0),
    lambda: torch.randn(5).expand(2, 3, 5),
    lambda: torch.randn(0, 5),
]


def build(is_frozen):
    torch.manual_seed(0)
    weights = {"scale": torch.randn(5), "column": torch.randn(7, 1), "gain": torch.randn(())}
    net = Net(None, layer=nn.Linear(5, 7), **{name: nn.Parameter(value) for name, value in weights.items()})
    return net.requires_grad_(not is_frozen)


def observed(net, use, x):
    """The result with and without a graph, and its first and second derivatives."""
    with torch.no_grad():
        seen = {"without a graph": use(net, x)}
    seen["result"] = result = use(net, x)
    seen["strides"] = torch.tensor([*result.stride(), *seen["without a graph"].stride()])
    inputs = {name: tensor for name, tensor in [("x", x), *net.named_parameters()] if tensor.requires_grad}
    loss = result.sin().sum()
    for order in range(2 * bool(inputs)):
        grads = torch.autograd.grad(loss, list(inputs.values()), create_graph=not order, allow_unused=True)
        found = {f"{name} {order}": grad for name, grad in zip(inputs, grads, strict=True) if grad is not None}
        loss = sum(grad.square().sum() for grad in found.values())
        seen |= found
    return {name: value.detach() for name, value in seen.items()}


@pytest.mark.parametrize("name", USES)
@on_ranks(3)
def test_a_short_route_gives_what_pytorch_does(name):
    for is_frozen in False, True:
        shard_fn = ff.shard(build(is_frozen))
        params = shard_fn.init()
        params |= {key: leaf.detach().requires_grad_() for key, leaf in params.trainable().items()}
        for make, requires_grad in itertools.product(INPUTS, (True, False)):
            x = make().requires_grad_(requires_grad)
            want = observed(build(is_frozen), USES[name], x)
            got = shard_fn.method(observed)(params, USES[name], x)
            assert_same(got, want)
            if not name.startswith("linear"):  # Only a second derivative adds its terms in another order.
                assert all(torch.equal(got[key], want[key]) for key in want if not key.endswith("1"))
