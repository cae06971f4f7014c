"""`explain` with an example batch: against measured steps, and on what it cannot measure here."""

import copy
import random
import re

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional

from functional_fsdp._check.setting import is_stand_in
from tests.explain.runs import RUNS, convolutions, decoder, explain, mixtral, predicted_and_measured, text
from tests.harness.ranks import device, on_ranks, rank

HALF = {"compute_dtype": torch.bfloat16}
X, Y = torch.ones(32, 64), torch.arange(32) % 8


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 8))


@pytest.mark.sample(cpu=2)
@pytest.mark.parametrize("name", RUNS)
@on_ranks(3)
def test_the_peak_is_that_of_a_real_run(name):
    if device() == "cuda" and name == "grouped experts":
        name = "looped experts"  # The stand-in has no histogram of integers.
    predicted, first, steady = predicted_and_measured(name)
    assert rank() or predicted == pytest.approx(max(first, steady), rel=0.1), (predicted, first, steady)
    if rank() == 0 and (device() == "cpu" or is_stand_in(device())):  # They allocate nothing that it cannot see.
        assert predicted > 0.98 * max(first, steady)


def test_the_peak_is_less_than_the_sum_of_the_parts():
    said = explain(decoder(), batch=text())
    state = said.shards + said.optimizer
    assert state + said.activations <= said.memory < state + said.gradients + said.window + said.activations
    assert max(unit.nbytes for unit in said.units) < said.window < said.activations / 4


def test_a_gpu_saves_no_matrix_of_attention_unless_it_has_no_kernel():
    def growth(**options):
        short, long = (explain(decoder(), batch=text(1, length), **options) for length in (1024, 2048))
        return long.activations / short.activations, long.notes

    assert growth(**HALF) == (pytest.approx(2, rel=0.01), [])
    ratio, (note,) = growth()
    assert ratio > 3 and "float32 with grouped queries" in note


def test_padding_is_read_from_the_batch():
    dense, padded = (explain(decoder(), batch=text(2, 512, is_padded), **HALF) for is_padded in (False, True))
    assert padded.activations - dense.activations > 4 * (2 * 512 * 512 * 2)  # Each layer saves its mask.


def test_a_huge_batch_allocates_nothing():
    x = torch.empty(2**34, 64, device="meta")
    assert explain(mlp(), batch=x).activations > 2 * x.nbytes


def test_a_router_is_assumed_to_be_balanced():
    looped, grouped = (explain(mixtral(experts), batch=text(), **HALF) for experts in ("eager", "grouped_mm"))
    assert ["equal share" in note for note in looped.notes] == [True] and not grouped.notes
    assert looped.memory == pytest.approx(grouped.memory, rel=0.1)


def test_no_layer_is_dropped():
    some, none = (explain(decoder("OPT", ffn_dim=64, layerdrop=p), batch=text()) for p in (0.9, 0.0))
    assert some.memory == none.memory and "LayerDrop" in some.notes[0]


def test_a_loss_may_name_the_gpu_read_the_batch_and_use_outside_tensors():
    outside = torch.ones(2**16, 8)

    def loss(model, x, y):
        chosen = y.cuda() < torch.tensor([3], device="cuda").item()
        logits = model(x.to("cuda:0"))[chosen]
        assert logits.shape == (12, 8) and y[:3].tolist() == [0, 1, 2]
        return functional.cross_entropy(logits, y[chosen], weight=outside[0])

    assert explain(mlp(), batch=(X, Y), loss=loss).activations == pytest.approx(outside.nbytes, rel=0.05)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = convolutions()
        self.register_buffer("table", torch.ones(1), persistent=False)
        self.steps, self.seen, self.cache = torch.zeros(()), [], None
        self.generator = torch.Generator()

    def forward(self, x):
        self.steps += 1
        self.table.mul_(2)
        self.seen.append(x)
        self.cache = torch.rand_like(x)
        self.register_buffer("made", x.detach(), persistent=False)
        noise = random.random() + numpy.random.rand() + torch.rand(2, generator=self.generator).sum() + torch.randn(())
        return functional.dropout(self.inner(x)).sum() * noise


