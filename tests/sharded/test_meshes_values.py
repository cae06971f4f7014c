"""What is done with Params outside a call is right on every mesh, and keeps their copies equal."""

import pytest
import torch
from torch import nn

import functional_fsdp as ff
from tests.harness.meshes import assert_copies_agree, batch_of, moments, set_up
from tests.harness.ranks import on_ranks, rank
from tests.harness.reference import assert_same, used, whole

MESHES = pytest.mark.parametrize("mesh", ["replicate=2 shard=2", "shard=2 tp=2", "replicate=2 shard=1 tp=2"])


@pytest.mark.sample(cpu=3)
@MESHES
@pytest.mark.parametrize("kind", ["AdamW", "Muon", "Adafactor"])
@on_ranks(4)
def test_clipped_steps(mesh, kind):
    setup, cls = set_up(mesh), getattr(torch.optim, kind)
    others = {"optimizer": torch.optim.AdamW}
    optimizer = ff.optimizer(cls, lr=0.01, groups=lambda name, leaf: {} if leaf.ndim == 2 else others)
    weights = list(setup.plain.parameters())
    theirs = (
        cls([w for w in weights if w.ndim == 2], lr=0.01),
        torch.optim.AdamW([w for w in weights if w.ndim < 2], lr=0.01),
    )
    params = setup.shard_fn.init()
    state = optimizer.init(params)
    for step in range(3):
        grads, norm = ff.clip_by_global_norm(ff.grad(setup.loss)(params, step), 0.05)
        setup.plain.zero_grad()
        setup.plain_loss(step).backward()
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(weights, 0.05))
        assert_same(wholes := used(grads), {name: weight.grad for name, weight in setup.plain.named_parameters()})
        for name, weight in setup.plain.named_parameters():  # Muon rounds to bfloat16, which magnifies a last bit.
            weight.grad = wholes[name].to(weight.device)
        params, state = optimizer.step(params, grads, state, donate=True)
        for one in theirs:
            one.step()
    assert_same(ff.full_state_dict(params), setup.plain.state_dict())
    assert_copies_agree(dict(params) | moments(state))
    skipped, _ = optimizer.step(params, grads, state, skip=rank() == 3)
    assert_same(ff.full_state_dict(skipped), ff.full_state_dict(params), 0)


@pytest.mark.sample(cpu=2)
@MESHES
@on_ranks(4)
def test_sums_count_each_ranks_data_once(mesh):
    setup = set_up(mesh)
    params, numbers = setup.shard_fn.init(), range(setup.count)
    assert ff.all_sum({"tokens": 10 + setup.number}) == {"tokens": sum(10 + number for number in numbers)}
    torch.testing.assert_close(ff.all_mean(setup.loss(params)), setup.plain_loss())
    grads = ff.grad(lambda params: ff.all_mean(setup.loss(params)).square() * (1 + setup.number))(params)
    assert_same(used(grads), setup.plain_grads(setup.mean(lambda number: setup.plain_loss().square() * (1 + number))))
    batches = [[batch_of(number, at) for at in range(2 * number)] for number in numbers]
    value, grads = ff.accumulate(ff.value_and_grad(setup.shard_fn))(params, batches[setup.number])
    want = torch.stack([setup.plain(x) for own in batches for x in own]).mean()
    assert_same(used(grads) | {"value": value}, setup.plain_grads(want) | {"value": want})


@MESHES
@on_ranks(4)
def test_norms_and_products_and_their_derivatives(mesh):
    setup = set_up(mesh)
    params, weights = setup.shard_fn.init().trainable(), list(setup.plain.parameters())
    flat = torch.cat([weight.flatten() for weight in weights])
    for tree in (params, dict(params), [params["up.weight"].full_tensor(), params.freeze("up.weight").trainable()]):
        torch.testing.assert_close(ff.global_norm(tree), flat.norm())
        torch.testing.assert_close(ff.tree_dot(tree, tree), flat @ flat)

    def loss(params):
        clipped, norm = ff.clip_by_global_norm(params, 1.0)
        return ff.tree_dot(clipped, ff.tree_map(torch.sin, params)) * norm.sqrt() * (1 + setup.number)

    want = setup.mean(lambda number: flat / (flat.norm() + 1e-6) @ flat.sin() * flat.norm().sqrt() * (1 + number))
    grads = ff.grad(loss)(params)
    assert_same(used(grads), setup.plain_grads(want))
    assert_copies_agree(grads)


@on_ranks(4)
def test_higher_derivatives():
    setup = set_up("replicate=2 shard=2")
    params = setup.shard_fn.init()
    first = setup.plain_grads(setup.plain_loss(), create_graph=True)
    norm = torch.cat([grad.flatten() for grad in first.values()]).norm()
    want = sum((grad / (norm + 1e-6) * 0.01 * setup.plain.get_parameter(name)).sum() for name, grad in first.items())
    got = ff.grad(lambda p: ff.tree_dot(ff.clip_by_global_norm(ff.grad(setup.loss)(p), 0.01)[0], p.trainable()))(params)
    assert_same(used(got), setup.plain_grads(want), 1e-4)
    _, slope = ff.jvp(setup.loss, (params,), (params.trainable(),))
    own = setup.plain_grads(setup.plain(batch_of(setup.number)))
    torch.testing.assert_close(slope, sum((grad * setup.plain.get_parameter(name)).sum() for name, grad in own.items()))


