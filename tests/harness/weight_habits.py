"""What libraries do to a Parameter, each as a block whose forward does it."""

import copy
import ctypes
import io
import pickle

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

from tests.harness.programs import FusedHead, Net, non_reentrant, reentrant
from tests.harness.ranks import rank
from tests.harness.reference import WIDTH, Program, Tower, batch, squared

HABITS = {}


def habit(make):
    HABITS[make.__name__] = make
    return make


def in_block(prepare=lambda net: None, **options):
    """Makes a habit of `forward(net, x)`, where `net.layer` is a linear layer."""

    def decorate(forward):
        def block():
            net = Net(forward, layer=nn.Linear(WIDTH, WIDTH))
            prepare(net)
            return net

        HABITS[forward.__name__] = lambda: Program(Tower(block, **options))
        return forward

    return decorate


# ---- Type, attributes and flags


@in_block(lambda net: setattr(net.layer.weight, "gain", 3.0))
def attributes(net, x):
    weight = net.layer.weight
    weight.calls = getattr(weight, "calls", 0) + 1
    assert isinstance(weight, nn.Parameter) and not isinstance(weight.t(), nn.Parameter)
    assert weight.is_leaf and weight.grad_fn is None and weight.grad is None and weight.requires_grad
    return net.layer(x) * weight.gain / weight.calls


class Scaled(nn.Parameter):
    def applied(self, x):
        return x @ self.T / 2


@in_block(lambda net: setattr(net.layer, "weight", Scaled(net.layer.weight.data)))
def parameter_subclass(net, x):
    assert isinstance(net.layer.weight, Scaled)
    return net.layer.weight.applied(x)


@in_block()
def frozen_for_one_use(net, x):
    first = net.layer(x)
    net.requires_grad_(False)
    second = net.layer(first.tanh()) + FusedHead.apply(x, net.layer.weight)
    assert not net.layer.weight.requires_grad
    net.requires_grad_(True)
    return net.layer(second.tanh())


@in_block()
def frozen_on_one_rank(net, x):
    net.layer.weight.requires_grad = rank() != 1
    out = net.layer(x)
    net.layer.weight.requires_grad = True
    return out


# ---- Hooks


@in_block(lambda net: net.layer.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01)))
def hook_from_before(net, x):
    return net.layer(x)


@in_block()
def hook_added_once_in_a_call(net, x):
    if not hasattr(net, "hook"):
        net.hook = net.layer.bias.register_hook(lambda grad: grad * 2)
    return net.layer(x)


def halve(weight):
    weight.grad.mul_(0.5)


@in_block(lambda net: net.layer.weight.register_post_accumulate_grad_hook(halve))
def hook_after_accumulation(net, x):
    return net.layer(x)


# ---- Python, NumPy and pointers


@in_block()
def read_into_python(net, x):
    weight, bias = net.layer.weight, net.layer.bias
    numbers = [bias[0].item(), float(bias[1]), *bias.tolist(), *(row.sum().item() for row in weight), len(weight)]
    on_host = (lambda tensor: tensor) if weight.is_cpu else torch.Tensor.cpu
    numbers += [on_host(weight.detach()).numpy().sum(), np.asarray(on_host(bias.data)).max()]
    numbers += [float(f"{bias[2]:.2f}"), bool(bias[0] > 0)]
    numbers += [torch.from_dlpack(weight.detach().t())[0, 1].item(), torch.tensor(bias.tolist()).min().item()]
    return net.layer(x) * sum(map(float, numbers)) / 10


@in_block()
def copied_and_pickled(net, x):
    file = io.BytesIO()
    torch.save(net.layer.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))["weight"]
    return net.layer(x) + copy.deepcopy(net.layer)(x) + x @ saved + pickle.loads(pickle.dumps(net.layer.bias))


@in_block()
def kernel_reads_a_pointer(net, x):
    pointer = net.layer.weight.t()[1].data_ptr()
    return net.layer(x) * ctypes.c_float.from_address(pointer).value


@in_block()
def views_of_another_dtype(net, x):
    weight = net.layer.weight
    signs = (weight.view(torch.int32)[:, 1] >> 31).float() + weight.detach().view(torch.uint8)[2, 3::4] / 255
    pairs = torch.view_as_complex(weight.view(WIDTH, -1, 2))[1:].conj()
    return net.layer(x) * signs + pairs.imag.sum() + (pairs * (1 + 2j)).real.mean()


@in_block()
def views_reshaped_in_place(net, x):
    return (x @ net.layer.weight.detach().t_().unsqueeze_(0))[0] + net.layer(x)


# ---- Writes


@in_block()
def data_assigned(net, x):
    net.layer.weight.data = F.normalize(net.layer.weight.data)
    return net.layer(x)


@in_block()
def data_swapped_and_restored(net, x):
    kept = net.layer.weight.data
    net.layer.weight.data = kept + torch.randn_like(kept) / 50
    with torch.no_grad():
        noisy = net.layer(x)
    net.layer.weight.data = kept
    return (net.layer(x) + noisy) / 4


@in_block()
def written_by_many_routes(net, x):
    weight, bias = net.layer.weight, net.layer.bias
    with torch.no_grad():
        weight[0, 1:3] = 0.25
        weight.t()[4].mul_(0.5)
        torch.clamp(weight, -0.3, 0.3, out=weight)
        torch._foreach_mul_([weight, bias], 0.9)
        nn.init.constant_(bias[:2], 0.1)
    (bias.detach().numpy() if bias.is_cpu else torch.from_dlpack(bias.detach()))[5] += 1
    return net.layer(x)