@pytest.mark.parametrize("fails", [False, True])
def test_it_leaves_the_model_and_the_generators_alone(fails):
    def generators():
        own = model.generator.get_state().tolist()
        return torch.get_rng_state().tolist(), own, random.getstate(), repr(numpy.random.get_state()[1:3])

    model = Stateful()
    weights, before, autocast = copy.deepcopy(model.state_dict()), generators(), torch.autocast.__init__
    options = {"batch": torch.ones(2, 3, 8, 8), "remat": True}
    if fails:
        with pytest.raises(ValueError, match="reads a value"):
            explain(model, loss=lambda model, x: model(x).item(), **options)
    else:
        assert explain(model, **options).activations > 0
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (model.steps, model.table, model.seen, model.cache) == (0, 1, [], None) and not hasattr(model, "made")
    assert generators() == before and all(weight.grad is None for weight in model.parameters())
    assert torch.autocast.__init__ is autocast
    x = torch.ones(2, device="meta", requires_grad=True)
    assert "Dropout" not in functional.dropout(x).grad_fn.name()


def under_autocast(model, x):
    with torch.autocast("cuda", torch.bfloat16):
        return model(x).sum()


OUTSIDE = nn.Parameter(torch.ones(8))
REFUSED = {
    "an item": (lambda model, x: model(x).sum() * model(x).max().item(), "reads a value.*test_activations.py:"),
    "a mask of results": (lambda model, x: (y := model(x))[y > 0].sum(), "reads a value"),
    "autocast": (under_autocast, "autocast.*compute_dtype"),
    "autocast from before": (torch.autocast("cpu")(lambda model, x: model(x).sum()), "autocast"),
    "a pointer": (lambda model, x: model(x).sum() * x.data_ptr(), "pointer"),
    "a trained outsider": (lambda model, x: (model(x) * OUTSIDE).sum(), "not the model's"),
    "no scalar": (lambda model, x: model(x), re.escape("scalar tensor, and returned a tensor of shape (32, 8)")),
    "no gradient": (lambda model, x: model(x).sum().detach(), "no trainable weight"),
    "other arguments": (lambda model, x, y: model(x).sum(), r"\*batch"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_counted_is_refused_with_its_cause(name):
    loss, cause = REFUSED[name]
    with pytest.raises(ValueError, match=cause):
        explain(mlp(), batch=X, loss=loss)
    assert OUTSIDE.grad is None


def test_a_quantised_base_is_counted_as_it_is_stored():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = mlp()
    whole = explain(model, batch=X)
    quantize_(model[0], Int8WeightOnlyConfig())
    said = explain(model, batch=X)
    assert said.shards < whole.shards / 2 and said.memory < whole.memory


def test_a_model_without_labels_is_refused():
    with pytest.raises(ValueError, match="Put labels in the batch"):
        explain(decoder(), batch={"input_ids": text()["input_ids"]})


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"batch": X.numpy()}, TypeError, "has no tensor"),
        ({"batch": X[:0]}, ValueError, "empty"),
        ({"loss": nn.MSELoss()}, TypeError, "function of the model"),
        ({"microbatches": 33}, ValueError, "only 32"),
        ({"microbatches": 2, "batch": (X, Y[:5])}, ValueError, "differ"),
        ({"capacity": 2**34, "batch": None}, ValueError, "capacity needs"),
        ({"capacity": 80}, ValueError, "in bytes"),
        ({"capacity": "80GB"}, ValueError, "number of bytes"),
        ({"capacity": "cuda:99"}, ValueError, "no such GPU"),
        ({"capacity": 2**34, "margin": 0.1}, ValueError, "margin is a number of bytes"),
        ({"margin": 0}, ValueError, "capacity="),
        ({"remat": "all"}, ValueError, "remat must be"),
        ({"offload": True, "device": "cpu"}, ValueError, "offload"),
    ],
)
def test_bad_input_names_its_cause(options, error, cause):
    with pytest.raises(error, match=cause):
        explain(mlp(), **{"batch": X} | options)
