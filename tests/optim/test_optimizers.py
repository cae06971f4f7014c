"""`optimizer` against the same `torch.optim` class on the unsharded model."""

import collections
import copy

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import functional_fsdp as ff
from tests.harness.ranks import device, on_ranks, rank, world_size
from tests.harness.reference import Tower, assert_same, average_gradients, batch, seed, shards, total

CLASSES = sorted(
    name
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer) and cls is not torch.optim.Optimizer
)
REFUSED = {"LBFGS": "all weights as one vector", "SparseAdam": "sparse gradients"}


def assortment():
    """Weights of every rank, a scalar, and some with too few rows to go round."""
    torch.manual_seed(0)
    shapes = [(7, 5), (1, 4), (4, 1), (9, 3), (5,), (1,), (), (4, 2, 3)]
    return nn.ParameterDict({f"w{at}": torch.randn(shape) for at, shape in enumerate(shapes)})


def whole_gradients(model, step):
    torch.manual_seed(step)
    return {name: torch.randn_like(weight) for name, weight in model.named_parameters()}


def assert_steps_alike(optimizer, make_plain, steps=4, size=1):
    """Steps with and without donation, in turn. One weight has no gradient on one step."""
    model = assortment()
    params = ff.shard(model).init()
    state, plain = optimizer.init(params), make_plain(model)
    for step in range(steps):
        grads = {name: size * grad for name, grad in whole_gradients(model, step).items()}
        grads |= {"w0": None} if step == 1 else {}
        params, state = optimizer.step(params, grads, state, donate=bool(step % 2))
        for name, weight in model.named_parameters():
            weight.grad = grads[name]
        for one in plain:
            one.step()
    assert_same(ff.full_state_dict(params), model.state_dict())
    return state


