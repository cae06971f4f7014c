"""Under `keep`, a step sends only the weights that changed, and a write to any other is still seen."""

import copy
import functools
import math

import pytest
import torch
from torch import nn

import functional_fsdp as ff
from tests.harness.ranks import on_ranks, rank, world_size
from tests.harness.reference import assert_same, average_gradients, build, seed, used
from tests.layout import test_quantised

WIDE, DEPTH, RATE = 263, 6, 0.05  # The rows are uneven, and narrower blocks would be merged.
BASE = 4 * (WIDE * WIDE + WIDE)
BLOCK = BASE + 4 * 2 * WIDE
FROZEN = "1.base.weight"


class Adapted(nn.Module):
    """Most ranks have no row of `down`."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDE, WIDE).requires_grad_(False)
        self.down, self.up = nn.Linear(WIDE, 1, bias=False), nn.Linear(1, WIDE, bias=False)

    def forward(self, x):
        return x + (self.base(x) + self.up(self.down(x))).tanh()


def stack():
    return nn.Sequential(*(Adapted() for _ in range(DEPTH)), nn.Linear(WIDE, WIDE).requires_grad_(False))


def squared(model, path=range(DEPTH + 1)):
    x = torch.randn(2, WIDE)
    for index in path:
        x = model[index](x)
    return x.float().square().mean()


class Plain:
    """This and the next two train a model with SGD, each by its own front door."""

    def __init__(self, model):
        self.model = model

    def step(self, loss=squared):
        self.model.zero_grad()
        loss(self.model).backward()
        average_gradients(self.model)
        torch.optim.SGD(self.model.parameters(), RATE).step()

    def run(self, function):
        return function(self.model)

    def weight(self, name):
        return self.model.get_parameter(name)

    def load(self, name, value):
        self.model.load_state_dict({name: value}, strict=False)

    def set_trainable(self, name, is_trainable):
        self.weight(name).requires_grad_(is_trainable)

    def weights(self):
        return dict(self.model.named_parameters())


class Adopted(Plain):
    def __init__(self, model, **options):
        self.model, self.adopted = model, ff.adopt(model, **options)
        self.counters = self.adopted._adopter.shard_fn.counters

    def step(self, loss=squared):
        self.model.zero_grad()
        self.run(loss).backward()
        torch.optim.SGD(self.model.parameters(), RATE).step()

    def run(self, function):
        with self.adopted.call():
            return function(self.model)

    def weights(self):
        return self.adopted.params


class Functional:
    def __init__(self, model, donate=True, **options):
        self.shard_fn, self.optimizer = ff.shard(model, **options), ff.optimizer(torch.optim.SGD, lr=RATE)
        self.params, self.counters, self.donate = self.shard_fn.init(), self.shard_fn.counters, donate

    def step(self, loss=squared):
        grads, state = ff.grad(self.shard_fn.method(loss))(self.params), self.optimizer.init(self.params)
        self.params, _ = self.optimizer.step(self.params, grads, state, donate=self.donate)

    def run(self, function):
        result, self.params = ff.with_state(self.shard_fn.method(function))(self.params)
        return result

    def weight(self, name):
        return self.params[name]

    def load(self, name, value):
        self.params |= {name: value}

    def set_trainable(self, name, is_trainable):
        self.params = self.params.unfreeze(name) if is_trainable else self.params.freeze(name)

    def weights(self):
        return self.params


DOORS = {"shard": Functional, "adopt": Adopted}


def cost(trainer, run, settling=1):
    """The counters' growth in one run, after some others."""
    for _ in range(settling):
        run()
    before = trainer.counters()
    run()
    return trainer.counters() - before


