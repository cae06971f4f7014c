"""Params as a value, `init`, and the way back to a state dict."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_leaves, tree_map, tree_structure

import functional_fsdp as ff
from tests.harness.programs import Net, normed, tied_odd_vocabulary
from tests.harness.ranks import device, on_ranks, rank, world_size
from tests.harness.reference import WIDTH, Tower, assert_same, average_gradients, batch, build, seed, squared, used


def varied():
    model = Tower(normed, depth=2)
    model.scale, model.twin = nn.Parameter(torch.tensor(0.5)), model.head
    model.register_buffer("unsaved", torch.rand(2), persistent=False)
    model.stem.bias.requires_grad_(False)
    return model


@on_ranks(1, 3)
def test_structure():
    model = varied()
    params = ff.shard(model).init()
    assert list(params) == [name for name in model.state_dict() if not name.startswith("twin")]
    assert isinstance(params["head.weight"], DTensor) and params["head.weight"] is params.trainable()["head.weight"]
    assert (params["head.weight"].placements, params["scale"].placements) == ((Shard(0),), (Replicate(),))
    assert torch.equal(params["head.weight"].to_local(), model.head.weight.chunk(world_size())[rank()])
    assert type(params["blocks.0.1.running_mean"]) is torch.Tensor
    assert list(params.trainable()) == [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert list(params.freeze("blocks", "*.bias", "twin.weight").trainable()) == ["scale", "stem.weight"]
    assert "stem.bias" in params.unfreeze("stem").trainable()
    assert tree_structure(params) == tree_structure(params.copy()) != tree_structure(params.freeze("head"))
    assert "tied to twin.bias" in repr(params) and len(repr(params).splitlines()) < 16
    with pytest.raises(KeyError, match=r"tied to head\.weight"):
        params["twin.weight"]
    with pytest.raises(ValueError, match="'haed' matches no weight"):
        params.freeze("haed")
    with pytest.raises(TypeError):
        params["scale"] = params["scale"]


@on_ranks(1, 3)
def test_pytree_and_updates():
    model = varied()
    shard_fn = ff.shard(model)
    params, state = shard_fn.init(), model.state_dict()
    assert tree_map(lambda leaf: leaf.shape, params)["head.weight"] == (5, WIDTH)
    assert len(tree_leaves(params)) == len(params)
    assert_same(ff.full_state_dict(tree_map(lambda a, b: a + b, params, params)), {k: 2 * v for k, v in state.items()})
    wholes = tree_map(lambda leaf: leaf.full_tensor() if isinstance(leaf, DTensor) else leaf, params)
    assert_same(ff.full_state_dict(wholes), state, 0)
    updated = params | {"twin.bias": torch.arange(5.0, dtype=torch.float64), "scale": params["scale"] * 4}
    assert_same(
        ff.full_state_dict(updated),
        state | {"scale": torch.tensor(2.0)} | dict.fromkeys(["head.bias", "twin.bias"], torch.arange(5.0)),
    )
    for copied in (params.copy(), copy.deepcopy(params)):
        copied["head.bias"].zero_()
    assert_same(ff.full_state_dict(params), state, 0)


@on_ranks(3)
def test_init_takes_rank_zeros_model():
    want = build(varied)
    torch.manual_seed(rank())
    model = varied()
    before = copy.deepcopy(model)
    shard_fn = ff.shard(model)
    params = shard_fn.init()
    assert_same(ff.full_state_dict(params), want.state_dict(), 0)
    assert torch.equal(shard_fn.method(lambda model: model.unsaved + 0)(params), want.unsaved)
    assert_same(dict(model.named_buffers()) | model.state_dict(), dict(before.named_buffers()) | before.state_dict(), 0)


@on_ranks(1, 3)
def test_init_from_a_state_dict_and_donation():
    want, model, x = build(lambda: tied_odd_vocabulary().model), tied_odd_vocabulary().model, torch.arange(5)
    shard_fn = ff.shard(model)
    params = shard_fn.init(want.state_dict() if rank() == 0 else {}, donate=True)
    assert all(weight.is_meta for weight in model.parameters())
    torch.testing.assert_close(shard_fn(params, x), want(x))
    torch.testing.assert_close(shard_fn(shard_fn.init(params), x), want(x))
    model.load_state_dict(ff.full_state_dict(params), assign=True)
    torch.testing.assert_close(model.to(device())(x), want(x))
    torch.testing.assert_close(shard_fn(params, x), want(x))


class Versioned(nn.Linear):
    def get_extra_state(self):
        return {"version": 3}

    def set_extra_state(self, state):
        self.version = state["version"]


@on_ranks(1, 3)
def test_full_state_dict():
    model = Net(None, body=varied(), last=Versioned(2, 2))
    params = ff.shard(model).init()
    params = params | {"body.blocks.0.1.running_mean": torch.full((WIDTH,), rank() + 1.0)}
    state = ff.full_state_dict(params)
    assert list(state) == list(model.state_dict()) and state["body.blocks.0.1.running_mean"][0] == 1
    assert state["body.head.weight"].data_ptr() == state["body.twin.weight"].data_ptr()
    tensors = [value for value in state.values() if isinstance(value, torch.Tensor)]
    assert all(type(t) is torch.Tensor and t.is_cpu and t.untyped_storage().nbytes() == t.nbytes for t in tensors)
    torch.save(state, file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())), strict=True)
    assert model.last.version == 3
    narrow = ff.full_state_dict(params, rank0_only=True, dtype=torch.bfloat16)
    kinds = [narrow[f"body.{name}"].dtype for name in ("scale", "blocks.0.1.num_batches_tracked") if narrow]
    assert kinds == ([torch.bfloat16, torch.int64] if rank() == 0 else [])


@on_ranks(3)
def test_a_state_dict_hook_sees_the_params(tmp_path):
    def fuse(module, state, prefix, metadata):
        state["fused"] = torch.cat([state.pop("weight"), state.pop("bias")[:, None]], dim=1)

    model = nn.Linear(2, 4)
    model.register_state_dict_post_hook(fuse)
    params = tree_map(torch.ones_like, ff.shard(model).init(donate=True))
    assert_same(ff.full_state_dict(params), {"fused": torch.ones(4, 3)}, 0)
    with pytest.raises(ValueError, match="hook computes fused"):
        ff.export(params, tmp_path / "out")


@on_ranks(3)
def test_a_leaf_used_outside_a_call_gets_the_mean_gradient():
    def loss(call, weight, whole):
        seed(0)
        out = call(batch()) * whole(weight("scale").exp()) + batch() @ weight("head.weight").T
        return out.square().mean() * whole(weight("head.bias"))[rank()] + (rank() + 1) * weight("stem.weight").norm()

    model = build(varied).eval()
    shard_fn = ff.shard(model)
    grads = ff.grad(lambda p: loss(lambda x: shard_fn(p, x), p.get, lambda leaf: leaf.full_tensor()))(shard_fn.init())
    loss(model, model.get_parameter, lambda weight: weight).backward()
    assert_same(used(grads), average_gradients(model))


@on_ranks(3)
def test_gradients_pass_through_a_tree_map():
    model = build(lambda: Net(lambda net, x: net.body(x) * net.scale, body=Tower(), scale=nn.Parameter(torch.ones(()))))
    shard_fn, x = ff.shard(model), batch() + rank()
    model(x).square().mean().backward()
    want = average_gradients(model)
    for same in (lambda p: p | dict(p), lambda p: tree_map(lambda leaf: 2 * leaf - leaf, p)):
        grads = ff.grad(lambda params, same=same: shard_fn(same(params), x).square().mean())(shard_fn.init())
        assert_same(used(grads), want)


@on_ranks(3)
def test_a_number_read_from_shards_is_the_whole_weights():
    model = Tower()
    leaf, weight = ff.shard(model).init()["head.weight"], model.head.weight.detach()
    for read in (
        lambda w: w.norm().item(),
        lambda w: float(w.abs().mean()),
        lambda w: float(f"{w.sum():.4f}"),
        lambda w: torch.stack(torch._foreach_norm([w, w])).sum().item(),
        lambda w: w[:, 0].tolist(),
        lambda w: bool((w == weight.max()).any()),
    ):
        assert read(leaf) == pytest.approx(read(weight), rel=1e-3)
    norm = leaf.norm()
    if rank() == 1:
        assert norm.item() == pytest.approx(weight.norm().item())


@on_ranks(1, 3)
def test_all_sum_and_all_mean():
    count, series = world_size(), sum(range(world_size()))
    metrics = {
        "loss": torch.tensor([1.0, rank()]).half(),
        "tokens": 2**40 + rank(),
        "more": (rank() and 0.5, None, True),
    }
    metrics = dict(reversed(metrics.items())) if rank() else metrics
    total = ff.all_sum(metrics)
    assert (total["loss"].tolist(), total["loss"].dtype) == ([count, series], torch.float16)
    assert (total["tokens"], total["more"]) == (count * 2**40 + series, ((count - 1) / 2, None, count))
    assert ff.all_mean(rank()) == series / count and ff.all_sum([]) == []
    assert ff.grad(lambda x: ff.all_mean(x * x) * (1 + rank()))(torch.tensor(3.0)) == 6 * (1 + series / count)
    with pytest.raises(TypeError, match=r"\['name'\] must be a tensor or a number"):
        ff.all_sum({"name": "text"})


@on_ranks(3)
def test_a_mesh_of_some_ranks():
    mesh = DeviceMesh(device(), [0, 2])
    if rank() == 1:
        with pytest.raises(ValueError, match="not in the mesh"):
            ff.shard(Tower(), mesh=mesh)
    else:
        model, batches = build(Tower), [batch(), batch()]
        shard_fn = ff.shard(model, mesh=mesh)
        grads = ff.grad(lambda params: shard_fn(params, batches[rank() // 2]).square().mean())(shard_fn.init())
        model(torch.cat(batches)).square().mean().backward()
        assert_same(used(grads), {name: weight.grad for name, weight in model.named_parameters()})
    assert ff.shard(Tower()) and ff.all_sum(1) == 3


@on_ranks(2)
def test_nested_calls_and_two_params_of_one_model():
    student, teacher = build(lambda: (Tower(), Tower()))
    student_fn, teacher_fn = ff.shard(student), ff.shard(teacher)

    def distil(model, other, itself):
        seed(0)
        hidden = model.features(batch(), range(rank(), 4))
        return (model.head(hidden) * other(hidden) - itself(hidden)).square().mean()

    def loss(params, teachers):
        others = (lambda x: teacher_fn(teachers, x)), (lambda x: student_fn(teachers, x))
        return student_fn.method(distil)(params, *others)

    grads = ff.grad(loss, argnums=(0, 1))(student_fn.init(), teacher_fn.init())
    distil(student, teacher, teacher).backward()
    for got, model in zip(grads, (student, teacher), strict=True):
        assert_same(used(got), average_gradients(model))


@on_ranks(1, 2)
def test_bad_input_names_its_cause():
    model = Tower()
    shard_fn = ff.shard(model)
    params, state = shard_fn.init(), model.state_dict()
    shared = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    shared[1].weight = nn.Parameter(shared[0].weight.data.t())
    wider = Tower()
    wider.head = nn.Linear(WIDTH, 9)
    without = {name: value for name, value in state.items() if name != "stem.bias"}
    for attempt, error, words in [
        (
            lambda: shard_fn(ff.shard(nn.Linear(2, 2)).init(), batch()),
            ValueError,
            "missing: stem.weight.*\n.*unexpected: weight",
        ),
        (lambda: shard_fn(ff.shard(wider).init(), batch()), ValueError, r"head\.weight is \(9, 6\), not \(5, 6\)"),
        (lambda: shard_fn(params.freeze("stem").trainable(), batch()), ValueError, r"missing: stem\.weight"),
        (lambda: shard_fn(batch()), TypeError, "must be Params"),
        (lambda: shard_fn(tree_map(lambda leaf: None, params), batch()), TypeError, r"stem\.weight must be a tensor"),
        (
            lambda: params | {"head.bias": torch.ones(2), "tail": torch.ones(2)},
            ValueError,
            r"tail\n.*head\.bias is \(2,\)",
        ),
        (
            lambda: shard_fn.init(without | {"head.bias": torch.ones(2)}),
            ValueError,
            r"stem\.bias\n.*head\.bias is \(2,\)",
        ),
        (lambda: shard_fn.method("generate"), AttributeError, "generate"),
        (lambda: shard_fn.method("features", ranks=[7]), ValueError, "ranks must name"),
        (lambda: shard_fn.method(lambda m: (m(x) for x in [batch()]))(params), TypeError, "returned a generator"),
        (lambda: ff.with_state(squared), TypeError, "takes a shard_fn"),
        (lambda: ff.shard(state), TypeError, "takes an nn.Module"),
        (lambda: ff.shard(model, compute_dtype="bf16"), TypeError, "torch.bfloat16"),
        (lambda: ff.shard(model, remat="all"), ValueError, "selective"),
        (lambda: ff.shard(nn.LazyLinear(2)), ValueError, "no shape yet"),
        (lambda: ff.shard(shared), ValueError, "0.weight and 1.weight are two Parameters on the same memory"),
    ]:
        with pytest.raises(error, match=words):
            attempt()
    model.blocks[1].adapter = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match=r"blocks\.1\.adapter\.weight.* joined the model after shard"):
        shard_fn(params, batch())
    del model.blocks[1].adapter
    assert shard_fn(params, batch()).shape == (4, 5)


@on_ranks(1)
def test_alone_it_starts_nothing():
    shard_fn = ff.shard(Tower())
    params = shard_fn.init()
    ff.grad(shard_fn.method(squared))(params)
    assert not torch.distributed.is_initialized() and params._world.watchdog.counters.bytes_sent == 0


@on_ranks(1)
def test_the_parts_of_a_quantised_weight_stay_as_they_are(tmp_path):
    from tests.layout.test_quantised import Lora

    params = ff.shard(model := Lora("fp4", 64)).init()
    parts = {name: params[name].dtype for name in params if name.startswith("base.weight")}
    assert torch.float32 in parts.values()
    for cast in (params.copy(torch.bfloat16), ff.tree_cast(params, torch.bfloat16)):
        assert {name: cast[name].dtype for name in parts} == parts and cast["a.weight"].dtype == torch.bfloat16
    assert list(params.unfreeze("*").trainable()) == [n for n, _ in model.named_parameters() if n != "base.weight"]
    with pytest.raises(ValueError, match="a quantised model cannot be exported"):
        ff.export(params, tmp_path / "out")
