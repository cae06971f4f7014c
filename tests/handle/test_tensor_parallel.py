"""A model that `parallelize_module` has split, sharded over the other mesh dimension, against the plain model."""

import copy
import functools
import time

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import functional_fsdp as ff
from benchmarks.meters import peak_bytes
from tests.harness.ranks import Pool, device, on_ranks, rank
from tests.harness.reference import assert_same

WORDS, WIDTH, RATE = 11, 6, 0.1


@functools.cache
def mesh_of(shape=(2, 2), names=("dp", "tp")):
    return init_device_mesh(torch.get_default_device().type, shape, mesh_dim_names=names)


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, hidden=10, width=WIDTH, depth=3):
        super().__init__()
        self.embed = nn.Embedding(WORDS, width)
        self.blocks = nn.ModuleList(Block(width, hidden) for _ in range(depth))
        self.head = nn.Linear(width, WORDS)

    def forward(self, tokens, path=None):
        x = self.embed(tokens)
        for index in range(len(self.blocks)) if path is None else path:
            x = self.blocks[index](x)
        return self.head(x)


PLANS = {
    "columns and rows": lambda: {
        "embed": ColwiseParallel(output_layouts=Replicate()),
        "blocks.*.up": ColwiseParallel(),
        "blocks.*.down": RowwiseParallel(),
    },
    "uneven": lambda: {  # Local outputs would lose the sizes.
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "blocks.*.up": ColwiseParallel(use_local_output=False),
        "blocks.*.down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    },
    "sequence": lambda: {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate(), use_local_output=False),
    },
}


def pair(plan="uneven", mesh=None, **sizes):
    """The plain model, and a split copy."""
    torch.manual_seed(0)
    plain = Net(**{"hidden": 7 if plan == "uneven" else 10} | sizes)
    return plain, parallelize_module(copy.deepcopy(plain), (mesh or mesh_of())["tp"], PLANS[plan]())


def tokens(step, data_rank):
    generator = torch.Generator().manual_seed(10 * step + data_rank)
    return torch.randint(WORDS, (3, 4), generator=generator, device="cpu").to(torch.get_default_device())


def loss_of(model, step, data_rank, paths=False):
    path = [[0, 1, 2], [2, 0, 2], [1], []][(step + data_rank) % 4] if paths else None
    out = model(tokens(step, data_rank), path)
    return (out.full_tensor() if isinstance(out, DTensor) else out).float().square().mean()


def plain_step(plain, step, loss=loss_of, data_ranks=2):
    plain.zero_grad()
    losses = [loss(plain, step, data_rank) for data_rank in range(data_ranks)]
    (sum(losses) / data_ranks).backward()
    grads = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in plain.named_parameters()}
    torch.optim.SGD(plain.parameters(), RATE).step()
    return losses, grads


def assert_trains_alike(plain, split, loss=loss_of, data=None, steps=3, tolerance=1e-5, **options):
    data_rank, data_ranks = data or (mesh_of().get_local_rank("dp"), 2)
    shard_fn = ff.shard(split, **options)
    params = shard_fn.init(donate=True)
    for step in range(steps):
        losses, want = plain_step(plain, step, loss, data_ranks)
        value, grads = ff.value_and_grad(lambda p, s: loss(functools.partial(shard_fn, p), s, data_rank))(params, step)
        assert_same({"loss": value}, {"loss": losses[data_rank]}, tolerance)
        assert_same(ff.full_state_dict(grads), want, tolerance)
        params = params | {name: params[name] - RATE * grad for name, grad in grads.items()}
    assert_same(ff.full_state_dict(params), plain.state_dict(), tolerance)


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("plan", PLANS)
@on_ranks(4)
def test_training_matches_the_plain_model(plan):
    mesh = {"columns and rows": mesh_of()["dp"], "uneven": mesh_of(), "sequence": None}[plan]
    assert_trains_alike(*pair(plan), mesh=mesh)


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("plan", ["uneven", "sequence"])
@on_ranks(4)
def test_data_ranks_take_different_paths(plan):
    assert_trains_alike(*pair(plan), functools.partial(loss_of, paths=True), steps=4)


@on_ranks(4)
def test_init():
    plain, split = pair()
    want = copy.deepcopy(plain.state_dict())
    if mesh_of().get_local_rank("dp"):  # Only the first rank with each slice counts.
        with torch.no_grad():
            for weight in split.parameters():
                weight.add_(1)
    shard_fn = ff.shard(split)
    assert_same(ff.full_state_dict(shard_fn.init()), want, 0)
    doubled = {name: 2 * value for name, value in want.items()}
    assert_same(ff.full_state_dict(shard_fn.init(doubled if rank() == 0 else {})), doubled, 0)
    sliced = {name: 2 * value for name, value in split.state_dict().items()}
    params = shard_fn.init(sliced)
    assert_same(ff.full_state_dict(params), doubled, 0)
    assert_same(ff.full_state_dict(shard_fn.init(dict(params))), doubled, 0)
    with pytest.raises(ValueError, match="only its own slice of embed"):
        shard_fn.init(sliced if rank() == 0 else {})
    shard_fn.init(donate=True)
    assert split.embed.weight.is_meta and split.embed.weight.to_local().is_meta
    with pytest.raises(Exception, match="have no values"):
        shard_fn.init()