class Lion(torch.optim.Optimizer):
    """An optimizer that the package has never heard of."""

    def __init__(self, params, lr=1e-2, betas=(0.9, 0.99)):
        super().__init__(params, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight -= group["lr"] * self.direction(weight.grad.lerp(momentum, group["betas"][0]))
                momentum.lerp_(weight.grad, 1 - group["betas"][1])

    def direction(self, blend):
        return blend.sign()


class Normalized(Lion):
    def direction(self, blend):
        return blend / blend.norm()


class ClipsAboveAThreshold(Lion):
    """Its look at the whole tensor changes nothing until a gradient is huge."""

    def direction(self, blend):
        return blend / (blend.norm() / 1e6).clamp(min=1.0)


class TrustRatio(Lion):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.data -= weight.grad * weight.data.norm() / weight.grad.norm() / 100


class NormalizesVectors(Lion):
    def direction(self, blend):
        return blend / blend.norm() if blend.ndim == 1 else blend


class CountsInItsGroup(Lion):
    """The count goes on while a weight has no gradient."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            group["lr"] = 0.1 / group["step"]
        super().step()


class Noisy(Lion):
    def direction(self, blend):
        return blend + torch.randn_like(blend)


class CountsOnItself(Lion):
    steps = 0

    def direction(self, blend):
        self.steps += 1
        return blend / self.steps


class ClipsAllTogether(Lion):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()

    def direction(self, blend):
        return blend


class AdaptsToAll(Lion):
    """Its rate is far too small to show in a short trial, and grows with what all weights have seen."""

    def step(self, closure=None):
        group = self.param_groups[0]
        group["lr"] = max(1e-9, 1e-16 * sum(weight.grad.abs().sum().item() for weight in group["params"]))
        super().step()


class NeedsALoss(Lion):
    def step(self, closure=None):
        closure()


class NormalizesLate(Lion):
    def step(self, closure=None):
        self.param_groups[0]["step"] = self.param_groups[0].get("step", 0) + 1
        super().step()

    def direction(self, blend):
        return blend / blend.norm() if self.param_groups[0]["step"] % 1000 == 0 else blend


class Remembers(Lion):
    """Its state is nested, under a key that is no string, and narrow for a large weight."""

    @torch.no_grad()
    def step(self, closure=None):
        for weight in (weight for weight in self.param_groups[0]["params"] if weight.grad is not None):
            state = self.state[weight].setdefault(0, {"last": collections.deque(maxlen=2), "seen": {"a set"}})
            state["last"].append(weight.grad.to(torch.bfloat16 if weight.numel() >= 30 else torch.float32, copy=True))
            weight -= self.direction(sum(state["last"])) / 10

    def direction(self, blend):
        return blend


class RemembersAndNormalizes(Remembers):
    direction = Normalized.direction


@pytest.mark.parametrize("name", CLASSES)
@on_ranks(1, 3)
def test_every_torch_class_gives_the_unsharded_result_or_is_refused(name):
    cls = getattr(torch.optim, name)
    if name in REFUSED:
        with pytest.raises(ValueError, match=f"{name}.*{REFUSED[name]}"):
            ff.optimizer(cls).init(ff.shard(assortment()).init())
        return

    def plain(model):
        spare = [weight for weight in model.parameters() if name == "Muon" and weight.ndim != 2]
        rest = [weight for weight in model.parameters() if name != "Muon" or weight.ndim == 2]
        return [cls(rest, lr=0.02), *([torch.optim.AdamW(spare, lr=0.02)] if spare else [])]

    assert_steps_alike(ff.optimizer(cls, lr=0.02), plain)


OPTIONS = {
    "nesterov": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "dampening": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
    "amsgrad": (torch.optim.Adam, {"lr": 0.1, "amsgrad": True, "maximize": True}),
    "foreach": (torch.optim.AdamW, {"lr": 0.1, "foreach": True}),
    "loop": (torch.optim.AdamW, {"lr": 0.1, "foreach": False}),
    "tensor rate": (torch.optim.AdamW, {"lr": torch.tensor(0.1)}),
    "centered": (torch.optim.RMSprop, {"centered": True, "momentum": 0.5}),
    "adagrad": (torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    "lion": (Lion, {}),
    "a count in the group": (CountsInItsGroup, {}),
    "normalized": (Normalized, {}),
    "trust ratio": (TrustRatio, {}),
    "vectors only": (NormalizesVectors, {}),
}


@pytest.mark.sample(cpu=6)
@pytest.mark.parametrize("name", OPTIONS)
@on_ranks(3)
def test_options_and_other_peoples_optimizers(name):
    cls, options = OPTIONS[name]
    assert_steps_alike(ff.optimizer(cls, **options), lambda model: [cls(model.parameters(), **options)])


@on_ranks(3)
def test_a_norm_is_noticed_before_it_matters():
    cls = ClipsAboveAThreshold
    assert_steps_alike(ff.optimizer(cls), lambda model: [cls(model.parameters())], size=1e8)


@on_ranks(3)
def test_a_group_counts_a_step_in_which_none_of_its_weights_had_a_gradient():
    def plain(model):
        rest = [weight for name, weight in model.items() if name != "w0"]
        return [CountsInItsGroup([{"params": [model["w0"]], "betas": (0.5, 0.5)}, {"params": rest}])]

    groups = {"w0": {"betas": (0.5, 0.5)}}
    assert_steps_alike(ff.optimizer(CountsInItsGroup, groups=lambda name, leaf: groups.get(name)), plain)


@on_ranks(2)
def test_a_norm_after_a_long_warm_up_and_a_count_that_goes_to_and_from_torch():
    model = assortment()
    params, optimizer, plain = ff.shard(model).init(), ff.optimizer(NormalizesLate), NormalizesLate(model.parameters())
    plain.param_groups[0]["step"], grads = 999, whole_gradients(model, 0)
    params, state = optimizer.step(params, grads, ff.from_torch_state(plain.state_dict(), params))
    assert ff.to_torch_state(state, model, plain)["param_groups"][0]["step"] == 1000
    for name, weight in model.named_parameters():
        weight.grad = grads[name]
    plain.step()
    assert_same(ff.full_state_dict(params), model.state_dict())


@on_ranks(2, 3)
def go_on_with_nested_state(name, folder, first):
    cls, model = globals()[name], assortment()
    params, optimizer, plain = ff.shard(model).init(), ff.optimizer(cls), cls(model.parameters())
    params, state = ff.load(folder, (params, optimizer.init(params))) if first else (params, optimizer.init(params))
    for step in range(first + 2):
        grads = whole_gradients(model, step)
        params, state = optimizer.step(params, grads, state) if step >= first else (params, state)
        for key, weight in model.named_parameters():
            weight.grad = grads[key]
        plain.step()
    assert_same(ff.full_state_dict(params), model.state_dict())
    assert state.leaves["w0"][0]["last"][0].to_local().shape == params["w0"].to_local().shape
    ff.save(folder, (params, state))


@pytest.mark.parametrize("name", ["Remembers", "RemembersAndNormalizes"])
def test_nested_state_that_depends_on_the_size_resumes_on_other_ranks(name, tmp_path):
    go_on_with_nested_state(("cpu", 2), name=name, folder=tmp_path, first=0)
    go_on_with_nested_state(("cpu", 3), name=name, folder=tmp_path, first=2)


@on_ranks(2)
def test_an_optimizer_that_compiles_its_step_trains_an_adopted_model():
    runs = []

    def backend(graph, _):
        return lambda *inputs: (runs.append(graph), graph(*inputs))[1]

    class Compiles(Lion):
        direction = staticmethod(torch.compile(lambda blend: blend.sign(), backend=backend, fullgraph=True))

    plain, adopted = assortment(), ff.adopt(assortment())
    for model, cls in ((plain, Lion), (adopted.model, Compiles)):
        for name, grad in whole_gradients(plain, 0).items():
            model[name].grad = grad
        cls(model.parameters()).step()
    assert_same(ff.full_state_dict(adopted.params), plain.state_dict())
    Compiles.direction(torch.ones(2))
    assert len(runs) == 1  # The compiler is off for the step alone.


class Configures(nn.Linear):
    def configure_optimizers(self):
        self(torch.zeros(6))  # A dry run, which opens a call.
        rest = (pair for pair in self.named_parameters() if pair[1] is not self.weight)
        groups = [{"params": list(rest)}, {"params": [("weight", self.weight)]}]
        return torch.optim.Adagrad(groups, lr=0.2)  # Its constructor makes its state.


@on_ranks(3)
def test_an_optimizer_that_is_made_inside_a_call_trains():
    torch.manual_seed(0)
    plain, x = Configures(6, 4), torch.randn(5, 6)
    adopted = ff.adopt(copy.deepcopy(plain))
    for model in (plain, adopted.model):
        optimizer = model.configure_optimizers()
        assert set(map(id, optimizer.state)) == set(map(id, model.parameters()))
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    assert_same(ff.full_state_dict(adopted.params), plain.state_dict())


@on_ranks(2)
def test_swapped_params_and_grads_are_refused_and_unusual_steps_are_not():
    shard_fn, optimizer = ff.shard(Tower(depth=1)), ff.optimizer(torch.optim.SGD, lr=0.5)
    params, gradient = shard_fn.init(), ff.grad(lambda params: shard_fn(params, batch()).sum())
    state, grads = optimizer.init(params), gradient(params)
    leaves = ff.tree_map(lambda leaf: leaf.requires_grad_(), params.copy())
    shard_fn(leaves, batch()).sum().backward()
    left = ff.tree_map(lambda leaf: leaf.grad, leaves)
    for swapped in ((grads, params), (ff.clip_by_global_norm(grads, 1.0)[0], params), (left, leaves)):
        with pytest.raises(ValueError, match=r"Write optimizer.step\(params, grads, state\)"):
            optimizer.step(*swapped, state, donate=True)
    moved, declared = ff.tree_map(lambda grad, weight: weight - grad, grads, params), gradient(params)
    optimizer.init(declared)
    for first, second in ((params.copy(), params), (moved, grads), (moved, gradient(moved)), (declared, params)):
        want = ff.tree_map(lambda weight, grad: weight - 0.5 * grad, first, second)
        assert_same(shards(optimizer.step(first, second, state)[0]), shards(want))


@on_ranks(2)
def test_the_adafactor_of_transformers():
    from transformers.optimization import Adafactor

    assert_steps_alike(ff.optimizer(Adafactor), lambda model: [Adafactor(model.parameters())])


@pytest.mark.parametrize("cls", [Noisy, CountsOnItself, ClipsAllTogether, AdaptsToAll, NeedsALoss])
def test_an_optimizer_that_shards_would_change_is_refused(cls):
    with pytest.raises(ValueError, match=f"{cls.__name__} cannot be sharded"):
        ff.optimizer(cls).init(ff.shard(assortment(), device="cpu").init())


@pytest.mark.parametrize("name", [*sorted(set(CLASSES) - {*REFUSED, "Muon", "Adafactor"}), "lion"])
@on_ranks(2)
def test_a_step_by_elements_sends_nothing_and_shards_its_state(name):
    model = assortment()
    params = ff.shard(model).init()
    optimizer = ff.optimizer(getattr(torch.optim, name, Lion), **({"momentum": 0.9} if name == "SGD" else {}))
    state, world = optimizer.init(params), params._world
    before = world.watchdog.counters.bytes_sent
    _, state = optimizer.step(params, whole_gradients(model, 0), state)
    assert world.watchdog.counters.bytes_sent == before
    large = [value for value in state.leaves["w0"].values() if value.ndim]
    assert large and all(value.to_local().shape == params["w0"].to_local().shape for value in large)


@on_ranks(2, 3)
def test_muon_makes_each_matrix_whole_on_one_rank_and_spreads_the_work():
    seen = []

    class Spy(torch.optim.Muon):
        def step(self, closure=None):
            seen.extend(tuple(weight.shape) for weight in self.param_groups[0]["params"])
            super().step()

    model = nn.Sequential(*(nn.Linear(8, 8 + at, bias=False) for at in range(12)))
    params, optimizer = ff.shard(model).init(), ff.optimizer(Spy)
    state = optimizer.init(params)
    seen.clear()
    _, state = optimizer.step(params, params.copy(), state)
    assert total(torch.tensor([seen.count((8 + at, 8)) for at in range(12)])).tolist() == [1] * 12
    assert len(seen) == 12 // world_size()
    assert abs(sum(rows for rows, _ in seen) - sum(range(8, 20)) / world_size()) <= 1
    assert state.leaves["0.weight"]["momentum_buffer"].to_local().shape == params["0.weight"].to_local().shape


@on_ranks(1, 3)
def test_schedules_and_groups():
    def groups(name, leaf):
        if name == "w3":
            return {"optimizer": torch.optim.SGD, "momentum": 0.5}
        return {"weight_decay": 0.0, "lr": lambda step: 0.2 * step} if leaf.ndim < 2 else None

    def plain(model):
        flat = [weight for weight in model.parameters() if weight.ndim < 2]
        deep = [weight for name, weight in model.items() if weight.ndim >= 2 and name != "w3"]
        adam = torch.optim.AdamW([{"params": deep}, {"params": flat, "weight_decay": 0.0}], lr=1, weight_decay=0.3)
        sgd = torch.optim.SGD([model["w3"]], lr=1, momentum=0.5, weight_decay=0.3)
        schedule = torch.optim.lr_scheduler.LambdaLR
        return [adam, sgd, schedule(adam, [rate, lambda step: 0.2 * step]), schedule(sgd, rate)]

    def rate(step):
        return 0.1 / (1 + step)

    state = assert_steps_alike(ff.optimizer(torch.optim.AdamW, lr=rate, weight_decay=0.3, groups=groups), plain)
    assert state.step == 4


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("style", ["grad", "backward"])
@on_ranks(1, 2, 3)
def test_twenty_clipped_adamw_steps_with_a_block_that_is_sometimes_unused(style):
    model = Tower(depth=3)
    shard_fn = ff.shard(copy.deepcopy(model))
    params, plain = shard_fn.init(), torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    optimizer = ff.optimizer(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
    state, clipped = optimizer.init(params), 0
    for leaf in params.values() if style == "backward" else ():
        leaf.requires_grad_()
    for step in range(20):
        seed(step)
        x, path = batch(), [0, 2] if step % 3 == 0 else [0, 1, 2][: 3 - rank() % 2]
        plain.zero_grad()
        model(x, path).square().mean().backward()
        average_gradients(model)
        want = nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        plain.step()
        if style == "grad":
            grads = ff.grad(lambda params, x, path: shard_fn(params, x, path).square().mean())(params, x, path)
            grads, norm = ff.clip_by_global_norm(grads, 0.3)
        else:
            shard_fn(params, x, path).square().mean().backward()
            grads, norm = None, nn.utils.clip_grad_norm_(params.values(), 0.3).full_tensor()
        params, state = optimizer.step(params, grads, state, donate=step % 5 > 0)
        torch.testing.assert_close(norm, want)
        clipped += bool(want > 0.3)
    assert 0 < clipped < 20
    assert_same(ff.full_state_dict(params), model.state_dict())


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
@on_ranks(2)
def test_a_step_is_pure_unless_it_is_given_its_input(name):
    model = assortment()
    params, optimizer = ff.shard(model).init(), ff.optimizer(getattr(torch.optim, name))
    grads = params | whole_gradients(model, 0)
    params, state = optimizer.step(params, grads, optimizer.init(params))
    kept = shards(params), shards(grads)
    first, later = optimizer.step(params, grads, state)
    want = shards(first)
    optimizer.step(first, grads, later, donate=True)
    assert_same(shards(params), kept[0], 0)
    assert_same(shards(grads), kept[1], 0)
    address = params["w0"].to_local().data_ptr()
    second, _ = optimizer.step(params, grads, state, donate=True)
    assert_same(shards(second), want, 0)
    assert second["w0"].to_local().data_ptr() == address


@on_ranks(1, 2)
def test_a_donated_value_raises():
    shard_fn = ff.shard(Tower(depth=1))
    params, optimizer = shard_fn.init(), ff.optimizer(torch.optim.AdamW)
    state, leaf, grads = optimizer.init(params), params["head.weight"], params.copy()
    new_params, new_state = optimizer.step(params, grads, state, donate=True)
    uses = [
        lambda: shard_fn(params, batch()),
        lambda: ff.grad(lambda params: shard_fn(params, batch()).sum())(params),
        lambda: ff.full_state_dict(params),
        lambda: leaf + 1,
        lambda: optimizer.step(params, grads, new_state),
        lambda: optimizer.step(new_params, grads, state),
    ]
    for use in uses:
        with pytest.raises(RuntimeError, match="was donated"):
            use()
    assert shard_fn(new_params, batch()).isfinite().all()


@on_ranks(3)
def test_a_tree_of_two_models_and_a_plain_tensor_with_a_frozen_weight():
    models, extra = [Tower(depth=1), nn.Linear(5, 2)], torch.ones(3, requires_grad=True)
    first, second = (ff.shard(copy.deepcopy(model)) for model in models)
    tree = {"models": (first.init().freeze("stem"), second.init()), "extra": extra.detach().clone()}
    models[0].stem.requires_grad_(False)
    both = nn.Sequential(*models)
    optimizer, plain = ff.optimizer(torch.optim.Adam, lr=0.1), torch.optim.Adam([*both.parameters(), extra], lr=0.1)
    state = optimizer.init(tree)

    def loss(tree, x):
        return second(tree["models"][1], first(tree["models"][0], x)).square().mean() * tree["extra"].prod()

    for step in range(3):
        seed(step)
        x = batch()
        grads = ff.grad(loss)(tree, x)
        tree, state = optimizer.step(tree, grads | {"extra": ff.all_mean(grads["extra"])}, state, donate=True)
        plain.zero_grad()
        (both(x).square().mean() * extra.prod()).backward()
        average_gradients(both)
        extra.grad = total(extra.grad) / world_size()
        plain.step()
    for params, model in zip(tree["models"], models, strict=True):
        assert_same(ff.full_state_dict(params), model.state_dict())
    torch.testing.assert_close(tree["extra"], extra.detach())
    assert all(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(state))


def test_bad_input_is_named():
    params = ff.shard(nn.Linear(4, 3), device="cpu").init()
    other = ff.shard(nn.Linear(5, 3), device="cpu").init()
    optimizer = ff.optimizer(torch.optim.Adam)
    _, state = optimizer.step(params, params, optimizer.init(params))

    def under_grad(params):
        return ff.global_norm(optimizer.step(params, params, state)[0])

    cases = {
        "a class such as": lambda: ff.optimizer(torch.optim.SGD([nn.Parameter(torch.ones(1))])),
        "groups is a function": lambda: ff.optimizer(torch.optim.SGD, groups=[{}]),
        "groups must return": lambda: ff.optimizer(torch.optim.SGD, groups=lambda *_: 0.1).init(params),
        "learning_rate": lambda: ff.optimizer(torch.optim.SGD, learning_rate=0.1).init(params),
        "Invalid learning rate": lambda: ff.optimizer(torch.optim.SGD, lr=-1.0).init(params),
        "every weight is frozen": lambda: optimizer.init(params.freeze("*")),
        "not Linear": lambda: optimizer.init(nn.Linear(1, 1)),
        "the state is a Params": lambda: optimizer.step(params, state, params),
        "missing: bias": lambda: optimizer.step(params, {"weight": params["weight"]}, state),
        "unexpected: extra": lambda: optimizer.step(params, {**params, "extra": torch.ones(1)}, state),
        r"weight is \(3, 5\), not \(3, 4\)": lambda: optimizer.step(params, other, state),
        "state is for other Params": lambda: optimizer.step(other, other, state),
        "no leaf has a .grad": lambda: optimizer.step(params, None, state),
        "skip must be": lambda: optimizer.step(params, params, state, skip=torch.ones(2)),
        "cannot be differentiated": lambda: ff.grad(under_grad)(params),
        "must not be negative": lambda: ff.clip_by_global_norm(params, -1),
        "must be positive": lambda: ff.loss_scale(0),
    }
    for message, case in cases.items():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            case()


SKIPPING = {
    "fused": (torch.optim.AdamW, {}),
    "momentum": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
    "dampening": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
    "adagrad": (torch.optim.Adagrad, {}),
    "unfused": (torch.optim.NAdam, {}),
    "whole": (torch.optim.Adafactor, {}),
}


@pytest.mark.parametrize("name", SKIPPING)
@on_ranks(3)
def test_a_step_that_one_rank_skips_is_skipped_by_all(name):
    (cls, options), model = SKIPPING[name], assortment()
    params, optimizer, plain = ff.shard(model).init(), ff.optimizer(cls, **options), cls(model.parameters(), **options)
    state = optimizer.init(params)
    for step, is_bad in enumerate([True, False, True, False]):
        grads = {name: grad * float("nan") if is_bad else grad for name, grad in whole_gradients(model, step).items()}
        params, state = optimizer.step(params, grads, state, donate=True, skip=torch.tensor(is_bad and rank() == 1))
        for key, weight in model.named_parameters():
            weight.grad = None if is_bad else grads[key]
        plain.step()
    assert_same(ff.full_state_dict(params), model.state_dict())


@on_ranks(1, 3)
def test_loss_scaling_follows_grad_scaler(tmp_path):
    model = Tower(depth=1)
    shard_fn = ff.shard(copy.deepcopy(model))
    params, optimizer, scale = shard_fn.init(), ff.optimizer(torch.optim.SGD, lr=0.1), ff.loss_scale(2.0**20, 2)
    plain, scaler = (
        torch.optim.SGD(model.parameters(), lr=0.1),
        torch.amp.GradScaler(device(), 2.0**20, growth_interval=2),
    )
    state, skips = optimizer.init(params), []

    def loss(call, x):
        with torch.autocast(device(), torch.float16):
            return call(x).float().square().mean()

    for step in range(10):
        seed(step)
        x = batch() * (100 if (step, rank()) == (7, 0) else 1)
        grads = ff.grad(lambda params, x, scale: scale.scale(loss(lambda x: shard_fn(params, x), x)))(params, x, scale)
        grads, skip, scale = scale.unscale(grads)
        params, state = optimizer.step(params, grads, state, donate=True, skip=skip)
        plain.zero_grad()
        scaler.scale(loss(model, x)).backward()
        average_gradients(model)
        scaler.step(plain)
        scaler.update()
        assert scale.factor == scaler.get_scale()
        skips.append(bool(skip))
    assert skips[0] and skips[7] and not all(skips)
    assert_same(ff.full_state_dict(params), model.state_dict())
    ff.save(tmp_path / "scale", scale)
    loaded = ff.load(tmp_path / "scale", ff.loss_scale(growth_interval=2))
    assert (loaded.factor, loaded.good_steps) == (scale.factor, scale.good_steps)


@pytest.mark.parametrize("name", ["fused", "momentum"])
@on_ranks(2)
def test_scaling_clipping_and_a_fused_step_read_no_tensor_into_python(name):
    (cls, options), model = SKIPPING[name], assortment()
    params, optimizer, scale = ff.shard(model).init(), ff.optimizer(cls, **options), ff.loss_scale()
    state, grads, reads = optimizer.init(params), params | whole_gradients(model, 0), []

    def spy(original):
        return lambda tensor: (reads.append(tensor), original(tensor))[1]

    with pytest.MonkeyPatch.context() as patch:
        for method in ("item", "tolist", "__bool__", "__float__", "__int__"):
            patch.setattr(torch.Tensor, method, spy(getattr(torch.Tensor, method)))
        grads, skip, scale = scale.unscale(grads)
        optimizer.step(params, ff.clip_by_global_norm(grads, 1.0)[0], state, skip=skip)
    # The count lives on the host. A default device is a mode, which makes each call a second time.
    assert list(map(id, reads)) == [id(state.step)] * (2 if device() == "cuda" else 1)


@on_ranks(1, 3)
def test_the_norm_counts_each_value_once():
    model = assortment()
    params, extra = ff.shard(model).init(), torch.arange(3.0)
    want = nn.utils.get_total_norm([*model.parameters(), extra, model["w0"]]).detach()
    tree = [params, {"extra": extra, "nothing": None, "leaf": params["w0"]}]
    clipped, norm = ff.clip_by_global_norm(tree, 2.0)
    assert type(norm) is torch.Tensor
    torch.testing.assert_close(norm, want)
    torch.testing.assert_close(ff.global_norm(clipped), torch.tensor(2.0))
    assert_same(shards(ff.clip_by_global_norm(params, 1e3)[0]), shards(params), 0)
    large = ff.tree_map(lambda leaf: (1000 * leaf).half(), params)
    torch.testing.assert_close(ff.global_norm(large), 1000 * ff.global_norm(params), rtol=1e-3, atol=0)