@in_block()
def cast_is_a_copy(net, x):
    before = net.layer.weight.detach().double()
    net.layer.weight.detach().half().zero_()
    net.layer.weight.data.mul_(0.9)
    return net.layer(x) + x @ before.float()


@in_block()
def widened_for_one_use(net, x):
    with torch.no_grad():
        precise = net.layer.double()(x.double())
    return net.layer.float()(x) + precise.float() / 4


@in_block()
def state_dict_loaded(net, x):
    net.layer.load_state_dict({name: value * 0.9 for name, value in net.layer.state_dict().items()})
    return net.layer.to(x.device).float()(x)


@in_block(lambda net: net.register_buffer("average", torch.zeros(WIDTH)))
def buffer_reassigned(net, x):
    net.average = 0.9 * net.average + 0.1 * x.detach().mean(0)
    return net.layer(x - net.average)


@in_block(lambda net: net.register_buffer("count", torch.zeros(()), persistent=False))
def unsaved_buffer_counts(net, x):
    net.count += 1
    return net.layer(x) / net.count


# ---- Aliases outside the slot


def keep_aliases(net):
    net.listed = [net.layer.weight]
    net.closure = lambda bias=net.layer.bias: bias
    net.transposed = net.layer.weight.detach().t()[1:]


@in_block(keep_aliases)
def aliases_from_construction(net, x):
    return F.linear(x, net.listed[0], net.closure()) + x[:, 1:] @ net.transposed + FusedHead.apply(x, net.listed[0])


in_block(keep_aliases, run=reentrant)(lambda net, x: aliases_from_construction(net, x))
HABITS["aliases_recomputed_reentrantly"] = HABITS.pop("<lambda>")
in_block(keep_aliases, run=non_reentrant)(lambda net, x: aliases_from_construction(net, x))
HABITS["aliases_recomputed"] = HABITS.pop("<lambda>")


@in_block()
def aliases_from_the_first_call(net, x):
    if not hasattr(net, "kept"):
        net.kept = [net.layer.weight, net.layer.bias.detach()[None]]
    return x @ net.kept[0] + net.kept[1] + net.layer.bias + FusedHead.apply(x, net.kept[0])


def alias_a_buffer(net):
    net.register_buffer("seen", torch.zeros(()))
    net.counters = [net.seen]


@in_block(alias_a_buffer)
def alias_of_a_buffer(net, x):
    net.counters[0].add_(1)
    return net.layer(x) / net.seen


# ---- A tree that changes


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


@in_block()
def parametrized_for_one_call(net, x):
    parametrize.register_parametrization(net.layer, "weight", Symmetric())
    out = net.layer(x)
    parametrize.remove_parametrizations(net.layer, "weight", leave_parametrized=False)
    return out


@in_block()
def nested_functional_call(net, x):
    weights = dict(net.layer.named_parameters())
    grads = torch.autograd.grad(net.layer(x).square().mean(), list(weights.values()), create_graph=True)
    adapted = {name: weight - 0.1 * grad for (name, weight), grad in zip(weights.items(), grads, strict=True)}
    return torch.func.functional_call(net.layer, adapted, x)


@in_block(lambda net: prune.l1_unstructured(net.layer, "weight", 0.3))
def pruned(net, x):
    return net.layer(x)


@in_block(lambda net: nn.utils.spectral_norm(net.layer))
def old_spectral_norm(net, x):
    return net.layer(x)


# ---- Backward inside the call


@habit
def backward_inside_adds_to_the_gradient():
    def loss(model, step):
        squared(model).backward()
        return squared(model) * model.head.weight.grad.norm()

    return Program(Tower(), loss)


@habit
def adversarial_example():
    def loss(model, step):
        x = batch().requires_grad_()
        for _ in range(1 + rank()):
            model(x).sum().backward()
        model(x).sum().backward(inputs=[model.head.bias])
        size = model.head.bias.grad.mean() / 100
        model.zero_grad()
        return model(x.detach() + size * x.grad.tanh()).square().mean()

    return Program(Tower(), loss)


# ---- Gradients and layouts


@habit
def sparse_gradients():
    model = nn.Sequential(nn.Embedding(11, WIDTH, sparse=True), Tower())
    return Program(model, lambda model, step: model(torch.randint(11, (4,))).square().mean())


@habit
def complex_weights():
    model = nn.Sequential(*(nn.Linear(5, 5, dtype=torch.complex64) for _ in range(3)))
    return Program(model, lambda model, step: (model(torch.randn(4, 5) + 1j) * model[0].bias.conj()).abs().mean())


@habit
def other_memory_formats():
    def forward(net, x):
        assert net.conv.weight.is_contiguous(memory_format=torch.channels_last)
        return net.conv(x).square().mean() * net.columns.t().view(-1).cumsum(0).mean()

    conv = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
    model = Net(forward, conv=conv, columns=nn.Parameter(torch.randn(3, 5).t()))
    return Program(model, lambda model, step: model(torch.randn(2, 3, 4, 4)))


class Tagged(torch.Tensor):
    pass


@in_block()
def input_of_another_subclass(net, x):
    out = net.layer(x.as_subclass(Tagged))
    assert type(out) is Tagged
    return out.as_subclass(torch.Tensor)


@in_block()
def inference_mode_inside(net, x):
    with torch.inference_mode():
        guess = net.layer(x) + net.layer.weight.t().reshape(-1).to(torch.float64)[:WIDTH].float()
    return net.layer(x) + guess.clone()


@in_block(lambda net: net.layer.compile(backend="aot_eager"))
def compiled_by_the_user(net, x):
    return net.layer(x)


if torch.__version__ < "2.16":  # It has no TorchScript.

    @in_block(lambda net: setattr(net, "layer", torch.jit.script(net.layer)))
    def scripted(net, x):
        return net.layer(x)
