"""A model that changes after sharding is followed or refused, and is never run or saved as its old self."""

import copy
import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import functional_fsdp as ff
from tests.harness.programs import llama_lora, normed
from tests.harness.ranks import device, on_ranks, rank
from tests.harness.reference import WIDTH, Tower, assert_same, average_gradients, batch, build, seed, squared


class Lower(nn.Module):
    def forward(self, weight):
        return weight.tril()


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight

    def right_inverse(self, weight):
        return weight / 2


def small():
    return Tower(normed, depth=2).eval()


def pruned(model, amount=0.4):
    prune.l1_unstructured(model.head, "weight", amount)


def swap_blocks(model):
    model.blocks[0], model.blocks[1] = model.blocks[1], model.blocks[0]


def resize(model):
    model.head.weight.data, model.head.bias.data = model.head.weight.data[:3], model.head.bias.data[:3]


FOLLOWED = {
    "pruned": pruned,
    "pruned twice": lambda model: (pruned(model), pruned(model)),
    "parametrized": lambda model: parametrize.register_parametrization(model.stem, "weight", Lower()),
    "a block removed": lambda model: model.blocks.pop(0),
    "blocks swapped": swap_blocks,
    "a buffer added": lambda model: model.stem.register_buffer("count", torch.ones(2)),
}
REFUSED = {
    "pruned for good": (lambda model: (pruned(model), prune.remove(model.head, "weight")), r"head\.weight got new"),
    "inverted": (lambda model: parametrize.register_parametrization(model.stem, "weight", Doubled()), "got new data"),
    "resized": (resize, r"head\.weight is \(3, 6\), not \(5, 6\)"),
    "a new head": (lambda model: setattr(model, "head", nn.Linear(WIDTH, 5)), r"head\.weight.* joined"),
    "a new weight": (lambda model: setattr(model.head, "bias", nn.Parameter(model.head.bias.data * 2)), r"head\.bias"),
    "weight norm": (lambda model: parametrizations.weight_norm(model.head), "original0"),
}


def assert_refused(shard_fn, params, words, folder, x=None):
    for attempt in (
        lambda: shard_fn(params, batch() if x is None else x),
        lambda: ff.full_state_dict(params),
        lambda: ff.export(params, folder / "export"),
        lambda: ff.save(folder / "checkpoint", {"params": params}),
    ):
        with pytest.raises(RuntimeError, match=words):
            attempt()


@pytest.mark.parametrize("change", FOLLOWED)
@on_ranks(3)
def test_shard_follows(change, tmp_path):
    model, plain, x = build(small), build(small), batch()
    shard_fn = ff.shard(model)
    params = shard_fn.init()
    for it in (model, plain):
        FOLLOWED[change](it)
    params = params | {"stem.bias": plain.stem.bias.data.add_(1)}
    torch.testing.assert_close(shard_fn(params, x), plain(x))
    state = ff.full_state_dict(params)
    assert list(state) == list(plain.state_dict())
    assert_same(state, plain.state_dict(), 0)
    ff.export(params, tmp_path / "model.safetensors", progress=False)
    assert_same(load_file(tmp_path / "model.safetensors"), state, 0)
    with pytest.raises(RuntimeError, match="Shard it again"):
        ff.save(tmp_path / "checkpoint", params)
    shard_fn = ff.shard(model)
    ff.save(tmp_path / "checkpoint", params := shard_fn.init(ff.full_state_dict(params)))
    torch.testing.assert_close(shard_fn(params, x), plain(x))