@on_ranks(4)
def test_a_seed_gives_the_values_that_it_gives_the_plain_model():
    with torch.device("meta"):
        plain, split = Net(7), Net(7)
    parallelize_module(split, mesh_of()["tp"], PLANS["uneven"]())
    got, want = (ff.full_state_dict(ff.shard(model).init(seed=3)) for model in (split, plain))
    assert_same(got, want, 0)


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("options", [{"remat": True}, {"remat": "selective"}, {"offload": True}], ids=str)
@on_ranks(4)
def test_options(options):
    assert_trains_alike(*pair("sequence"), steps=2, **options)


@on_ranks(4)
def test_compute_dtype():
    plain, split = pair("sequence")
    assert_trains_alike(plain, split, steps=1, tolerance=2e-2, compute_dtype=torch.bfloat16)
    shard_fn = ff.shard(pair()[1], compute_dtype=torch.bfloat16)
    x = torch.randn(3, WIDTH, generator=torch.Generator(device()).manual_seed(0))
    out = shard_fn.method(lambda model: model.head(x))(shard_fn.init())  # A float32 activation meets the weight.
    assert out.dtype == torch.bfloat16


@on_ranks(4)
def test_a_loss_that_is_no_output_recomputes_with_the_calls_weights():
    plain, split = pair("sequence")
    shard_fn, found = ff.shard(split, remat=True), []
    params, x = shard_fn.init(donate=True), torch.randn(3, 4, WIDTH, generator=torch.Generator(device()).manual_seed(0))
    mine = x.chunk(2, 1)[mesh_of().get_local_rank("tp")].clone().requires_grad_()
    shard_fn.method(lambda model: found.append(model.blocks[0](mine)))(params)
    found[0].square().sum().backward()
    plain.blocks[0](x.requires_grad_()).square().sum().backward()
    assert_same({"x": mine.grad}, {"x": x.grad.chunk(2, 1)[mesh_of().get_local_rank("tp")]})


@on_ranks(4)
def test_a_split_weight_behaves_as_the_parameter():
    plain, split = pair()
    alias, kept, seen = split.head.weight, [], []
    alias.register_hook(lambda grad: seen.append(grad.placements))
    shard_fn = ff.shard(split)
    params = shard_fn.init()
    doubled, want = params | {"head.weight": 2 * params["head.weight"]}, 2 * plain.head.weight

    def look(model):
        weight = model.head.weight
        kept.append(weight)
        assert isinstance(weight, nn.Parameter) and weight.is_leaf and weight.requires_grad
        assert (weight.device_mesh, weight.placements) == (mesh_of()["tp"], (Shard(0),))
        return {"slot": weight, "alias": alias.full_tensor(), "kept": kept[0] * 1}

    shard_fn.method(look)(params)
    out = shard_fn.method(look)(doubled)
    assert type(out["slot"].to_local()) is torch.Tensor
    assert_same(out, dict.fromkeys(out, want))
    grads = ff.grad(lambda p: shard_fn.method(lambda model: alias.square())(p).full_tensor().sum())(params)
    assert_same({"": ff.full_state_dict(grads)["head.weight"]}, {"": want})
    assert seen == [(Shard(0),)]


@on_ranks(4)
def test_freezing_for_a_while_and_a_loss_that_is_a_dtensor():
    def loss(model, x):
        model.head.requires_grad_(False)
        first = model.head(x)
        model.head.requires_grad_(True)
        return (first.square() + model.head(x)).sum()

    plain, split = pair("sequence")
    shard_fn, x = ff.shard(split), torch.randn(3, 4, WIDTH, generator=torch.Generator(device()).manual_seed(0))
    value, grads = ff.value_and_grad(shard_fn.method(loss))(shard_fn.init(), x.chunk(2, 1)[rank() % 2])
    (want := loss(plain, x)).backward()
    got = {"loss": value, "head": ff.full_state_dict(grads)["head.weight"]}
    assert_same(got, {"loss": want, "head": plain.head.weight.grad})


@on_ranks(4)
def test_with_state():
    def write(model, amount=1):
        with torch.no_grad():
            model.head.weight.mul_(3)
            model.blocks[0].down.weight.data = model.blocks[0].down.weight + amount

    plain, split = pair()
    shard_fn = ff.shard(split)
    params, writing = shard_fn.init(), ff.with_state(shard_fn.method(write))
    write(plain)
    assert_same(ff.full_state_dict(writing(params)[1]), plain.state_dict())
    with pytest.raises(RuntimeError, match="wrote different values to blocks"):
        writing(params, int(rank() == 3))
    with pytest.raises(RuntimeError, match="the call wrote to"):
        shard_fn.method(write)(params)


