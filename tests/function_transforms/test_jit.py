"""`jit`, on CUDA's graphs, and on CPU ranks with a stand-in for them."""

import copy
import gc
import inspect
import random
import sysconfig
import weakref

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import functional_fsdp as ff
from functional_fsdp.transforms._jit import cache, flat, guard
from tests.harness import graph_stand_in
from tests.harness.ranks import device, on_ranks, rank, world_size
from tests.harness.reference import WIDTH, Tower, assert_same, average_gradients, batch, mlp, seed, shards, total

STEPS = 7
BODIES = {}


def graphed(*counts, cases=(None,)):
    """The body gets the counts of captures and replays, and a case if it takes one."""

    def decorate(body):
        BODIES[body.__name__] = body, cases

        def test(case):
            run(body.__name__, case)

        test.__name__ = body.__name__
        return pytest.mark.parametrize("case", cases)(on_ranks(*counts)(test))

    return decorate


def run(name, case):
    with graph_stand_in.graphs() as graphs:
        BODIES[name][0](graphs, *[case] * (case is not None))


def rate(step):
    return 0.02 * step / (1 + step * step / 4)


def squared(model, x):
    return model(x).square().mean()


def training(model, optimizer=None, donate=True, loss=squared, **options):
    """The usual step, and its first two arguments."""
    shard_fn = ff.shard(model, **options)
    optimizer = optimizer or ff.optimizer(torch.optim.AdamW, lr=rate)

    def step(params, state, x):
        (value, params), grads = ff.value_and_grad(ff.with_state(shard_fn.method(loss)), has_aux=True)(params, x)
        grads, norm = ff.clip_by_global_norm(grads, 0.5)
        params, state = optimizer.step(params, grads, state, donate=donate)
        return params, state, ff.all_mean({"loss": value}) | {"norm": norm}

    params = shard_fn.init()
    return step, params, optimizer.init(params)


def assert_jit_changes_nothing(step, *carried, donate=None, draw=lambda number: batch(), steps=STEPS, tolerance=1e-5):
    """`step(*carried, x)` returns the next `carried` and some metrics, which are compared only after the last step."""

    def train(fn, carried):
        history = []
        for number in range(steps):
            seed(number)
            *carried, metrics = fn(*carried, draw(number))
            history.append(metrics)
        leaves = flat.Flat([carried, history])
        return dict(enumerate(leaves.tensors)), leaves.history, leaves.forms

    want = train(step, copy.deepcopy(carried))
    got = train(ff.jit(step, range(len(carried)) if donate is None else donate), carried)
    for at, tensor in want[0].items():
        assert_same({at: got[0][at]}, {at: tensor}, tolerance)
    assert got[1:] == want[1:]


def warm(fn, *args):
    """Up to and including the capture."""
    return [fn(*args) for _ in range(4)][-1]


# ---- The same numbers


@pytest.mark.sample(cpu=1)
@graphed(1, 2, 3, cases=["both", "only jit", "only the optimizer", "neither"])
def test_trains_as_the_unsharded_model_does(graphs, donating):
    model, runs = Tower(lambda: nn.Sequential(mlp(), nn.Dropout(0.2))), []

    def loss(model, x):
        runs.append(1)
        return squared(model, x)

    step, params, state = training(copy.deepcopy(model), None, donating in ("both", "only the optimizer"), loss)
    step = ff.jit(step, (0, 1) if donating in ("both", "only jit") else ())
    seed(0)
    got = []
    for _ in range(STEPS):
        params, state, metrics = step(params, state, batch())
        got.append(metrics)
    assert (len(runs), graphs.captures, graphs.replays) == (4, 1, STEPS - 3)
    assert state.step.is_cpu and state.step == STEPS

    seed(0)
    plain = torch.optim.AdamW(model.parameters())
    for number, metrics in enumerate(got):
        plain.zero_grad()
        plain.param_groups[0]["lr"] = rate(number)
        (value := squared(model, batch())).backward()
        average_gradients(model)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        plain.step()
        assert_same(metrics, {"loss": total(value.detach()) / world_size(), "norm": norm})
    assert_same(ff.full_state_dict(params), model.state_dict())


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes))


