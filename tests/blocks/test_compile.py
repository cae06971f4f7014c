"""Compiled blocks. `EXHAUSTIVE=1` runs every program and habit."""

import contextlib
import copy
import dataclasses
import functools
import gc
import logging
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import functional_fsdp as ff
from benchmarks.meters import peak_bytes
from tests.gather.test_memory import BLOCK, DEPTH, LOSSES, WIDE, Deep, row
from tests.harness.programs import PROGRAMS, Net, llama, next_token, non_reentrant, normed, reentrant
from tests.harness.ranks import EXHAUSTIVE, needs_gpu, on_ranks, rank, world_size
from tests.harness.reference import (
    WIDTH,
    Program,
    Tower,
    assert_same,
    assert_trains_alike,
    average_gradients,
    batch,
    build,
    mlp,
    seed,
    squared,
    total,
    used,
)
from tests.harness.weight_habits import HABITS

CASES = {name: make for name, make in (PROGRAMS | HABITS).items() if name != "gradient_penalty"}
QUICK = "checkpoint_reentrant shared_across_blocks batch_norm weight_masked_in_place".split()
USUAL = """checkpoint_two_forwards activations_saved_on_the_cpu batch_norm_recomputed jvp_in_loss vmap_in_loss
    loss_from_inner_tensor adapter_on_integer_weights attributes parameter_subclass hook_added_once_in_a_call
    written_by_many_routes buffer_reassigned aliases_recomputed aliases_from_the_first_call inference_mode_inside"""
SLOW = [name for name in (CASES if EXHAUSTIVE else USUAL.split()) if name not in QUICK]
# The cases in which no block runs compiled, because each block...
NOT_COMPILED = {
    "is under a transform": "jvp_in_loss vmap_in_loss",
    "has a graph break": """recurrent attributes read_into_python copied_and_pickled kernel_reads_a_pointer
        widened_for_one_use state_dict_loaded parametrized_for_one_call nested_functional_call input_of_another_subclass
        inference_mode_inside scripted""",
    "writes to a weight": """weight_masked_in_place views_reshaped_in_place data_assigned data_swapped_and_restored
        written_by_many_routes cast_is_a_copy""",
    "treats a weight as a leaf": "frozen_for_one_use frozen_on_one_rank hook_added_once_in_a_call",
    "changes a Python object": """spectral_norm buffer_reassigned unsaved_buffer_counts aliases_from_the_first_call
        pruned old_spectral_norm""",
    "reaches a weight outside its slots": """aliases_from_construction aliases_recomputed_reentrantly aliases_recomputed
        alias_of_a_buffer""",
    "was compiled by the user, for another backend": "compiled_whole",
}


class Counting:
    """A backend that counts its compilations, and the runs of what it has compiled."""

    def __init__(self, name="aot_eager"):
        self.name, self.compilations, self.runs = name, 0, 0
        self.options = {"backend": self}

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend(self.name)(graph, inputs)
        self.compilations += 1

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


@contextlib.contextmanager
def logged():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("functional_fsdp").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("functional_fsdp").removeHandler(handler)


def trained(make, backend="aot_eager", **options):
    """Compares with the unsharded eager model, and returns the backend."""
    counting = Counting(backend)

    def compiled():
        program = make()
        return dataclasses.replace(program, options=program.options | options | {"compile": counting.options})

    assert_trains_alike(compiled if EXHAUSTIVE else lambda: dataclasses.replace(compiled(), only_calls=False), (True,))
    return counting


def blocks_of(forward, **members):
    """A program whose blocks are `forward(net, x)`, with a linear `net.layer`."""
    return lambda: Program(Tower(lambda: Net(forward, layer=nn.Linear(WIDTH, WIDTH), **copy.deepcopy(members))))


def assert_gradients_match(model, shard_fn, loss):
    seed(0)
    grads = ff.grad(shard_fn.method(loss))(shard_fn.init())
    seed(0)
    model.zero_grad()
    loss(model).backward()
    assert_same(used(grads), average_gradients(model), 1e-4)