def once(model, itemsize=4):
    """What a rank sends, at most, to gather the trainable weights or to average their gradients."""
    rows = (-(-len(w) // world_size()) * w[0].numel() for w in model.parameters() if w.requires_grad)
    return sum(rows) * itemsize * (world_size() - 1)


SETTINGS = {
    "plain": {},
    "same paths": {"same_paths": True},
    "bfloat16": {"compute_dtype": torch.bfloat16},
    "remat": {"remat": True},
    "offload": {"offload": True},
}


@pytest.mark.sample(cpu=2)
@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("setting", SETTINGS)
@on_ranks(3)
def test_a_step_and_an_evaluation_send_only_the_adapter(setting, door):
    options = SETTINGS[setting]
    most = 2 * once(build(stack), options.get("compute_dtype", torch.float32).itemsize)
    keeping, other = (DOORS[door](build(stack), keep=keep, **options) for keep in (math.inf, 0))

    def step_and_evaluate(trainer):
        seed(0)
        trainer.step()
        with torch.no_grad():
            trainer.run(squared)

    assert 0 < cost(keeping, lambda: step_and_evaluate(keeping)).bytes_sent <= most
    steady = cost(keeping, lambda: step_and_evaluate(keeping), settling=0)
    assert (steady.gathers, steady.negotiations) == (DEPTH, 0)
    assert cost(other, lambda: step_and_evaluate(other), settling=2).bytes_sent > DEPTH * BASE
    assert_same(keeping.weights(), ff.full_state_dict(other.weights()), tolerance=0)


@on_ranks(2)
def test_the_base_outlives_the_params_that_a_step_replaces():
    trainer = Functional(build(stack), donate=False, keep=math.inf)
    assert cost(trainer, trainer.step).bytes_sent <= 2 * once(build(stack))
    units = trainer.shard_fn._kept_units.cache._units
    assert sum(len(weights) for weights, _ in units.values()) == 2 * (DEPTH + 1)  # The old adapter has gone.
    del trainer.params
    assert not units


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("blocks", [5, 4, 1])
@on_ranks(2)
def test_a_budget_keeps_the_base_as_far_as_it_reaches(blocks):
    plain, trainer = Plain(build(stack)), Functional(build(stack), keep=blocks * BLOCK)
    for step in range(5):
        seed(step)
        plain.step()
        seed(step)
        steady = cost(trainer, trainer.step, settling=0)
    rest = DEPTH + 1 - max(0, blocks - 2)  # Two blocks' room is for those that do not stay.
    assert steady.negotiations == 0 and steady.bytes_sent < (2 * rest - 2 + 0.2) * BLOCK / 2
    assert sum(size for _, size in trainer.shard_fn._kept_units.cache._units.values()) <= max(2, blocks) * BLOCK
    assert_same(trainer.weights(), plain.weights())


def on_the_last_rank(trainer):
    if type(trainer) is Plain:
        trainer.weight(FROZEN)[-1].mul_(2)
    elif rank() == world_size() - 1:
        torch._foreach_mul_([trainer.weight(FROZEN).to_local().data[-1]], 2)


def merge(model):
    model[1].base.weight.data += model[1].up.weight @ model[1].down.weight


WRITES = {
    "on one rank": on_the_last_rank,
    "merged in a call": lambda trainer: trainer.run(merge),
    "unfrozen": lambda trainer: trainer.set_trainable(FROZEN, True),
    "loaded": lambda trainer: trainer.load(FROZEN, torch.eye(WIDE)),
    "in place": lambda trainer: trainer.weight(FROZEN).mul_(2),
    "through .data": lambda trainer: trainer.weight(FROZEN).data.mul_(2),
    "assigned": lambda trainer: setattr(trainer.weight(FROZEN), "data", trainer.weight(FROZEN) * 2),
    "an adapter frozen": lambda trainer: trainer.set_trainable("1.up.weight", False),
}


@pytest.mark.sample(cpu=4)
@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("write", WRITES)
@on_ranks(3)
def test_a_change_to_the_base_is_seen_and_sends_only_that_weight(write, door):
    plain, trainer = Plain(build(stack)), DOORS[door](build(stack), keep=math.inf)
    for step in range(4):
        for each in (plain, trainer) if step >= 2 else ():
            with torch.no_grad():
                WRITES[write](each)
        seed(step)
        plain.step()
        seed(step)
        sent = cost(trainer, trainer.step, settling=0).bytes_sent
    assert sent < 1.5 * BLOCK
    assert_same(trainer.weights(), plain.weights())


@on_ranks(2)
def test_a_write_on_one_rank_does_not_break_the_promise_of_same_paths():
    plain, trainer = Plain(build(stack)), Functional(build(stack), keep=math.inf, same_paths=True)
    for step in range(7):
        for each in plain, trainer:
            if step == 6:
                on_the_last_rank(each)
            seed(step)
            each.step()
    assert_same(trainer.weights(), plain.weights())


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("keep", [math.inf, 4 * BLOCK])
@on_ranks(3)
def test_ranks_that_keep_different_units(keep):
    plain, trainer = Plain(build(stack)), Functional(build(stack), keep=keep)
    for step in range(5):
        loss = functools.partial(squared, path=[(step + rank()) % DEPTH, 2 * rank(), DEPTH])
        for each in plain, trainer:
            seed(step)
            each.step(loss)
    assert_same(trainer.weights(), plain.weights())


@on_ranks(2)
def test_an_unseen_write_by_a_rank_that_has_not_kept_the_weight():
    model = build(stack)
    keeping, other = ff.shard(model, keep=math.inf), ff.shard(model)
    params, x = keeping.init(), torch.randn(WIDE)
    rows = params[FROZEN].to_local().data
    for _ in range(3):
        torch._foreach_mul_([rows] if rank() == 0 else [x], 2)
        got, want = (fn.method(lambda model: model[rank()](x))(params) for fn in (keeping, other))
        assert torch.equal(got, want)


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("keep", [math.inf, 5 * BLOCK])
@on_ranks(3)
def test_calls_on_other_adapters_and_another_base_are_alive_at_once(keep):
    def gradients(keep):
        shard_fn = ff.shard(build(stack), keep=keep)
        first, method = shard_fn.init(), shard_fn.method(squared)
        sets = [first | {name: 2 * first[name]} for name in ("0.up.weight", "2.up.weight", FROZEN)]
        for _ in range(2):
            seed(0)
            grads = ff.grad(lambda a, b: method(a) * method(b) * method(sets[2]) * method(a), (0, 1))(first, sets[1])
        leaves = {name: leaf.detach().requires_grad_() for name, leaf in sets[0].trainable().items()}
        loss = method(sets[0] | leaves)
        with torch.no_grad():  # These make the ranks drop what that call had inherited.
            method(sets[0] | leaves), method(sets[2])
        loss.backward()
        return [*map(used, grads), {name: leaf.grad.full_tensor() for name, leaf in leaves.items()}]

    for got, want in zip(gradients(keep), gradients(0), strict=True):
        assert_same(got, want, tolerance=0)


@on_ranks(2)
def test_a_weight_that_is_used_after_its_call():
    trainer, handles = Functional(build(stack), donate=False, keep=math.inf), []
    trainer.step()
    with torch.no_grad():
        trainer.run(lambda model: handles.append(model[1].base.weight))
        assert torch.equal(handles[0] + 0, trainer.weight(FROZEN).full_tensor())


@pytest.mark.slow
@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("kind", test_quantised.FAMILIES)
@on_ranks(2)
def test_a_quantised_base_is_sent_once(kind, door):
    plain, trainer = Plain(test_quantised.build(kind)), DOORS[door](test_quantised.build(kind), keep=math.inf)
    for step in range(3):
        seed(step)
        plain.step(test_quantised.squared)
        seed(step)
        sent = cost(trainer, lambda: trainer.step(test_quantised.squared), settling=0).bytes_sent
    assert sent <= 2 * once(plain.model)
    want = test_quantised.trained(plain.model)
    assert_same({name: trainer.weights()[name] for name in want}, want)


@pytest.mark.slow
@pytest.mark.parametrize("door", DOORS)
@on_ranks(2)
def test_pefts_all_linear_lora_with_generation_and_a_merge(door):
    import peft

    from tests.harness.architectures.of_transformers import transformer

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = build(lambda: peft.get_peft_model(transformer("LlamaForCausalLM", initializer_range=0.2), config))
    plain, trainer = Plain(copy.deepcopy(model)), DOORS[door](model, keep=math.inf)
    tokens = torch.arange(4, 10)[None] + rank()

    def step_and_generate(each):
        each.step(lambda model: model(input_ids=tokens, labels=tokens).loss)
        with torch.no_grad():
            return each.run(lambda model: model.generate(input_ids=tokens, max_new_tokens=2, min_new_tokens=2))

    def merge_and_go_on(model):
        model.merge_adapter()
        for module in model.modules():
            getattr(module, "merged_adapters", []).clear()

    for step in range(4):
        before = trainer.counters()
        for each in (plain, trainer) if step == 2 else ():
            with torch.no_grad():
                each.run(merge_and_go_on)
        assert torch.equal(step_and_generate(trainer), step_and_generate(plain))
        assert ((trainer.counters() - before).bytes_sent <= 2 * once(plain.model)) == (step in (1, 3))
    assert_same(trainer.weights(), plain.weights(), tolerance=1e-4)
