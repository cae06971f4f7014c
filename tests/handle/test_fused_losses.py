"""Losses that take the head's weight and never build the whole logits, against the unsharded model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functional_fsdp as ff
from benchmarks.meters import peak_bytes
from tests.harness.ranks import on_ranks, rank
from tests.harness.reference import assert_same, average_gradients, seed, used

WORDS, WIDTH, CHUNK = 37, 16, 4


def from_pytorch(hidden, weight, bias, labels, chunk=CHUNK):
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=chunk)
    return F.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, options=options)


class GradientsInForward(torch.autograd.Function):
    """Uses the weight as Liger's cross-entropy does, whose own kernels need Triton, and only ever get new tensors."""

    @staticmethod
    def forward(ctx, hidden, weight, bias, labels):
        of_hidden = torch.zeros_like(hidden)
        of_weight = torch.zeros_like(weight, dtype=torch.float32) if weight.requires_grad else None
        of_bias = torch.zeros_like(bias)
        loss = torch.zeros((), dtype=torch.float32, device=hidden.device)
        for start in range(0, len(hidden), CHUNK):
            rows = slice(start, start + CHUNK)
            logits = hidden.new_empty(len(hidden[rows]), weight.shape[0])
            torch.mm(hidden[rows], weight.t(), out=logits)
            logits = (logits + bias).float()
            loss += F.cross_entropy(logits, labels[rows], reduction="sum") / len(hidden)
            of_logits = ((logits.softmax(1) - F.one_hot(labels[rows], weight.shape[0])) / len(hidden)).to(hidden.dtype)
            torch.mm(of_logits, weight, out=of_hidden[rows])
            of_bias += of_logits.sum(0)
            if of_weight is not None:
                of_weight += of_logits.t() @ hidden[rows]
        ctx.save_for_backward(of_hidden, None if of_weight is None else of_weight.to(weight.dtype), of_bias)
        return loss

    @staticmethod
    def backward(ctx, grad):
        return *(None if saved is None else saved * grad for saved in ctx.saved_tensors), None


class GradientsByTransform(GradientsInForward):
    """As Liger's losses for DPO and GRPO do: `torch.func` differentiates each chunk by the weight."""

    @staticmethod
    def forward(ctx, hidden, weight, bias, labels):
        def of_chunk(hidden, weight, bias, targets):
            return F.cross_entropy((hidden @ weight.t() + bias).float(), targets, reduction="sum") / len(labels)

        of_hidden, of_weight, of_bias, loss = [], torch.zeros_like(weight), torch.zeros_like(bias), 0
        for rows, targets in zip(hidden.split(CHUNK), labels.split(CHUNK), strict=True):
            grads, value = torch.func.grad_and_value(of_chunk, argnums=(0, 1, 2))(rows, weight, bias, targets)
            of_hidden.append(grads[0]), of_weight.add_(grads[1]), of_bias.add_(grads[2])
            loss = loss + value
        ctx.save_for_backward(torch.cat(of_hidden), of_weight, of_bias)
        return loss


class GradientsInBackward(torch.autograd.Function):
    """As Liger's does without a reduction: it saves the weight, detached."""

    @staticmethod
    def forward(ctx, hidden, weight, bias, labels):
        ctx.save_for_backward(hidden.detach(), weight.detach(), bias.detach(), labels)
        return F.cross_entropy((hidden @ weight.t() + bias).float(), labels)

    @staticmethod
    def backward(ctx, grad):
        hidden, weight, bias, labels = ctx.saved_tensors
        logits = (hidden @ weight.t() + bias).float()
        of_logits = (grad * (logits.softmax(1) - F.one_hot(labels, len(weight))) / len(hidden)).to(hidden.dtype)
        of_weight = torch.zeros_like(weight).add_(of_logits.t() @ hidden)
        return of_logits @ weight, of_weight, of_logits.sum(0), None


needs_it = pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="PyTorch has it from 2.13")
LOSSES = {
    "pytorch": from_pytorch,
    "in forward": GradientsInForward.apply,
    "by transform": GradientsByTransform.apply,
    "in backward": GradientsInBackward.apply,
}
NAMES = [pytest.param(name, marks=[needs_it] * (name == "pytorch")) for name in LOSSES]


class Model(nn.Module):
    def __init__(self, loss, head, words=WORDS):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(words, WIDTH)
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.head = nn.Linear(WIDTH, words)
        self.head.weight = self.embedding.weight if head == "tied" else self.head.weight.requires_grad_(head == "own")
        self.loss = loss

    def forward(self, tokens, labels=None):
        hidden = self.body(self.embedding(tokens))
        return hidden if labels is None else self.loss(hidden, self.head.weight, self.head.bias, labels)


def batch():
    """The ranks have different numbers of chunks."""
    return torch.randint(WORDS, (2, 6 + CHUNK * rank()))


def inside(model):
    return 3 * model(*batch())


def outside(model):
    """As a Trainer's `compute_loss` does, after the model has returned."""
    tokens, labels = batch()
    return 3 * model.loss(model(tokens), model.head.weight, model.head.bias, labels)


def reference(model, dtype):
    plain = copy.deepcopy(model).to(dtype)
    seed(0)
    (loss := inside(plain)).backward()
    return {"loss": loss.float()} | average_gradients(plain.float())


def grads_of(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("name", NAMES)
@on_ranks(3)
def test_loss_and_gradients(name):
    for head, dtype in [("own", None), ("tied", None), ("frozen", None), ("tied", torch.bfloat16)]:
        model, tolerance = Model(LOSSES[name], head), 1e-2 if dtype else 1e-5
        want = reference(model, dtype)
        shard_fn = ff.shard(model, compute_dtype=dtype)
        seed(0)
        loss, grads = ff.value_and_grad(shard_fn.method(inside))(shard_fn.init())
        assert_same({"loss": loss.float()} | used(grads), want, tolerance)
        adopted = ff.adopt(model, compute_dtype=dtype)

        def in_a_call(model, adopted=adopted):
            with adopted.call():
                return outside(model)

        for run in (inside, in_a_call, *[outside] * (dtype is None)):
            seed(0)
            model.zero_grad()
            (loss := run(model)).backward()
            assert_same({"loss": loss.float()} | grads_of(model), want, tolerance)


@needs_it
@on_ranks(2, device="cpu")
def test_the_logits_are_never_whole():
    words, tokens = 2048, torch.randint(2048, (2, 1024))
    ff.adopt(model := Model(lambda *args: from_pytorch(*args, chunk=32), "tied", words))
    assert peak_bytes(lambda: model(*tokens).backward(), torch.device("cpu")) < 4 * words * 1024 / 4
