"""Code that the user compiled, and that reaches handles or an adopted model."""

import pytest
import torch

import functional_fsdp as ff
from tests.harness.ranks import on_ranks
from tests.harness.reference import Program, Tower, assert_same, assert_trains_alike, average_gradients, batch, build


@pytest.mark.slow
@on_ranks(2)
def test_a_compiled_function_that_uses_weights():
    compiled = torch.compile(lambda block, x: block(x), backend="eager", dynamic=True)
    assert_trains_alike(lambda: Program(Tower(run=compiled)), by_grad=(True,))
    torch.compiler.reset()


@on_ranks(2)
def test_a_model_compiled_in_place_and_then_adopted():
    model, plain, x = build(Tower), build(Tower), batch()
    model.compile(backend="aot_eager")
    ff.adopt(model)
    for one in (model, plain):
        one(x).square().mean().backward()
    assert_same({name: weight.grad for name, weight in model.named_parameters()}, average_gradients(plain))
    torch.compiler.reset()


@on_ranks(2, device="cpu")
def test_a_compiled_optimizer_step_runs_as_it_is():
    model, plain, x = build(Tower), build(Tower), batch()
    ff.adopt(model)
    for one in (model, plain):
        one(x).square().mean().backward()
    average_gradients(plain)
    torch.compile(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9).step, backend="eager")()
    torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9).step()
    assert_same(model.state_dict(), plain.state_dict())
    torch.compiler.reset()