@pytest.mark.sample(cpu=3)
@pytest.mark.parametrize("change", FOLLOWED)
@on_ranks(3)
def test_adopt_follows(change, tmp_path):
    model, plain = build(small), build(small)
    adopted = ff.adopt(model)
    taken, start = adopted.params, adopted.params.copy()
    for it in (model, plain):
        FOLLOWED[change](it)
    first = copy.deepcopy(plain.state_dict())
    for it in (model, plain):
        seed(0)
        it(batch(), [0] * rank()).square().mean().backward()
        if it is plain:
            average_gradients(plain)
        torch.optim.SGD(it.parameters(), 0.1).step()
    assert_same(ff.full_state_dict(adopted.params), plain.state_dict())
    with pytest.raises(RuntimeError, match=r"Take adopted\.params again"):
        ff.save(tmp_path / "checkpoint", taken)
    assert_same(ff.full_state_dict(start), build(small).state_dict(), 0)
    ff.save(tmp_path / "checkpoint", adopted.params)
    if change != "blocks swapped":  # Keys that fit the present model are taken as its own.
        adopted.load(start)
        assert_same(ff.full_state_dict(adopted.params), first, 0)
    adopted.load(ff.load(tmp_path / "checkpoint", adopted.params))
    state = adopted.release().state_dict()
    assert all(type(value) is torch.Tensor for value in state.values())
    assert_same(state, plain.state_dict())


@pytest.mark.parametrize("change", REFUSED)
@on_ranks(3)
def test_shard_refuses(change, tmp_path):
    make, words = REFUSED[change]
    for donate in (False, True):
        shard_fn = ff.shard(model := small())
        params = shard_fn.init(donate=donate)
        if rank() == 1:
            make(model)
        assert_refused(shard_fn, params, words, tmp_path)


@pytest.mark.parametrize("change", ["a new head", "a new weight"])
@on_ranks(3)
def test_adopt_refuses_new_weights_and_releases_them(change):
    model, plain, x = build(small), build(small), batch()
    adopted = ff.adopt(model)
    for it in (model, plain):
        build(lambda it=it: REFUSED[change][0](it))
    for attempt in (lambda: model(x), lambda: adopted.params):
        with pytest.raises(RuntimeError, match=r"head\..* joined"):
            attempt()
    assert all(type(value) is torch.Tensor for value in adopted.release().state_dict().values())
    torch.testing.assert_close(model(x), plain(x))


@on_ranks(2)
def test_pruning_again_is_refused_until_init(tmp_path):
    pruned(model := build(small))
    shard_fn, x = ff.shard(model), batch()
    params = shard_fn.init()
    pruned(model)
    assert_refused(shard_fn, params, r"head\.weight_mask got new data", tmp_path)
    torch.testing.assert_close(shard_fn(shard_fn.init(), x), model(x))