@on_ranks(4)
def test_adopt():
    plain, split = pair()
    optimizers = [torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4) for model in (plain, split)]
    adopted, data_rank = ff.adopt(split), mesh_of().get_local_rank("dp")
    for step in range(3):
        if step == 2:  # The gradients of one data rank are then no longer averaged.
            adopted.release()
            optimizers[1].param_groups[0]["foreach"] = False  # PyTorch cannot batch split weights with plain ones.
            assert split.head.weight.placements == split.head.weight.grad.placements == (Shard(0),)
        for optimizer in optimizers:
            optimizer.zero_grad()
        ((loss_of(plain, step, 0) + loss_of(plain, step, int(step < 2))) / 2).backward()
        loss_of(split, step, data_rank * (step < 2)).backward()
        if step < 2:
            norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.5).item() for model in (plain, split)]
            assert norms[0] == pytest.approx(norms[1], rel=1e-4)
        for optimizer in optimizers:
            optimizer.step()
        assert_same(ff.full_state_dict(adopted.params) if step < 2 else split.state_dict(), plain.state_dict(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("passes", [1, 2])
@on_ranks(4)
def test_peak_is_a_few_slices_of_blocks_above_the_shards(passes):
    depth, width = 24, 256
    shard_fn = ff.shard(pair("columns and rows", hidden=width, width=width, depth=depth)[1])
    params, x = shard_fn.init(donate=True), tokens(0, 0)[:1, :1]
    step = functools.partial(
        ff.grad(shard_fn.method(lambda model: sum(model(x).square().mean() for _ in range(passes)))), params
    )
    step()
    slices = peak_bytes(step, shard_fn.device) / (4 * width**2)
    assert depth / 2 <= slices <= depth / 2 + 9, slices  # The first term is this rank's gradients.


@on_ranks(4)
def test_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    def loss(model, step, data_rank):
        ids = tokens(step, data_rank)
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    plain = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_key_value_heads=2, **sizes))
    plan = {f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    plan |= {"model.embed_tokens": RowwiseParallel(input_layouts=Replicate())}
    plan |= {"lm_head": ColwiseParallel(output_layouts=Replicate())}
    assert_trains_alike(plain, parallelize_module(copy.deepcopy(plain), mesh_of()["tp"], plan), loss, steps=2)


@on_ranks(4)
def test_three_dimensions_and_no_dimension_to_shard_over():
    hybrid = mesh_of((2, 1, 2), ("replicate", "shard", "tp"))
    assert_trains_alike(*pair(mesh=hybrid), data=(hybrid.get_local_rank("replicate"), 2), steps=1)
    assert_trains_alike(*pair(mesh=mesh_of((4,), ("tp",)), hidden=5), data=(0, 1), steps=1)  # One slice is empty.


@on_ranks(4)
def test_what_cannot_be_followed_is_refused():
    mesh, models = mesh_of()["tp"], [nn.Linear(4, 4, bias=False) for _ in range(4)]
    models[0].weight = nn.Parameter(DTensor.from_local(torch.ones(4, 4), mesh, [Partial()]))
    models[1].register_buffer("table", DTensor.from_local(torch.ones(4), mesh))
    parallelize_module(models[2], mesh, ColwiseParallel())
    models[2].transposed = models[2].weight.t()
    fully_shard(models[3], mesh=mesh)
    for model, words in zip(models, ["is placed as", "buffer table", "keeps a view", "already sharded"], strict=True):
        with pytest.raises(ValueError, match=words):
            ff.shard(model)


def fails(model, culprits):
    x = model.embed(tokens(0, 0))
    if rank() in culprits:
        raise KeyError("a bad batch")
    return model.head(model.blocks[0](x))


@on_ranks(4)
def test_an_exception_on_one_data_rank_reaches_all_and_the_next_call_works():
    plain, split = pair()
    shard_fn = ff.shard(split)
    params = shard_fn.init()
    with pytest.raises(KeyError, match="a bad batch"):
        shard_fn.method(fails)(params, (2, 3))
    assert_same({"": shard_fn(params, tokens(0, 0))}, {"": plain(tokens(0, 0))})


def one_rank_fails():
    shard_fn = ff.shard(pair()[1])
    try:
        shard_fn.method(fails)(shard_fn.init(), (3,))
    except Exception as error:
        return str(error)


def one_data_rank_is_slow():
    def run(model):
        for _ in range(1 + 2 * mesh_of().get_local_rank("dp")):
            model(tokens(0, 0))
        time.sleep(7 * mesh_of().get_local_rank("dp"))

    shard_fn = ff.shard(pair()[1])
    shard_fn.method(run)(shard_fn.init())


@pytest.mark.slow
def test_a_slow_team_is_waited_for_and_a_failed_partner_is_not():
    with Pool(4) as pool:
        pool.run(one_data_rank_is_slow)
        messages = pool.run(one_rank_fails)  # Rank 2 is then in a collective of the model's own.
    assert all(messages.values()) and "a bad batch" in messages[3], messages
