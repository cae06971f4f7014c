"""The plain unsharded model, trained as DDP would train it, and the comparison with it."""

import collections
import dataclasses
import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import functional_fsdp as ff
from tests.harness.ranks import rank, world_size

WIDTH, STEPS, RATE = 6, 3, 0.05
NOISE_MARGIN = 100  # One measurement of a rounding error may be far below the next.


def batch():
    return torch.randn(4, WIDTH)


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH))


class Tower(nn.Module):
    """Residual blocks and a head. `path` says which blocks run, and `run` how each one is called."""

    def __init__(self, block=mlp, depth=4, run=lambda block, x: block(x)):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 5)
        self.run = run

    def features(self, x, path=None):
        x = self.stem(x)
        for index in range(len(self.blocks)) if path is None else path:
            x = x + self.run(self.blocks[index], x)
        return x

    def forward(self, x, path=None):
        return self.head(self.features(x, path))


def squared(model, step=0):
    return model(batch()).square().mean()


@dataclasses.dataclass
class Program:
    """Ordinary PyTorch, which knows nothing of sharding."""

    model: nn.Module
    loss: Callable = squared  # Of the model and the step. The generator is seeded by rank and step.
    only_calls: bool = False  # The loss does nothing but call the model, so it can run outside a call too.
    late_change: Callable = lambda model: None  # Made after sharding.
    options: dict = dataclasses.field(default_factory=dict)  # For `shard`.
    tolerance: float = 1e-5


def with_options(make, **options):
    """The same program, with more options for `shard`."""

    def changed():
        program = make()
        return dataclasses.replace(program, options=program.options | options)

    return changed


def seed(step):
    torch.manual_seed(7919 * step + rank() + 1)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def shards(params):
    return {name: (leaf.to_local() if isinstance(leaf, DTensor) else leaf).clone() for name, leaf in params.items()}