@pytest.mark.sample(cpu=1)
@graphed(2, cases=["cache", "no cache", "padding"])
def test_an_unmodified_llama(graphs, case):
    """It reads its masks on the host unless a stream is capturing. The padding begins after the capture."""

    def draw(number):
        mask = torch.arange(6).expand(2, 6) >= (number - 4) * rank()
        tokens = torch.randint(32, (2, 6))
        return {"input_ids": tokens, "labels": tokens} | ({"attention_mask": mask.long()} if case == "padding" else {})

    optimizer = ff.optimizer(torch.optim.SGD, lr=rate, momentum=0.9)
    step = training(llama(), optimizer, loss=lambda model, x: model(**x, use_cache=case == "cache").loss)
    assert_jit_changes_nothing(*step, draw=draw, tolerance=1e-4)
    assert graphs.replays == STEPS - 3


class Odd(Tower):
    """A buffer that is only read, one that is the model's own, and constants that are made on the way."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.randn(WIDTH))
        self.register_buffer("gain", torch.rand(WIDTH), persistent=False)

    def forward(self, x):
        x = (x + self.shift) * self.gain * torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device)
        x[x > 2] = 0
        x = x + nn.Parameter(self.shift.clone(), False).data
        return super().forward(x[[0, 2, 3]])


def own_collective(model, x):
    scale = x.abs().sum()
    dist.all_reduce(scale)
    return squared(model, x) * scale


VARIANTS = {
    "batch norm": lambda: training(Tower(lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), mlp())), sgd()),
    "buffers and constants": lambda: training(Odd()),
    "bfloat16": lambda: training(Odd(), compute_dtype=torch.bfloat16),
    "remat": lambda: training(Tower(), remat=True),
    "kept weights": lambda: training(Tower(), keep=float("inf")),
    "compiled blocks": lambda: training(Tower(), compile={"backend": "aot_eager"}),
    "the same paths": lambda: training(Tower(), same_paths=True),
    "forward mode": lambda: training(Tower(), loss=lambda model, x: sum(torch.func.jvp(model, (x,), (x,))).mean()),
    "a path per rank": lambda: training(Tower(), loss=lambda model, x: model(x, [2, rank() % 2]).square().mean()),
    "the model's own collective": lambda: training(Tower(), loss=own_collective),
}


def sgd():
    return ff.optimizer(torch.optim.SGD, lr=rate, momentum=0.9)


@pytest.mark.sample(cpu=1)
@graphed(3, cases=VARIANTS)
def test_models(graphs, name):
    assert_jit_changes_nothing(*VARIANTS[name](), tolerance=1e-2 if name == "bfloat16" else 1e-5)
    assert (graphs.captures, graphs.replays) == (1, STEPS - 3)


@pytest.mark.slow
@on_ranks(4)
def test_replicas_of_shards():
    mesh = init_device_mesh(device(), (2, 2), mesh_dim_names=("replicate", "shard"))
    with graph_stand_in.graphs() as graphs:
        assert_jit_changes_nothing(*training(Tower(depth=1), mesh=mesh))
    assert graphs.replays == STEPS - 3


@pytest.mark.slow
@graphed(3, cases=[False, True])
def test_accumulate_with_uneven_micro_batches(graphs, reduce_once):
    shard_fn, optimizer = ff.shard(Odd()), sgd()
    gradient = ff.accumulate(ff.value_and_grad(shard_fn.method(squared)), len, reduce_once=reduce_once)

    def step(params, state, batches):
        value, grads = gradient(params, batches)
        return *optimizer.step(params, grads, state, donate=True), value

    params = shard_fn.init()
    draw = lambda _: [torch.randn(4 + size, WIDTH) for size in range(1 + rank())]  # noqa: E731
    assert_jit_changes_nothing(step, params, optimizer.init(params), draw=draw)
    assert graphs.replays == STEPS - 3


@graphed(2)
def test_loss_scaling_skips_a_replayed_step(graphs):
    shard_fn, optimizer = ff.shard(Tower(), compute_dtype=torch.float16), ff.optimizer(torch.optim.Adam, lr=rate)

    def step(params, state, scale, x):
        grads, skip, scale = scale.unscale(ff.grad(lambda p: scale.scale(shard_fn.method(squared)(p, x)))(params))
        return *optimizer.step(params, grads, state, donate=True, skip=skip), scale, (skip, scale.factor.clone())

    def draw(number):
        return batch() * (1e6 if (number, rank()) == (5, 1) else 1)

    params = shard_fn.init()
    carried = params, optimizer.init(params), ff.loss_scale(8.0, growth_interval=2)
    assert_jit_changes_nothing(step, *carried, draw=draw, steps=9, tolerance=1e-3)
    assert (graphs.captures, graphs.replays) == (1, 6)


@pytest.mark.slow
@graphed(2)
def test_two_optimizer_steps_an_average_and_the_step_count_as_a_tensor(graphs):
    inner, params, state = training(Tower())

    def step(params, state, average, x):
        params, state, _ = inner(params, state, x)
        params, state, metrics = inner(params, state, -x)
        average = ff.moving_average(average, params, 0.5, donate=True)
        return params, state, average, (metrics["loss"] * state.step, state.step, params["head.bias"].full_tensor())

    assert_jit_changes_nothing(step, params, state, params.copy())
    assert (graphs.captures, graphs.replays) == (1, STEPS - 3)


# ---- Optimizers


def late_rate(name, leaf):
    """It equals the shared rate at the capture."""
    return {"lr": lambda step: rate(step) * (1 if step < 5 else 3)} if leaf.ndim == 1 else None


OPTIMIZERS = {
    "rates that part later": lambda: ff.optimizer(torch.optim.AdamW, lr=rate, groups=late_rate),
    "a rate of zero at the capture": lambda: ff.optimizer(torch.optim.SGD, lr=lambda step: 0.1 * (step != 3)),
    "a tensor for a rate": lambda: ff.optimizer(torch.optim.AdamW, lr=torch.tensor(0.01)),
    "unfused Adam": lambda: ff.optimizer(torch.optim.Adam, lr=rate, foreach=False),
    "NAdam": lambda: ff.optimizer(torch.optim.NAdam, lr=rate),
    "RMSprop": lambda: ff.optimizer(torch.optim.RMSprop, lr=1e-3),
    "Muon": lambda: ff.optimizer(torch.optim.Muon, lr=0.01),
}


@pytest.mark.sample(cpu=1)
@graphed(2, cases=OPTIMIZERS)
def test_optimizers(graphs, name):
    assert_jit_changes_nothing(*training(Tower(depth=1), OPTIMIZERS[name]()), tolerance=1e-4)
    assert (graphs.captures, graphs.replays) == (1, STEPS - 3)


@pytest.mark.sample(cpu=1)
@graphed(2, cases=["weight_decay", "lr"])
def test_an_option_that_kernels_build_in_is_captured_again_when_it_changes(graphs, name):
    options = {"lr": 0.1, "foreach": False, name: lambda step: 0.1 if step < 5 else 0.3}
    assert_jit_changes_nothing(*training(Tower(depth=1), ff.optimizer(torch.optim.SGD, **options)), steps=11)
    assert (graphs.captures, graphs.replays) == (2, 4)


class Counting(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["step"] = count = self.state[weight].get("step", 0) + 1
            weight -= weight.grad / count


@graphed(1)
def test_an_optimizer_that_counts_on_the_host_is_refused(graphs):
    step, params, state = training(Tower(), ff.optimizer(Counting))
    step = ff.jit(step, (0, 1))
    params, state, _ = step(params, state, batch())
    with pytest.raises(NotImplementedError, match="Counting, which counts its steps on the host"):
        step(params, state, batch())


# ---- Purity and donation


def check_purity_and_donation():
    step, params, state = training(Tower())
    params = params.freeze("stem")
    pure, donating = ff.jit(step), ff.jit(step, donate=(0, 1))
    for _ in range(6):
        before = copy.deepcopy((params, state))
        want, _, _ = pure(params, state, x := batch())
        assert all(map(torch.equal, flat.Flat([params, state]).tensors, flat.Flat(before).tensors))
        old, old_state, leaf = params, state, params["head.weight"]
        params, state, _ = donating(params, state, x)
        assert_same(shards(params), shards(want))
        assert params["head.weight"].to_local().data_ptr() == leaf._local_tensor.data_ptr()
        for use in (lambda: old["head.bias"], lambda: leaf + 1, lambda: donating(params, old_state, x)):  # noqa: B023
            with pytest.raises(RuntimeError, match="was donated"):
                use()


@graphed(1, 2)
def test_purity_and_donation(graphs):
    check_purity_and_donation()
    assert graphs.replays >= 6


@on_ranks(1, 2)
def test_purity_and_donation_without_graphs():
    check_purity_and_donation()
    step, params, state = training(Tower(), donate=False)
    ff.jit(step, donate=0)(params, state, batch())
    assert not flat.generation_of(state.step)
    with pytest.raises(RuntimeError, match="was donated"):
        params["head.bias"]


@graphed(2, cases=[False, True])
def test_a_steady_replay_copies_only_the_batch_and_the_metrics_and_meets_once(graphs, optimizer_donates):
    step, params, state = training(Tower(), donate=optimizer_donates)
    step = ff.jit(step, (0, 1))
    for _ in range(4):
        params, state, _ = step(params, state, batch())
    addresses = [tensor.data_ptr() for tensor in flat.Flat([params, state.leaves]).tensors]
    handshakes = params._world.watchdog.counters.handshakes
    params, state, _ = step(params, state, batch())
    assert params._world.watchdog.counters.handshakes == handshakes + 1
    assert addresses == [tensor.data_ptr() for tensor in flat.Flat([params, state.leaves]).tensors]
    (slot,) = [slot for slot in inspect.getclosurevars(step).nonlocals["jitted"]._cache._slots if slot.graph]
    assert (len(slot.graph.copied), len(slot.graph.outputs.clones())) == (1, 2)


@pytest.mark.slow
@graphed(2)
def test_two_runs_through_one_function_leave_each_other_alone(graphs):
    """The first run's memory is the graph's, until the second run comes."""
    step, params, state = training(Tower(depth=1), sgd())
    jitted = ff.jit(step, (0, 1))
    got, want = ([copy.deepcopy((params, state)) for _ in range(2)] for _ in range(2))
    for which in [0] * 5 + [1, 0] * 10:
        x = batch()
        got[which], want[which] = jitted(*got[which], x)[:2], step(*want[which], x)[:2]
    for (one, _), (other, _) in zip(got, want, strict=True):
        assert_same(shards(one), shards(other))
    assert graphs.captures == 3 and graphs.replays >= 6


@graphed(2)
def test_memory_that_another_argument_shares_is_not_donated(graphs):
    shard_fn, optimizer = ff.shard(Tower()), sgd()

    def step(params, state, teacher, x):
        grads = ff.grad(lambda params: (shard_fn(params, x) - 2 * shard_fn(teacher, x)).square().mean())(params)
        return optimizer.step(params, grads, state, donate=True)

    teacher = shard_fn.init()
    before, jitted = shards(teacher), ff.jit(step, (0, 1))
    got = want = teacher.freeze("blocks"), optimizer.init(teacher)
    want = copy.deepcopy(want)
    for _ in range(STEPS):
        x = batch()
        got, want = jitted(*got, teacher, x), step(*want, teacher, x)
    assert_same(shards(got[0]), shards(want[0]))
    assert_same(shards(teacher), before, 0)
    assert graphs.replays == STEPS - 3


@graphed(1)
def test_a_write_to_an_argument_does_not_reach_the_caller(graphs):
    step, params, state = training(Tower(), sgd())
    params, state, _ = step(params, state, batch())
    jitted = ff.jit(lambda params, state, x: (step(params, state, x.mul_(2))[0], x, x[1]))
    x, before = batch(), shards(params)
    kept = x.clone()
    results = [jitted(params, state, x) for _ in range(6)]
    assert_same(shards(params) | {"x": x}, before | {"x": kept}, 0)
    for new, doubled, row in results:
        assert_same(shards(new) | {"x": doubled, "row": row}, shards(results[0][0]) | {"x": 2 * x, "row": 2 * x[1]})
    assert graphs.replays == 3


@pytest.mark.sample(cpu=1)
@graphed(2, cases=[0, float("inf")])
def test_gradients_replay_while_the_optimizer_steps_outside(graphs, keep):
    shard_fn, optimizer = ff.shard(Odd(), keep=keep), sgd()
    gradient = ff.value_and_grad(shard_fn.method(lambda model, x: Tower.forward(model, x, [1]).square().mean()))
    params, jitted = shard_fn.init(), ff.jit(gradient)
    state = optimizer.init(params)
    for _ in range(STEPS):
        before = gradient(params, x := batch())
        value, grads = jitted(params, x)
        for want_value, want in (before, gradient(params, x)):
            assert_same(shards(grads) | {"": value}, shards(want) | {"": want_value})
            assert [grad._unused for grad in grads.values()] == [grad._unused for grad in want.values()]
        params, state = optimizer.step(params, grads, state, donate=True)
    assert (graphs.captures, graphs.replays) == (1, STEPS - 3)


# ---- Signatures


@graphed(3)
def test_one_rank_has_a_new_shape(graphs):
    def draw(number):
        return torch.randn(5 if rank() == 1 and number >= 5 and number % 2 else 4, WIDTH)

    assert_jit_changes_nothing(*training(Tower(depth=1)), draw=draw, steps=13)
    assert (graphs.captures, graphs.replays) == (2, 8)


@pytest.mark.slow
@graphed(1)
def test_what_the_signature_holds(graphs):
    model = nn.Sequential(Odd(), nn.Dropout(0.5))
    shard_fn = ff.shard(model)
    params, factor, x = shard_fn.init(), 1.0, torch.randn(WIDTH, WIDTH)

    def step(params, x, power):
        return factor * shard_fn(params, x) ** power, torch.is_grad_enabled(), len(params.trainable())

    jitted = ff.jit(step)

    def check(*args):
        captures = graphs.captures
        for number in range(4):
            results = [(seed(number), fn(*args))[1] for fn in (jitted, step)]
            torch.testing.assert_close(*results)
        assert graphs.captures == captures + 1

    check(params, x, 1)
    check(params, x, 2)
    check(params, x.T, 1)
    check(params.freeze("0.head"), x, 1)
    check(params.copy(torch.float64), x.double(), 1)
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast(x.device.type, torch.bfloat16)):
        with mode:
            check(params, x, 1)
    factor = 3.0
    check(params, x, 1)
    model[1].p = 0.25
    check(params, x, 1)
    model[0].head.weight.note = 1
    check(params, x, 1)
    model.eval()
    check(params, x, 1)
    model[0].gain = torch.rand(WIDTH)
    check(params, x, 1)


@graphed(1, cases=["site-packages", "dist-packages"])
def test_a_global_of_a_step_in_an_installed_package(graphs, folder):
    trainer = {"__name__": "trainer", "FACTOR": 1.0}
    file = f"{sysconfig.get_path('stdlib')}/{folder}/trainer.py"
    exec(compile("def step(x): return FACTOR * x", file, "exec"), trainer)
    jitted, x = ff.jit(trainer["step"]), batch()
    for trainer["FACTOR"] in [1.0] * 4 + [3.0] * 4:
        torch.testing.assert_close(jitted(x), trainer["FACTOR"] * x)
    assert graphs.captures == 2


@pytest.mark.slow
@graphed(2)
def test_params_that_the_step_closes_over(graphs):
    shard_fn, optimizer = ff.shard(Odd()), ff.optimizer(torch.optim.SGD, lr=0.1)
    held = [shard_fn.init()]
    jitted = ff.jit(lambda x: shard_fn(held[0], x))

    def check(calls):
        for _ in range(calls):
            torch.testing.assert_close(jitted(x := batch()), shard_fn(held[0], x))

    check(20)
    held[0]["head.bias"].add_(1)  # A replay reads the same memory.
    check(1)
    assert graphs.captures == 1
    memory = weakref.ref(held[0]["head.bias"].to_local().untyped_storage())
    held[0] = ff.tree_map(lambda leaf: 2 * leaf, held[0])
    gc.collect()
    assert memory() is None
    check(3)
    assert graphs.captures == 2
    optimizer.step(held[0], held[0].trainable().copy(), optimizer.init(held[0]), donate=True)
    with pytest.raises(RuntimeError, match="was donated"):
        jitted(batch())


@pytest.mark.slow
@graphed(1)
def test_the_cache_is_bounded_and_keeps_what_is_in_use(graphs):
    ff.shard(Tower())
    jitted = ff.jit(lambda x: 2 * x)
    for size in range(2, 2 * cache.SLOTS):
        assert warm(jitted, torch.ones(size)).sum() == 2 * size
        assert warm(jitted, torch.ones(1)) == 2
    gc.collect()
    assert (graphs.captures, len(graphs.living)) == (2 * cache.SLOTS - 1, cache.SLOTS)


@graphed(1)
def test_a_step_that_never_replays_says_why(graphs):
    ff.shard(Tower())
    jitted = ff.jit(lambda x, number: number * x)
    with pytest.warns(RuntimeWarning, match="has not replayed for 24 calls, because of changes in .* Python values"):
        assert [jitted(torch.ones(()), number) for number in range(30)] == list(range(30))


# ---- Refusals and errors


def swallowed(x):
    try:
        return x * x.sum().item()
    except RuntimeError:
        return x


REFUSED = {
    "item": (lambda x: x * x.sum().item(), r"at test_jit.py:\d+, it reads a tensor's value"),
    "if": (lambda x: x if x.sum() > 0 else -x, r"at test_jit.py:\d+, it reads a tensor's value"),
    "tolist": (lambda x: x * x[0].tolist()[0], r"at (test_jit|graph_stand_in).py:\d+, it (reads|copies) a tensor"),
    "equal": (lambda x: x * torch.equal(x, x), "it reads a tensor's value"),
    "swallowed": (swallowed, "it reads a tensor's value"),
    "nonzero": (lambda x: x * len(x.nonzero()), r"at test_jit.py:\d+, a shape in aten.nonzero"),
    "mask": (lambda x: x * x[x > 0].sum(), "a shape in aten.index"),
    "random": (lambda x: x * random.random(), "Python's or NumPy's random numbers"),
    "numpy": (lambda x: x * numpy.random.rand(), "Python's or NumPy's random numbers"),
}


@pytest.mark.sample(cpu=3)
@graphed(3, cases=REFUSED)
def test_a_refusal_on_one_rank_reaches_all_and_consumes_nothing(graphs, name):
    odd, message = REFUSED[name]
    inner, params, state = training(Tower(depth=2, run=lambda block, x: block(odd(x) if rank() == 1 else x)))
    step = ff.jit(inner, (0, 1))
    for _ in range(3):
        params, state, _ = step(params, state, batch())
    before = shards(params)
    with pytest.raises(RuntimeError, match=f"jit cannot capture this step.*{message}"):
        step(params, state, batch())
    assert_same(shards(params), before, 0)
    assert inner(params, state, batch())[1].step == 4


@graphed(2)
def test_a_refusal_after_the_optimizer_consumes_nothing(graphs):
    inner, params, state = training(Tower())

    def step(params, state, x):
        params, state, metrics = inner(params, state, x)
        return params, state, int(state.step) if rank() == 0 else metrics

    jitted = ff.jit(step, (0, 1))
    for _ in range(3):
        params, state, _ = jitted(params, state, batch())
    before = shards(params)
    with pytest.raises(RuntimeError, match="it reads a tensor's value"):
        jitted(params, state, batch())
    assert_same(shards(params), before, 0)
    assert step(params, state, batch())[1].step == 4


@graphed(1)
def test_what_a_graph_cannot_take_or_give(graphs):
    shard_fn = ff.shard(Tower())
    params, x, leaf = shard_fn.init(), batch(), torch.ones((), requires_grad=True)
    with pytest.raises(TypeError, match="cannot see inside an argument of type object"):
        ff.jit(lambda x, thing: x)(x, object())
    with pytest.raises(TypeError, match="cannot see inside a result of type function"):
        warm(ff.jit(lambda params: ff.vjp(shard_fn, params, x)), params)
    with pytest.raises(NotImplementedError, match="an argument of jit requires a gradient"):
        ff.jit(torch.sin)(leaf)
    with pytest.raises(NotImplementedError, match="a result of jit requires a gradient"):
        warm(ff.jit(lambda x: x * leaf), x)
    with pytest.raises(ValueError, match=r"got a tensor of shape \(2,\) on meta"):
        ff.jit(torch.sin)(torch.ones(2, device="meta"))
    with torch.inference_mode(), pytest.raises(RuntimeError, match="it reads a tensor's value"):
        warm(ff.jit(lambda x: x * x.sum().item()), x)
    with pytest.raises(RuntimeError, match="jit cannot capture this step"):
        checked = ff.shard(Tower(), check_finite=True)
        warm(ff.jit(ff.grad(checked.method(squared))), checked.init(), x)


@graphed(3)
def test_mismatches_and_exceptions_at_a_replay_reach_all_ranks(graphs):
    failing = set()
    optimizer = ff.optimizer(torch.optim.AdamW, lr=lambda step: -1.0 if rank() in failing else 0.01)
    inner, params, state = training(Tower(depth=1), optimizer)
    step = ff.jit(inner)
    for _ in range(5):
        old, (params, state, _) = params, step(params, state, batch())
    with pytest.raises(ff.RankError, match=r"(?s)doing different things.*jit\(.*step\) with Params #"):
        step(old if rank() == 2 else params, state, batch())
    with pytest.raises(ff.RankError, match="doing different things"):
        step(params, state, batch()) if rank() else ff.all_sum(1)
    failing.add(1)
    with pytest.raises(ValueError, match="Invalid learning rate: -1"):
        step(params, state, batch())
    failing.clear()
    replays = graphs.replays
    assert step(params, state, batch())[1].step == 6 and graphs.replays == replays + 1


@on_ranks(3)
def test_an_exception_at_the_end_of_an_eager_step_reaches_all_ranks():
    inner, params, state = training(Tower())
    step = ff.jit(lambda params, state, x, zero: (inner(params, state, x), 1 / (rank() - zero)))
    with pytest.raises(ZeroDivisionError):
        step(params, state, batch(), 1)
    assert step(params, state, batch(), -1)[0][1].step == 1


@on_ranks(1, device="cuda")
def test_offloaded_params_are_refused():
    shard_fn = ff.shard(Tower(), offload=True)
    with pytest.raises(NotImplementedError, match="whose Params are offloaded"):
        ff.jit(shard_fn)(shard_fn.init(), batch())


def test_bad_arguments():
    with pytest.raises(TypeError, match="jit takes a function, not int"):
        ff.jit(3)
    with pytest.raises(TypeError, match="donate has argument numbers"):
        ff.jit(torch.sin, donate=True)
    with pytest.raises(TypeError, match=r"donate is \(1,\), but the step got 1 positional"):
        ff.jit(torch.sin, donate=1)(torch.ones(()))


# ---- Between host and device. On CPU ranks all is on one side, so here `meta` plays the device.


def watched(fn):
    device = torch.device("meta")
    constants = guard.Constants(device)
    with guard.Guard(device, constants, lambda storage: False).watching():
        fn(torch.ones(3, device=device))
    return [value.tolist() for _, value in constants._pending]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x.cpu(), "copies a tensor to the host"),
        (lambda x: x.tolist(), "copies a tensor to the host"),
        (lambda x: torch.empty(3).copy_(x), "copies a tensor to the host"),
        (lambda x: torch.rand(()), "draws random numbers on the CPU"),
        (lambda x: torch.empty(3).uniform_(), "draws random numbers on the CPU"),
        (lambda x: torch.ones(2**20).to(x.device), "more than 1 MiB"),
    ],
)
def test_transfers_that_are_refused(fn, message):
    with pytest.raises(RuntimeError, match=rf"at test_jit.py:\d+, it .*{message}"):
        watched(fn)


def test_constants_from_the_host_get_memory_on_the_device():
    assert watched(lambda x: torch.arange(2).to(x.device)) == [[0, 1]]
    assert watched(lambda x: x.copy_(torch.tensor(7.0))) == [7]
    assert watched(lambda x: x[torch.tensor([2, 0])]) == [[2, 0]]
    assert watched(lambda x: x * torch.tensor(2.0) + torch.rand(3, device=x.device)) == []


def test_torch_tensor_shows_its_copy_to_the_guard():
    targets = []

    class Spy(guard.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            targets.extend(device.type for device in kwargs.values())
            return args[0]

    with Spy(), guard.visible_uploads():
        torch.tensor([1.0], device="lazy")
    assert targets == ["lazy"]


def test_only_operators_without_a_kernel_are_taken_apart():
    assert guard.composite_kernel(torch.ops.aten.item.default)(torch.ones(())) == 1
    assert guard.composite_kernel(torch.ops.aten.silu_backward.default) is None


def test_pytorch_still_reads_the_flag_that_quiets_a_capturable_optimizer():
    assert "_warned_capturable_if_run_uncaptured" in inspect.getsource(torch.optim.Optimizer)