# ---- The same numbers


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
@on_ranks(3)
def test_trains_as_the_unsharded_model_does(name):
    runs = total(torch.tensor(trained(CASES[name]).runs)).item()
    assert (runs == 0) == any(name in names.split() for names in NOT_COMPILED.values())


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("choice", [True, "selective"])
@pytest.mark.parametrize("name", CASES if EXHAUSTIVE else ["plain", "batch_norm"])
@on_ranks(2)
def test_with_remat(name, choice):
    def make():
        return dataclasses.replace(CASES[name](), options={"remat": choice})

    if EXHAUSTIVE:
        try:
            assert_trains_alike(make, (True,))
            survives = True
        except Exception:  # Not every habit survives a checkpoint, compiled or not.
            survives = False
        if total(torch.tensor(float(not survives))):  # It may fail on one rank only.
            return
    if name == "loss_from_inner_tensor":  # Its hook is gone by the time of the recomputation.
        with pytest.raises((torch.utils.checkpoint.CheckpointError, ff.RankError), match="forward"):
            trained(make)
        return
    backend = trained(make)
    # "selective" runs a block that writes to its buffers eagerly.
    assert backend.runs or not (name == "plain" or (name == "batch_norm" and choice is True))


@pytest.mark.parametrize("name", ["frozen_for_one_use", "buffer_reassigned"])
@on_ranks(2)
def test_selective_remat_of_a_block_that_cannot_be_compiled(name):
    """Its parts are compiled inside the checkpoint, which must not see their gathers."""
    trained(lambda: dataclasses.replace(CASES[name](), options={"remat": "selective"}))


@pytest.mark.sample(cpu=1, cuda=0)
@pytest.mark.parametrize("run", [reentrant, non_reentrant], ids=["reentrant", "non-reentrant"])
@pytest.mark.every_case
@on_ranks(2)
def test_the_models_own_checkpoint_inside_a_block(run):
    backend = trained(blocks_of(lambda net, x: run(lambda x: F.dropout(net.layer(x).sin(), 0.3), x).cos()))
    assert (backend.compilations, backend.runs) == (1, 12)
    # Eager code updates the statistics twice there, and a graph would do so once.
    trained(blocks_of(lambda net, x: run(net.normed, net.layer(x)), normed=build(normed)))


@on_ranks(2)
def test_remat_of_a_part_of_each_block():
    make = blocks_of(lambda net, x: net.inner(net.layer(x)), inner=build(mlp))
    backend = trained(make, remat=lambda name, module: name.endswith("inner"))
    assert (backend.compilations, backend.runs) == (1, 12)


@on_ranks(2)
def test_a_checkpoint_recomputes_with_the_code_that_ran():
    """The second size brings code for any size, which saves other tensors."""

    def loss(model, step):
        return sum(model(torch.randn(rows, WIDTH)).square().mean() for rows in (3, 5, 4))

    assert trained(lambda: Program(Tower(run=non_reentrant), loss)).compilations == 2


@on_ranks(2)
def test_a_weight_as_an_argument_and_as_a_result():
    def make(forward):
        model = Tower(lambda: Net(forward, layer=nn.Linear(WIDTH, WIDTH)))
        model.run = lambda block, x: block(x, model.stem.weight.t())
        return Program(model)

    assert trained(lambda: make(lambda net, x, matrix: net.layer(x @ matrix))).runs == 12
    assert trained(lambda: make(lambda net, x, matrix: net.layer.bias[None])).runs == 0


@on_ranks(2)
def test_a_block_that_its_caller_freezes_for_one_use():
    def run(block, x):
        first = block(x)
        second = block.requires_grad_(False)(first)
        return block.requires_grad_(True)(second)

    assert trained(lambda: Program(Tower(run=run, depth=2))).runs == 18


@on_ranks(2)
def test_a_block_that_its_caller_casts_for_one_use_runs_eagerly_then():
    def run(block, x):
        with torch.no_grad():
            precise = block.double()(x.double())
        return block.float()(x) + precise.float()

    assert trained(lambda: Program(Tower(run=run, depth=2))).runs == 6