@on_ranks(4)
def test_a_second_derivative_of_a_split_model_is_right_or_refused():
    """In PyTorch 2.13, the backward pass of a tensor-parallel layer's input leaves the graph."""
    setup = set_up("shard=2 tp=2")
    params = setup.shard_fn.init()
    first = setup.plain_grads(setup.plain_loss(), create_graph=True)
    want = setup.plain_grads(torch.cat([grad.flatten() for grad in first.values()]).norm())
    try:
        assert_same(used(ff.grad(lambda params: ff.global_norm(ff.grad(setup.loss)(params)))(params)), want, 1e-4)
    except RuntimeError as error:
        assert "not itself differentiable" in str(error)
    assert_same(used(ff.grad(setup.loss)(params)), first)


@MESHES
@on_ranks(4)
def test_leaves_used_outside_a_call_get_the_mean_gradient(mesh):
    def extra(get, number):
        x = batch_of(number)
        hidden = (x @ get("up.weight").T + get("up.bias")).tanh() @ get("down.weight").T * get("scale").exp()
        norms = get("down.weight").norm() + get("head.weight").abs().mean() + get("gate.weight").sum()
        return hidden.square().mean() + x[0, 0] * norms + (x[0] * (get("norm.weight") / get("up.bias").norm())).sum()

    setup = set_up(mesh)
    grads = ff.grad(lambda params: setup.loss(params) + extra(params.get, setup.number))(setup.shard_fn.init())
    want = setup.plain_loss() + setup.mean(lambda number: extra(setup.plain.get_parameter, number))
    assert_same(used(grads), setup.plain_grads(want))
    assert_copies_agree(grads)
    params = setup.shard_fn.init()
    assert_copies_agree(ff.grad(lambda params: params["norm.weight"].to_local().sum() * rank())(params))


EDITS = [
    lambda w: w.mul_(2).add_(torch.arange(w.shape[1])),
    lambda w: w[3].zero_(),
    lambda w: w[:, 1].fill_(3),
    lambda w: w[1:5, 2:6].neg_(),
    lambda w: w.T[2].add_(1),
    lambda w: w.view(-1)[5:20].mul_(0.5),
    lambda w: w.__setitem__((slice(2), 0), 7.0),
    lambda w: w.tril_(2),
    lambda w: w.cumsum_(0),
    lambda w: w.renorm_(2, 1, 1.0),
    lambda w: w.scatter_reduce_(0, torch.tensor([[4, 0, 5]]), torch.ones(1, 3), "sum"),
    lambda w: torch.cumsum(w * 1, 1, out=w),
    lambda w: w.normal_(),
    lambda w: nn.init.kaiming_uniform_(w),
    lambda w: nn.functional.dropout(w, 0.5, inplace=True),
    lambda w: w + torch.randn_like(w),
    lambda w: torch.bernoulli(w.sigmoid()),
    lambda w: w.copy_(torch.ones(w.shape).triu()),
]


@pytest.mark.sample(cpu=1)
@pytest.mark.parametrize("mesh", ["", "replicate=2 shard=2", "shard=2 tp=2"])
@on_ranks(4)
def test_edits_give_what_they_give_unsharded(mesh):
    setup = set_up(mesh)
    params = setup.shard_fn.init()
    for name in ("up.weight", "down.weight"):
        pair = params[name], setup.plain.get_parameter(name).detach()
        for number, edit in enumerate(EDITS):
            results = []
            for weight in pair:
                torch.manual_seed(number)
                results.append(whole(weight if (result := edit(weight)) is None else result))
            assert_same(
                {f"result {number}": results[0], "weight": pair[0]}, {f"result {number}": results[1], "weight": pair[1]}
            )
    torch.manual_seed(rank())
    for leaf in params.trainable().values():
        leaf.normal_()
    assert_copies_agree(dict(params) | {"noise": torch.rand_like(params["norm.weight"])})
    grads = ff.grad(lambda params: (params["up.weight"] * 2).tril_().cumsum_(0).full_tensor().sum())(params)
    want = torch.func.grad(lambda weight: (weight * 2).tril().cumsum(0).sum())(torch.zeros(7, 6))
    assert_same(used(grads), {"up.weight": want})


@MESHES
@on_ranks(4)
def test_updates_and_maps(mesh):
    setup = set_up(mesh)
    params, state = setup.shard_fn.init(), setup.plain.state_dict()
    doubled = {name: 2 * value for name, value in state.items()}
    assert_same(ff.full_state_dict(params | doubled), doubled, 0)
    assert_same(ff.full_state_dict(ff.tree_map(torch.add, params, params)), doubled, 0)
    assert_same(ff.full_state_dict(params | doubled | setup.model.state_dict()), state, 0)
    assert_same(ff.full_state_dict(ff.moving_average(params, params | doubled, 0.0)), doubled)
    assert params["down.weight"].norm().item() == pytest.approx(state["down.weight"].norm().item())
    assert params["up.weight"].tolist() == state["up.weight"].tolist()


@pytest.mark.sample(cpu=1)
@MESHES
@on_ranks(4)
def test_adopt(mesh):
    setup = set_up(mesh)
    adopted = ff.adopt(setup.model, mesh=setup.mesh)
    ours, theirs = (torch.optim.AdamW(model.parameters(), 0.01) for model in (setup.model, setup.plain))
    for step in range(3):
        ours.zero_grad()
        theirs.zero_grad()
        setup.model(batch_of(setup.number, step)).backward()
        setup.plain_loss(step).backward()
        norms = [float(nn.utils.clip_grad_norm_(model.parameters(), 0.05)) for model in (setup.model, setup.plain)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-4)
        ours.step()
        theirs.step()
    assert_same(ff.full_state_dict(adopted.params), setup.plain.state_dict(), 1e-4)
    assert_copies_agree(adopted.params)
    adopted.release()