class Folding(nn.Linear):
    """Its adapter starts at zero, so merging leaves the model's own weight as it is."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.delta = nn.Parameter(torch.zeros(WIDTH, WIDTH))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += (-1 if mode else 1) * self.delta.detach()
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x @ self.delta.T if self.training else 0)


@pytest.mark.parametrize("donate", [False, True])
@on_ranks(3)
def test_a_merge_by_eval_must_be_made_in_a_call(donate, tmp_path):
    shard_fn, x = ff.shard(model := Tower(Folding, depth=2)), batch()
    params = shard_fn.init(donate=donate) | {"blocks.1.delta": torch.ones(WIDTH, WIDTH)}
    want = shard_fn(params, x)
    model.eval()
    assert_refused(shard_fn, params, r"blocks\.0\.training, blocks\.1\.training changed", tmp_path)
    model.train()
    _, merged = ff.with_state(shard_fn.method("eval"))(params)
    torch.testing.assert_close(shard_fn(merged, x), want)
    with pytest.raises(RuntimeError, match="merges an adapter"):
        shard_fn(params, x)
    model.train()
    with pytest.raises(RuntimeError, match="merges an adapter"):
        shard_fn(merged, x)
    torch.testing.assert_close(shard_fn(params, x), want)


class Fusing(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.delta = nn.Parameter(torch.ones(WIDTH, WIDTH))

    @torch.no_grad()
    def fuse(self):
        self.weight += self.delta
        del self.delta

    def forward(self, x):
        return super().forward(x) + (x @ self.delta.T if hasattr(self, "delta") else 0)


@on_ranks(2)
def test_a_merge_that_deletes_its_adapter_is_refused(tmp_path):
    shard_fn = ff.shard(model := Tower(Fusing, depth=1))
    params = shard_fn.init()
    model.blocks[0].fuse()
    assert_refused(shard_fn, params, r"blocks\.0\.delta changed", tmp_path)


class Caching(nn.Linear):
    is_folded = False

    def forward(self, x):
        if not self.is_folded:
            self.register_buffer("table", torch.arange(5.0))
            self.is_folded = True
        return super().forward(x) + self.table


@on_ranks(2)
def test_what_a_call_caches_is_no_change(tmp_path):
    shard_fn, x = ff.shard(model := Caching(WIDTH, 5)), batch()
    params = shard_fn.init()
    torch.testing.assert_close(shard_fn(params, x), shard_fn(params, x))
    ff.save(tmp_path / "checkpoint", params)
    assert list(ff.full_state_dict(ff.load(tmp_path / "checkpoint", params))) == list(model.state_dict())


@on_ranks(2)
def test_a_part_of_the_params_outlives_a_new_weight(tmp_path):
    part = ff.shard(model := build(small)).init().freeze("blocks").trainable()
    model.adapter = nn.Linear(2, 2)
    ff.save(tmp_path / "checkpoint", part)
    assert_same(ff.full_state_dict(part), {name: model.get_parameter(name) for name in part}, 0)


@on_ranks(2)
def test_a_merge_by_peft_is_refused(tmp_path):
    model, x = build(llama_lora).model, torch.tensor([[3, 4, 5]])
    shard_fn = ff.shard(model)
    params = shard_fn.init()
    want = shard_fn(params, x).logits
    model.eval().merge_adapter()
    assert_refused(shard_fn, params, "merged_adapters", tmp_path, x)
    model.unmerge_adapter()
    torch.testing.assert_close(shard_fn(params, x).logits, want)


class FrozenNorms(Tower):
    def train(self, mode=True):
        super().train(mode).blocks.eval().requires_grad_(False)
        return self


@on_ranks(2)
def test_the_models_own_weights_may_be_trained_loaded_and_moved():
    model, x = build(lambda: FrozenNorms(normed, depth=2).train()), batch()
    shard_fn = ff.shard(model)
    params = shard_fn.init()
    want, state = shard_fn(params, x), ff.full_state_dict(params)

    def step_by_assignment():
        for weight in model.parameters():
            weight.data = weight.data - 1 if weight.requires_grad else weight.data

    for use in (
        lambda: setattr(model.head.bias, "data", state["head.bias"].to(device(), copy=True)),
        lambda: (squared(model).backward(), torch.optim.SGD(model.parameters(), 0.1).step(), model.eval()),
        step_by_assignment,
        lambda: (model.load_state_dict(state), model.train()),
        lambda: model.double().float(),
        lambda: model.head.double(),
    ):
        use()
        torch.testing.assert_close(shard_fn(params, x), want)
        assert_same(ff.full_state_dict(params), state, 0)
    model.load_state_dict(copy.deepcopy(state), assign=True)
    assert_same(ff.full_state_dict(params), state, 0)


@on_ranks(1)
def test_params_do_not_keep_the_model_alive():
    params = ff.shard(model := Tower(Folding)).init()
    references = [weakref.ref(model), weakref.ref(model.head.weight.untyped_storage())]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None] and "head.bias" in ff.full_state_dict(params)


@on_ranks(1)
def test_the_result_of_adopt_says_that_it_is_not_the_model():
    adopted = ff.adopt(nn.Sequential(nn.Linear(WIDTH, 2)))
    for slip in (
        lambda: adopted(batch()),
        lambda: adopted[0],
        lambda: adopted.parameters(),
        lambda: adopted.train(),
        lambda: setattr(adopted, "training", False),
        lambda: torch.optim.SGD(adopted, 0.1),
        lambda: nn.utils.clip_grad_norm_(adopted, 1.0),
        lambda: copy.deepcopy(adopted),
    ):
        with pytest.raises((TypeError, AttributeError), match=r"not the model.*adopted = ff\.adopt\(model\)"):
            slip()
    with pytest.raises(TypeError, match="sharded already"):
        ff.adopt(adopted)
    assert adopted and not hasattr(adopted, "forward")