@on_ranks(2)
def test_statistics_that_are_frozen_weights_are_written():
    def forward(net, x):
        return F.batch_norm(net.layer(x * 0 + torch.arange(24.0).view(4, 6).sin()), net.mean, net.var, training=True)

    def make():
        statistics = {name: nn.Parameter(torch.ones(WIDTH), requires_grad=False) for name in ("mean", "var")}
        return dataclasses.replace(blocks_of(forward, **statistics)(), tolerance=1e-4)

    trained(make)


@pytest.mark.slow
@on_ranks(3)
def test_a_collective_in_a_block_is_a_fence():
    def forward(net, x):
        hidden = net.layer(x)
        total = hidden.detach().mean(0)
        if net.talks:
            dist.all_reduce(total)
        return hidden - total / 3

    def make():
        model = Tower(lambda: Net(forward, layer=nn.Linear(WIDTH, WIDTH), talks=False))
        model.blocks[2].talks = True
        paths = [[0, 1, 2, 3], [2], [3, 1, 2, 0]]
        return Program(model, lambda model, step: model(batch(), paths[(rank() + step) % 3]).square().mean())

    backend = trained(make)
    assert (backend.compilations, backend.runs) == (2, 9)


# ---- Mixed precision


def with_tables():
    def forward(net, x):
        hidden = net.layer(x + net.table[:1]) @ net.rotation * net.table.cos()[0]
        net.average.copy_(0.999 * net.average + 0.001 * hidden.detach().mean(0))
        return (hidden + 1) @ (net.layer.weight * net.rotation).T + (x + torch.ones(WIDTH)) @ net.layer.weight.T

    buffers = dict(table=torch.randn(2, WIDTH), rotation=torch.randn(WIDTH, WIDTH) / 3, average=torch.ones(WIDTH))
    return Tower(
        lambda: Net(forward, layer=nn.Linear(WIDTH, WIDTH), **{k: nn.Buffer(v.clone()) for k, v in buffers.items()})
    )


def with_rotary_table():
    model = Tower(lambda: Net(lambda net, x, turn: net.layer(x) * turn[0] + turn[1].sin(), layer=mlp()))
    model.angles = nn.Buffer(1000 * torch.randn(9, WIDTH), persistent=False)
    model.run = lambda block, x: block(x, (model.angles[: len(x)].cos(), model.angles[: len(x)]))
    return model


def with_averages():
    def forward(net, x):
        hidden = net.layer(x)
        change = hidden.mean(0) - net.average
        net.average.data.copy_((net.average + change / 1024).clamp(min=-9).to(hidden.dtype).detach())
        return hidden[:1] * net.average + hidden

    return Tower(lambda: Net(forward, layer=nn.Linear(WIDTH, WIDTH), average=nn.Buffer(torch.randn(WIDTH))))


def wide_norms(name):
    return None if name.split(".")[-2] == "0" else torch.bfloat16


MIXED = {
    "batch norm": (lambda: Tower(normed), torch.bfloat16),
    "tables": (with_tables, torch.bfloat16),
    "averages": (with_averages, torch.bfloat16),
    "rotary table": (with_rotary_table, torch.bfloat16),
    "wide norms": (lambda: Tower(lambda: nn.Sequential(nn.LayerNorm(WIDTH), mlp())), wide_norms),
}


@pytest.mark.sample(cpu=2)
@pytest.mark.parametrize("name", MIXED)
@on_ranks(1)
def test_mixed_precision_makes_the_same_casts(name):
    make, dtype = MIXED[name]
    backend, x, results = Counting(), batch(), []
    for options in (False, backend.options):
        shard_fn = ff.shard(build(make), compute_dtype=dtype, compile=options)

        def loss(params, shard_fn=shard_fn):
            out, state = ff.with_state(shard_fn)(params, x)
            return out.float().square().mean(), (out, state)

        grads, (out, state) = ff.grad(loss, has_aux=True)(shard_fn.init())
        results.append((out, ff.full_state_dict(state), ff.full_state_dict(grads)))
    torch.testing.assert_close(results[1][:2], results[0][:2], rtol=0, atol=0)
    assert_same(results[1][2], results[0][2], 0.01)
    assert (backend.compilations, backend.runs) == (1, 4)