def total(tensor):
    tensor = tensor.to_dense().resolve_conj().contiguous().clone()
    if world_size() > 1:
        dist.all_reduce(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
    return tensor


def average_gradients(model):
    """As DDP does: a gradient stays None only where no rank has one. Returns the gradients, by name."""
    weights = {name.replace("_checkpoint_wrapped_module.", ""): w for name, w in model.named_parameters()}
    used = total(torch.tensor([float(weight.grad is not None) for weight in weights.values()]))
    found = [weight for weight, count in zip(weights.values(), used.tolist(), strict=True) if count]
    for dtype in dict.fromkeys(weight.dtype for weight in found):
        alike = [weight for weight in found if weight.dtype == dtype]
        grads = [torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense() for weight in alike]
        means = total(torch.cat([grad.flatten() for grad in grads])) / world_size()
        for weight, mean in zip(alike, means.split([weight.numel() for weight in alike]), strict=True):
            weight.grad = torch.empty_like(weight).copy_(mean.view(weight.shape))
    return {name: weight.grad for name, weight in weights.items() if weight.grad is not None}


def used(grads):
    """The whole gradients, without those that are marked as unused."""
    wholes = ff.full_state_dict(grads)
    return {name: wholes[name] for name, grad in grads.items() if not grad._unused}


def size(tensor):
    """The largest finite magnitude in it."""
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.abs().nan_to_num(0, 0).max().item() if is_inexact and tensor.numel() else 0


def assert_same(got, want, tolerance=1e-5, noise=None):
    """For two mappings of tensors. Each is compared at its own scale, however large the others are.

    A tensor that is zero but for rounding, such as the gradient of a bias before a norm, has no scale of its own. So
    `noise` may give each name's rounding error, as `rounding_noise` measures it.
    """
    assert sorted(got) == sorted(want), sorted(set(got) ^ set(want))
    got = {name: whole(value).cpu() for name, value in got.items()}
    want = {name: value.detach().cpu() for name, value in want.items()}
    largest = max(map(size, want.values()), default=0)
    for name in want:
        floor = min(NOISE_MARGIN * noise.get(name, 0), tolerance * largest) if noise else 0
        atol = max(tolerance * size(want[name]), floor)
        torch.testing.assert_close({name: got[name]}, {name: want[name]}, rtol=10 * tolerance, atol=atol)


def build(make):
    torch.manual_seed(0)
    return make()


def train_unsharded(make):
    program, history = build(make), []
    program.late_change(program.model)
    for step in range(STEPS):
        seed(step)
        program.model.zero_grad()
        loss = program.loss(program.model, step)
        loss.backward()
        history.append((loss.detach(), average_gradients(program.model)))
        with torch.no_grad():
            for weight in program.model.parameters():
                if weight.grad is not None:
                    weight -= RATE * weight.grad
    return history, program.model.state_dict()


def rounding_noise(make):
    """How far rounding alone moves each gradient, and each trained weight, of the unsharded model.

    It trains twice, the second time from weights that are off in their last bit. That barely moves a true value, and
    draws afresh one that is only the error of a sum that cancels.
    """

    def nudged():
        program = make()
        generator = torch.Generator().manual_seed(0)
        for weight in program.model.parameters():
            if weight.is_floating_point():
                signs = torch.randint(-1, 2, weight.shape, generator=generator, device="cpu").to(weight)
                weight.data *= 1 + torch.finfo(weight.dtype).eps * signs
        return program

    (history, state), (other_history, other_state) = train_unsharded(make), train_unsharded(nudged)
    of_grads = collections.defaultdict(float)
    for (_, grads), (_, others) in zip(history, other_history, strict=True):
        for name in grads.keys() & others.keys():
            of_grads[name] = max(of_grads[name], size(grads[name] - others[name]))
    return of_grads, {name: size(value - other_state[name]) for name, value in state.items() if size(value)}


def assert_beyond_noise(compare, make):
    """Calls `compare(noise of gradients, noise of weights)`. Few programs need the noise, so it first tries without."""
    try:
        compare({}, {})
        is_same = True
    except AssertionError:
        is_same = False
    if total(torch.tensor(float(not is_same))):  # All ranks take part in measuring it.
        compare(*rounding_noise(make))


def train_sharded(make, inside, by_grad):
    """The loss runs `inside` one call or around several, and is differentiated `by_grad` or by `.backward()`."""
    program, history = build(make), []
    shard_fn = ff.shard(program.model, **program.options)
    params = shard_fn.init()
    program.late_change(program.model)
    with torch.no_grad():  # The model's own weights must never be used, so make it show if they are.
        for weight in program.model.parameters():
            weight.fill_(float("nan") if weight.is_floating_point() else 0)

    def loss(params, step):
        if inside:
            return ff.with_state(shard_fn.method(program.loss))(params, step)
        return program.loss(functools.partial(shard_fn, params), step), params

    for step in range(STEPS):
        seed(step)
        before = shards(params)
        if by_grad:
            (value, state), grads = ff.value_and_grad(loss, has_aux=True)(params, step)
            grads = {name: grad for name, grad in grads.items() if not grad._unused}
        else:
            leaves = {name: leaf.detach().requires_grad_() for name, leaf in params.trainable().items()}
            value, state = loss(params | leaves, step)
            value.backward()
            grads = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
        assert_same(shards(params), before, tolerance=0)
        params = state | {name: state[name].detach() - RATE * grad for name, grad in grads.items()}
        wholes = ff.full_state_dict(params.trainable() | grads)
        history.append((value.detach(), {name: wholes[name] for name in grads}))
    assert all(weight.grad is None and isinstance(weight, nn.Parameter) for weight in program.model.parameters())
    return history, ff.full_state_dict(params)


def assert_trains_alike(make, by_grad=(True, False)):
    """`make()` returns a Program. Compares each step's loss and gradients, and the exported weights."""
    program = build(make)
    want, want_state = train_unsharded(make)
    places = (True, False) if program.only_calls else (True,)
    runs = [train_sharded(make, inside, style) for inside in places for style in by_grad]

    def compare(of_grads, of_weights):
        for got, got_state in runs:
            for (loss, grads), (want_loss, want_grads) in zip(got, want, strict=True):
                assert_same({"loss": loss}, {"loss": want_loss}, 10 * program.tolerance)
                assert_same(grads, want_grads, program.tolerance, of_grads)
            if rank() == 0:  # Buffers may differ by rank, and the export has rank 0's.
                assert_same(got_state, want_state, program.tolerance, of_weights)

    assert_beyond_noise(compare, make)
