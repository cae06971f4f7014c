"""`named_weights` gives every rank what `export` writes."""

import copy
import gc
import itertools
import weakref

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import functional_fsdp as ff
from tests.harness.meshes import set_up
from tests.harness.ranks import device, on_ranks, rank
from tests.harness.reference import assert_same, shards
from tests.storage.test_checkpoint import Net
from tests.storage.test_export import lora, trained
from tests.storage.test_load import TOKENS, tiny


def with_lora():
    import peft

    return peft.get_peft_model(tiny("llama"), lora()).eval()


def with_own_buffers():
    model = Net()
    model.register_buffer("seen", torch.zeros(2))
    return model


CASES = {
    "plain": (with_own_buffers, {"dtype": torch.bfloat16, "rename": {"^gate": "door"}}),
    "experts": (lambda: tiny("mixtral"), {"dtype": torch.float16}),
    "adapter": (with_lora, {}),
    "merged": (with_lora, {"merge": True, "dtype": torch.bfloat16}),
}


@on_ranks(1, 3)
@pytest.mark.parametrize("case", CASES)
def test_every_rank_gets_what_export_writes(tmp_path, case):
    make, options = CASES[case]
    _shard_fn, params = trained(make())
    if "seen" in params:
        params = params | {"seen": torch.full((2,), rank() + 1.0)}
    before = shards(params)
    ff.export(params, tmp_path / "all.safetensors", progress=False, **options)
    got = dict(ff.named_weights(params, **options))
    assert_same(got, load_file(tmp_path / "all.safetensors"), tolerance=0)
    for tensor in got.values():
        assert type(tensor) is torch.Tensor and tensor.device.type == device() and tensor.is_contiguous()
        assert not tensor.requires_grad
        tensor.zero_()
    assert_same(shards(params), before, tolerance=0)


@on_ranks(3)
@pytest.mark.parametrize("options", [{}, {"offload": True}], ids=["usual", "offload"])
def test_a_second_model_follows_an_adopted_one_step_by_step(options):
    policy, tokens = with_lora(), TOKENS.to(device())
    engine = copy.deepcopy(policy).unload()
    adopted = ff.adopt(policy, **options)
    optimizer = torch.optim.SGD(policy.parameters(), lr=1)
    for _ in range(2):
        policy(tokens + rank(), labels=tokens).loss.backward()
        optimizer.step()
        want = policy(tokens).logits
        assert not torch.allclose(engine(tokens).logits, want, atol=1e-4)
        for name, tensor in ff.named_weights(adopted.params, merge=True):
            assert tensor.device.type == device() and torch.is_grad_enabled()
            engine.get_parameter(name).data.copy_(tensor)
        assert_same({"logits": engine(tokens).logits}, {"logits": want})


@pytest.mark.slow
@on_ranks(4, device="cpu")
@pytest.mark.parametrize("mesh", ["replicate=2 shard=2", "shard=2 tp=2"])
def test_on_a_mesh(mesh):
    params = (setup := set_up(mesh)).shard_fn.init()
    assert_same(dict(ff.named_weights(params)), setup.plain.state_dict(), tolerance=0)


@on_ranks(3)
def test_it_keeps_no_weight_and_each_rank_may_choose_its_own():
    _shard_fn, params = trained(tiny("llama"))
    want, storages = ff.full_state_dict(params), []
    wanted = ["mlp", "layers.1", "nothing"][rank()]
    for name, tensor in ff.named_weights(params, rename=lambda name: name if wanted in name else None):
        assert not any(storage() for storage in storages)
        assert torch.equal(tensor.cpu(), want[name])
        storages.append(weakref.ref(tensor.untyped_storage()))
    assert len(storages) == sum(wanted in name for name in want)


@on_ranks(3)
@pytest.mark.parametrize("counts", [(2, 2, 2), (None, 0, 0), (1, None, 3)], ids=str)
def test_ranks_may_stop_early(counts):
    _shard_fn, params = trained(Net())
    want = list(ff.named_weights(params))[: counts[rank()]]
    got = dict(itertools.islice(ff.named_weights(params), counts[rank()]))
    dist.barrier()
    assert_same(got, dict(want), tolerance=0)


@on_ranks(3)
def test_a_consumer_that_raises_lets_the_others_finish():
    def load_weights(weights):
        for count, _ in enumerate(weights):
            if rank() == 1 and count == 1:
                raise KeyError
        return count + 1

    _shard_fn, params = trained(Net())
    try:
        count = load_weights(ff.named_weights(params))
    except KeyError:
        count = 0
    assert ff.all_sum(count) == 2 * len(params)


@on_ranks(3)
def test_an_iterator_that_is_kept_gives_an_error_or_does_no_harm():
    shard_fn, params = trained(Net())
    weights = ff.named_weights(params)
    with pytest.raises(ff.RankError, match="reading from named_weights"):
        list(weights) if rank() else shard_fn(params, torch.arange(3))
    del weights
    cycle = [ff.named_weights(params)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    if rank() == 0:
        gc.collect()
    assert len(dict(ff.named_weights(params))) == len(params)


@on_ranks(3)
def test_bad_arguments_raise_at_once_on_all_ranks():
    _shard_fn, params = trained(Net())
    with pytest.raises(TypeError, match="must be Params"):
        ff.named_weights(Net())
    with pytest.raises(ValueError, match="peft model"):
        ff.named_weights(params, merge=rank() == 1)
    with pytest.raises(ff.RankError, match="different things"):
        ff.named_weights(params, dtype=torch.float16 if rank() else None)