@pytest.mark.parametrize("target", ["buffer", "argument"])
@on_ranks(1)
def test_a_write_that_a_graph_would_round_stays_eager(target):
    def forward(net, x, total):
        (net.shadow if target == "buffer" else total).add_(net.bias.detach() / 1000)
        return x + net.bias

    def make():
        return Net(forward, bias=nn.Parameter(torch.randn(WIDTH)), shadow=nn.Buffer(torch.ones(WIDTH)))

    backend, plain, got, want = Counting(), build(make), torch.ones(WIDTH), torch.ones(WIDTH)
    shard_fn = ff.shard(build(make), compute_dtype=torch.bfloat16, compile=backend.options)
    _, params = ff.with_state(shard_fn)(shard_fn.init(), batch(), got)
    plain(batch(), want)
    assert_same({"shadow": params["shadow"], "total": got}, {"shadow": plain.shadow, "total": want}, 1e-8)
    assert backend.runs == 0


@on_ranks(1)
def test_a_function_that_the_user_compiled_takes_a_cast_argument():
    scaled = torch.compile(lambda x, gain: (x * gain).sin(), backend="aot_eager", fullgraph=True)
    model, x = Net(lambda net, x: scaled(x, net.gain * 2), gain=nn.Parameter(torch.ones(WIDTH))), batch()
    shard_fn = ff.shard(model, compute_dtype=torch.bfloat16)
    assert torch.equal(ff.with_state(shard_fn)(shard_fn.init(), x)[0], (x.bfloat16() * 2).sin())


# ---- How often it compiles


def deep_llama(layers):
    model = llama()
    model.config.num_hidden_layers = layers
    return type(model)(model.config)


@pytest.mark.slow
@on_ranks(1)
def test_thirty_llama_blocks_compile_once():
    backend = Counting("eager")
    shard_fn = ff.shard(deep_llama(30), compile=backend.options, compute_dtype=torch.bfloat16)
    optimizer, params = ff.optimizer(torch.optim.SGD, lr=0.01), shard_fn.init()
    state = optimizer.init(params)
    for step in range(3):
        params, state = optimizer.step(params, ff.grad(shard_fn.method(next_token))(params, step), state, donate=True)
    assert (backend.compilations, backend.runs) == (1, 90)


@on_ranks(3)
def test_nothing_recompiles_as_ranks_diverge():
    def loss(model, step):
        return model(batch(), [(rank() + step * hop) % 4 for hop in range(1 + (rank() + step) % 3)]).square().mean()

    backend = trained(lambda: Program(Tower(), loss))
    assert (backend.compilations, backend.runs) == (1, 6)


@pytest.mark.slow
@on_ranks(1)
def test_more_distinct_blocks_than_the_compilers_limit():
    def make():
        model = Tower(lambda: Net(lambda net, x: net.layer(x)[:, net.order], layer=nn.Linear(WIDTH, WIDTH)), depth=12)
        for index, block in enumerate(model.blocks):
            block.order = [(index + place * (1 + index // 6)) % WIDTH for place in range(WIDTH)]
        return Program(model, tolerance=1e-4)

    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
        assert trained(make, "eager").runs == 36


@on_ranks(1)
def test_a_block_that_keeps_recompiling_goes_eager():
    model = build(lambda: Tower(lambda: Net(lambda net, x: net.layer(x) * len(net.tag), layer=nn.Linear(WIDTH, WIDTH))))
    backend = Counting("eager")
    shard_fn = ff.shard(model, compile=backend.options)
    with logged() as lines:
        for step in range(11):
            for block in model.blocks:
                block.tag = chr(ord("a") + step) * (1 + step % 2)
            assert_gradients_match(model, shard_fn, squared)
    assert backend.compilations == 8 and len(lines) == 1 and "compiled 8 times" in lines[0]


@on_ranks(2)
def test_a_hook_on_one_block_runs():
    model, backend = build(Tower), Counting()
    shard_fn = ff.shard(model, compile=backend.options)
    assert_gradients_match(model, shard_fn, squared)
    with (
        model.blocks[1][0].register_forward_hook(lambda module, args, out: out * 2),
        model.blocks[2][2].register_forward_hook(lambda module, args, out: out * 2),
        model.blocks[3].register_full_backward_pre_hook(lambda module, grads: (grads[0] * 3,)),
    ):
        assert_gradients_match(model, shard_fn, squared)
    runs = backend.runs
    assert_gradients_match(model, shard_fn, squared)
    assert (backend.compilations, backend.runs) == (3, runs + 4)


@on_ranks(2)
def test_a_graph_break_leaves_the_modules_inside_compiled():
    def forward(net, x):
        torch._dynamo.graph_break()
        return net.inner(net.layer(x))

    with logged() as lines:
        backend = trained(blocks_of(forward, inner=build(mlp)))
    assert (backend.compilations, backend.runs) == (1, 12)
    assert len(lines) == 1 and "Net runs eagerly" in lines[0] and "test_compile.py" in lines[0]
    shard_fn = ff.shard(blocks_of(forward, inner=mlp())().model, compile={"backend": "eager", "fullgraph": True})
    with pytest.raises(RuntimeError, match="Net cannot be compiled whole"):
        shard_fn(shard_fn.init(), batch())


@pytest.mark.slow
@on_ranks(2)
def test_generation_with_a_cache():
    model, backend = build(lambda: deep_llama(9).eval()), Counting("eager")
    shard_fn, prompt = ff.shard(model, compile=backend.options), torch.randint(3, 37, (2, 3))
    options = dict(min_new_tokens=4 + rank(), max_new_tokens=4 + rank())
    assert torch.equal(
        shard_fn.method("generate")(shard_fn.init(), prompt, **options), model.generate(prompt, **options)
    )
    assert backend.compilations == 4  # A norm and an MLP, for the prompt and for one token.


@on_ranks(2)
def test_a_model_without_repeated_blocks():
    def make():
        return Program(
            Net(lambda net, x: net.second(net.first(x).sin()), first=nn.Linear(WIDTH, 3), second=nn.Linear(3, 2))
        )

    backend = trained(make)
    assert (backend.compilations, backend.runs) == (1, 3)


@pytest.mark.parametrize("way", ["block.compile()", "compile(block)", "model.compile()", "compile(model)"])
@on_ranks(2)
def test_what_the_user_compiled(way):
    model, backend = build(Tower), Counting()
    for index, block in enumerate(model.blocks):
        if way == "block.compile()":
            block.compile(backend=backend)
        elif way == "compile(block)":
            model.blocks[index] = torch.compile(block, backend=backend)
    if way == "model.compile()":
        model.compile(backend=backend)
    model = torch.compile(model, backend=backend) if way == "compile(model)" else model
    before, shard_fn, x = [dict(vars(module)) for module in model.modules()], ff.shard(model), batch()
    grads = ff.grad(lambda params: shard_fn(params, x).sum())(shard_fn.init())
    assert (backend.compilations, backend.runs) == (1, 4) and [vars(module) for module in model.modules()] == before
    with torch.compiler.set_stance("force_eager"):
        model(x).sum().backward()
    assert_same(used(grads), average_gradients(model))


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("remat", [False, True])
@on_ranks(3)
def test_an_adopted_model(remat):
    model, backend = (
        build(lambda: Tower(normed, run=(lambda block, x: block(x)) if remat else non_reentrant)),
        Counting(),
    )
    plain = copy.deepcopy(model)
    adopted = ff.adopt(model, compile=backend.options, remat=remat)
    for it in (model, plain):
        optimizer = torch.optim.SGD(it.parameters(), lr=0.05)
        for step in range(3):
            seed(step)
            optimizer.zero_grad()
            squared(it).backward()
            average_gradients(it) if it is plain else None
            optimizer.step()
    assert (backend.compilations, backend.runs) == (1, 24)
    assert_same(dict(adopted.release().named_parameters()), dict(plain.named_parameters()))
    assert not any("forward" in vars(module) or module._compiled_call_impl for module in model.modules())


# ---- Transforms and errors


@pytest.mark.parametrize("sees_inside", [True, False])
@on_ranks(1)
def test_under_a_dispatch_mode(sees_inside):
    class Mode(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return not sees_inside  # As the one that watches `jit` capture a step.

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {}) if set(types) <= {torch.Tensor} else NotImplemented

    model, backend = build(Tower), Counting()
    shard_fn = ff.shard(model, compile=backend.options)
    for context in (contextlib.nullcontext(), Mode()):
        with context:
            assert_gradients_match(model, shard_fn, squared)
    assert (backend.compilations, backend.runs) == (1, 4 if sees_inside else 8)


@on_ranks(1)
def test_a_write_that_the_trace_does_not_show_raises():
    def backend(graph, inputs):
        def run(*args):
            next(arg for arg in args if isinstance(arg, nn.Parameter)).detach().zero_()
            return graph(*args)

        return run

    shard_fn = ff.shard(Tower(), compile={"backend": backend})
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"wrote to blocks\.0\.0\.weight"):
            shard_fn(shard_fn.init(), batch())


@on_ranks(2)
def test_derivatives_of_derivatives():
    x, results = batch(), []
    for options in (False, {"backend": "aot_eager"}):
        shard_fn = ff.shard(build(lambda: Tower(run=non_reentrant)), compile=options)
        params = shard_fn.init()

        def loss(params, x=x, shard_fn=shard_fn):
            return shard_fn(params, x).square().mean()

        penalty = ff.grad(lambda params, loss=loss: ff.grad(loss, argnums=1)(params, x).square().sum())(params)
        value, pull = ff.vjp(loss, params)
        pulled = [ff.full_state_dict(pull(torch.ones_like(value))[0]) for _ in range(2)]
        results.append((ff.full_state_dict(penalty), pulled, ff.jvp(loss, (params,), (params,))))
    torch.testing.assert_close(*results)


@on_ranks(2)
def test_create_graph_raises_and_says_what_to_do():
    with pytest.raises(RuntimeError, match="cannot be differentiated twice"):
        trained(PROGRAMS["gradient_penalty"])
    with torch.compiler.set_stance("force_eager"):
        assert trained(PROGRAMS["gradient_penalty"]).runs == 0


@on_ranks(3)
def test_an_exception_in_a_block_is_raised_on_all_ranks():
    def forward(net, x, index):
        if len(index) > 2:
            raise ValueError("too many")
        return net.layer(x) * x[index].sum()

    model = build(lambda: Tower(lambda: Net(forward, layer=nn.Linear(WIDTH, WIDTH)), depth=2))
    model.run, backend = lambda block, x: block(x, model.index), Counting()
    shard_fn = ff.shard(model, compile=backend.options)
    for bad, error, message in (([0, 1, 2], ValueError, "too many"), ([0, 99], IndexError, "out of bounds")):
        model.index = torch.tensor(bad if rank() == 1 else [0, 1])
        with pytest.raises(error, match=message):
            ff.grad(shard_fn.method(squared))(shard_fn.init())
        model.index, runs = torch.tensor([0, 1]), backend.runs
        assert_gradients_match(model, shard_fn, squared)
        assert backend.runs == runs + 2 and all(type(weight) is nn.Parameter for weight in model.parameters())


@pytest.mark.parametrize("what", ["input", "weight"])
@on_ranks(1)
def test_a_saved_tensor_that_is_changed_raises(what):
    def loss(model):
        hidden = model.stem(batch())
        out = model.blocks[0](hidden).sum()
        with torch.no_grad():
            (hidden if what == "input" else model.blocks[0][2].weight).mul_(2)
        return out

    shard_fn = ff.shard(Tower(), compile={"backend": "aot_eager"})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ff.grad(ff.with_state(shard_fn.method(loss)), has_aux=True)(shard_fn.init())


def test_bad_options():
    for bad, error, message in (
        ("yes", TypeError, "True, False or a dict"),
        ({"bakend": "eager"}, ValueError, "no option bakend"),
        ({"backend": "fastest"}, RuntimeError, "fastest"),
        ({"mode": "fastest"}, RuntimeError, "fastest"),
    ):
        with pytest.raises(error, match=message):
            ff.shard(Tower(), device="cpu", compile=bad)


# ---- Memory


def assert_within_the_window(loss, options, **others):
    shard_fn = ff.shard(Deep(), compile=options, **others)
    params, step = shard_fn.init(donate=True), ff.grad(shard_fn.method(loss))
    step(params)
    assert peak_bytes(lambda: step(params), shard_fn.device) / BLOCK <= DEPTH / world_size() + 8


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize(
    "name", [name for name in LOSSES if name != "gradient penalty"] if EXHAUSTIVE else ["two passes", "autocast"]
)
@on_ranks(3)
def test_whole_weights_are_not_held_until_backward(name):
    backend = Counting()
    assert_within_the_window(LOSSES[name], backend.options)
    assert backend.runs >= DEPTH


@pytest.mark.slow
@on_ranks(1)
def test_remat_saves_activations():
    def peak(remat):
        model = Deep()
        for block in model.blocks:
            block.extend([nn.Tanh(), nn.Linear(WIDE, WIDE), nn.Tanh()])
        shard_fn, x = (
            ff.shard(model, remat=remat, compile={"backend": "aot_eager"}),
            torch.randn(1024, WIDE).requires_grad_(),
        )
        params, step = shard_fn.init(), ff.grad(shard_fn)
        step(params, x)
        return peak_bytes(lambda: step(params, x), shard_fn.device)

    assert peak(True) < 0.6 * peak(False)


@on_ranks(2)
def test_nothing_lingers():
    model = Tower(run=non_reentrant)
    before = [(type(it), dict(vars(it))) for it in (*model.modules(), *model.parameters())]
    shard_fn = ff.shard(model, compile={"backend": "aot_eager"})
    step = ff.grad(shard_fn.method(squared))
    for is_first in (True, False):
        params = shard_fn.init()
        shard = weakref.ref(params["blocks.0.0.weight"]._local_tensor.untyped_storage())
        gc.disable()
        try:
            step(params)
            del params
            if is_first:  # The compiler leaves cycles.
                gc.collect()
            assert shard() is None
        finally:
            gc.enable()
        assert [(type(it), vars(it)) for it in (*model.modules(), *model.parameters())] == before


# ---- The real compiler


def assert_llama_trains(**options):
    program = functools.partial(Program, loss=next_token, tolerance=2e-4, options={"compile": True, **options})
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert_trains_alike(lambda: program(llama()), (True,))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1


def under_autocast(model):
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        return model(row())


@pytest.mark.slow
@on_ranks(1, device="cpu")
def test_inductor():
    assert_llama_trains()


@pytest.mark.skipif(not EXHAUSTIVE, reason="only with EXHAUSTIVE=1")
@on_ranks(2, device="cpu")
def test_inductor_with_remat_and_autocast():
    assert_llama_trains(remat="selective")
    assert_within_the_window(under_autocast, True)


@pytest.mark.parametrize("remat", [False, True, "selective"])
@needs_gpu("Triton")
@on_ranks(1, 2, device="cuda")
def test_inductor_on_gpus(remat):
    assert_llama_trains(remat=remat)


@needs_gpu("Triton")
@on_ranks(2, device="cuda")
def test_memory_on_gpus():
    assert_within_the_window(under_autocast, {"mode": "reduce-overhead"})
