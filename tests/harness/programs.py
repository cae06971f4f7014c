"""Programs that people have had trouble sharding, each cut down to its cause."""

import dataclasses
import functools

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from tests.harness.ranks import rank
from tests.harness.reference import WIDTH, Program, Tower, batch, mlp, squared

PROGRAMS = {}
calls = functools.partial(Program, only_calls=True)
reentrant = functools.partial(checkpoint, use_reentrant=True)
non_reentrant = functools.partial(checkpoint, use_reentrant=False)


def program(make):
    PROGRAMS[make.__name__] = make
    return make


class Net(nn.Module):
    """A module made of a function and some members."""

    def __init__(self, forward, **members):
        super().__init__()
        self._forward = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self._forward(self, *args)


@program
def plain():
    return calls(Tower())


@program
def float32_called_mixed_precision():
    return calls(Tower(), options={"compute_dtype": torch.float32})


# ---- Weights that are reached without their owner's forward


@program
def split_sequential():
    def forward(net, image, time):
        gain, bias = rearrange(net.film(time), "b (pair c) -> pair b c () ()", pair=2)
        norm, rest = net.layers[0], net.layers[1:]
        return image + rest(norm(image) * (1 + gain) + bias)

    layers = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 4, 3, padding=1))
    model = Net(forward, film=nn.Linear(WIDTH, 8), layers=layers)
    return calls(model, lambda model, step: model(torch.randn(4, 4, 5, 5), batch()).square().mean())


@program
def submodule_method():
    encoder = Tower()
    encoder.position = nn.Parameter(torch.randn(1, WIDTH))
    return calls(Net(lambda net, x: net.out(net.body.features(x + net.body.position)), body=encoder, out=mlp()))


@program
def frozen_submodule_method():
    made = submodule_method()
    made.model.body.requires_grad_(False)
    return made


class FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, matrix):
        ctx.save_for_backward(hidden, matrix)
        return F.linear(hidden, matrix).sin().mean()

    @staticmethod
    def backward(ctx, grad):
        hidden, matrix = ctx.saved_tensors
        slope = F.linear(hidden, matrix).cos()
        slope = slope * grad / slope.numel()
        return slope @ matrix, slope.T @ hidden


@program
def head_weight_in_fused_loss():
    """trl#3368."""
    return Program(Tower(), lambda model, step: FusedHead.apply(model.features(batch()), model.head.weight))


@program
def penalty_over_parameters():
    return Program(Tower(), lambda model, step: squared(model) + sum(w.abs().sum() for w in model.parameters()) / 100)


@program
def recurrent():
    return calls(nn.LSTM(WIDTH, 5, 2, bidirectional=True), lambda model, step: model(torch.randn(3, 2, WIDTH))[0].std())


@program
def transformer_encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 9, dropout=0.2, batch_first=True, norm_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return calls(model, lambda model, step: model(torch.randn(2, 3, WIDTH)).square().mean())


# ---- Activation checkpointing


@program
def checkpoint_reentrant():
    return calls(Tower(run=reentrant))


@program
def checkpoint_two_forwards():
    """pytorch#153354."""
    return calls(Tower(run=non_reentrant), lambda model, step: F.softplus(model(batch()) - model(batch())).mean())


class Replay(torch.autograd.Function):
    """A diffusion code base's own checkpoint, which is given the block's parameters."""

    @staticmethod
    def forward(ctx, block, x, *weights):
        ctx.saved = block, x.detach(), weights
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        block, x, weights = ctx.saved
        with torch.enable_grad():
            out = block(x.requires_grad_())
        return None, *torch.autograd.grad(out, (x, *weights), grad, allow_unused=True)


@program
def hand_written_checkpoint():
    return calls(Tower(run=lambda block, x: Replay.apply(block, x, *block.parameters())))


@program
def wrapped_after_sharding():
    """pytorch#87837."""
    wrap = functools.partial(apply_activation_checkpointing, check_fn=lambda module: isinstance(module, nn.Linear))
    return calls(Tower(), late_change=wrap)


# ---- Ranks that take different paths


def routed(path, **options):
    return calls(Tower(**options), lambda model, step: model(batch(), path(step)).square().mean())


@program
def expert_per_rank():
    """pytorch#158719."""
    return routed(lambda step: [(rank() + step) % 4])


@program
def encoder_on_one_rank():
    """torchtitan#4777."""
    return routed(lambda step: range(0 if rank() == 0 and step else 1, 4))


@program
def layer_skipped_on_odd_steps():
    """DeepSpeed#5828."""
    return routed(lambda step: [0, 2, 3] if step % 2 else range(4))


@program
def loop_length_per_rank():
    """DeepSpeed#8262."""
    return routed(lambda step: [0, 1, 2, 3] * (1 + rank()))


@program
def reversed_on_one_rank():
    return routed(lambda step: range(4)[:: -1 if rank() == 1 else 1], run=reentrant)


@program
def no_weight_on_one_rank():
    model = Net(lambda net, x: x.sin() if rank() == 1 else net.body(x), body=Tower())

    def loss(model, step):
        out = model(batch()).square().mean()
        return out if out.requires_grad else out.requires_grad_()  # Unsharded, this rank has nothing to differentiate.

    return calls(model, loss)


# ---- Outputs that module hooks do not see


class Box:
    def __init__(self, logits):
        self.logits = logits


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    logits: torch.Tensor


def boxed(box, **options):
    model = Net(lambda net, x: box(net.body(x)), body=Tower(**options))
    return calls(model, lambda model, step: model(batch()).logits.square().mean())


@program
def output_in_plain_object():
    return boxed(Box, run=non_reentrant)


@program
def output_in_dataclass():
    return boxed(Record)


def in_closure(run):
    def forward(net, x):
        out = run(lambda x: net.body.head(x).tanh(), net.body.features(x))
        return lambda: out

    return calls(Net(forward, body=Tower(run=run)), lambda model, step: model(batch())().square().mean())


@program
def output_in_closure_with_checkpoint():
    return in_closure(non_reentrant)


@program
def output_in_closure_with_reentrant_checkpoint():
    return in_closure(reentrant)


@program
def every_weight_inside_a_reentrant_checkpoint():
    model = Net(lambda net, x: reentrant(net.body, x), body=Tower())
    return calls(model, lambda model, step: model(batch().requires_grad_()).square().mean())


@program
def loss_from_inner_tensor():
    """pytorch#148756."""

    def loss(model, step):
        seen = []
        with model.blocks[2][0].register_forward_hook(lambda module, args, out: seen.append(out)):
            model(batch())
        return seen[0].square().mean()

    return Program(Tower(), loss)


@program
def output_view_edited_in_place():
    """pytorch#181832."""

    def loss(model, step):
        return model(batch()[None])[0].add_(1).square().mean()

    return calls(Tower(run=lambda block, x: block(x[None])[0].mul_(2)), loss)


@program
def weight_as_output():
    model = Net(lambda net, x: (net.body(x), net.body.head.bias, net.body.stem.weight.t()), body=Tower())
    return calls(model, lambda model, step: sum(out.square().mean() for out in model(batch())))


# ---- Derivatives inside the loss


@program
def gradient_penalty():
    """pytorch#172543."""

    def loss(model, step):
        x = batch().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean() + model(batch()).mean()

    return calls(Tower(), loss)


@program
def gradient_between_two_outputs():
    def forward(net, x):
        features = net.body.features(x)
        return features, net.body.head(features).tanh()

    def loss(model, step):
        features, logits = model(batch())
        return torch.autograd.grad(logits.sum(), features, create_graph=True)[0].square().mean()

    return calls(Net(forward, body=Tower()), loss)


@program
def jvp_in_loss():
    """pytorch#182641."""
    return calls(Tower(), lambda model, step: sum(torch.func.jvp(model, (batch(),), (batch(),))).square().mean())


@program
def vmap_in_loss():
    return calls(Tower(), lambda model, step: torch.func.vmap(model)(batch()).square().mean())


@program
def compiled_whole():
    model = Tower()
    model.compile(backend="aot_eager")
    return calls(model)


@program
def activations_saved_on_the_cpu():
    def run(block, x):
        with torch.autograd.graph.save_on_cpu():
            return block(x)

    return calls(Tower(run=run))


@program
def checkpoint_around_the_call():
    def loss(model, step):
        x = batch().requires_grad_()
        return (
            non_reentrant(lambda x: model(x, range(rank(), 4)).tanh(), x).mean() + reentrant(model, x).square().mean()
        )

    return calls(Tower(), loss)


# ---- Unusual leaves


@program
def shared_across_blocks():
    """pytorch#77724."""
    model = Tower()
    model.blocks[3][0].weight = model.blocks[0][0].weight
    return calls(model)


@program
def tied_odd_vocabulary():
    """pytorch#176076."""
    model = nn.Sequential(nn.Embedding(5, WIDTH), mlp(), mlp(), nn.Linear(WIDTH, 5, bias=False))
    model[-1].weight = model[0].weight
    return calls(model, lambda model, step: F.cross_entropy(model(torch.arange(5)), torch.randint(5, (5,))))


@program
def scalar_tiny_and_empty():
    """pytorch#130810."""
    shapes = {"temperature": (), "token": (1, 1, WIDTH), "registers": (0, WIDTH), "no_columns": (3, 0)}
    extras = {name: nn.Parameter(torch.randn(shape) / 3) for name, shape in shapes.items()}

    def forward(net, x):
        return net.body(torch.cat([x, net.token[0], net.registers])) * net.temperature.exp() + net.no_columns.sum()

    return calls(Net(forward, body=Tower(), **extras))


@program
def two_dtypes_in_one_block():
    """pytorch#156784."""

    def block():
        narrow, wide = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, dtype=torch.float64)
        return Net(lambda net, x: net.wide(net.narrow(x).double()).float(), narrow=narrow, wide=wide)

    return calls(Tower(block))


@program
def adapter_on_integer_weights():
    """peft#1432."""

    def block():
        codes = nn.Parameter(torch.randint(-127, 127, (WIDTH, WIDTH), dtype=torch.int8), requires_grad=False)
        scale = nn.Buffer(torch.rand(WIDTH, 1) / 300)
        return Net(
            lambda net, x: x @ (net.codes * net.scale).T + net.adapter(x), codes=codes, scale=scale, adapter=mlp()
        )

    return calls(Tower(block))


@program
def weight_norm():
    """DeepSpeed#1045."""
    return calls(Tower(lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))))


@program
def large_weights_travel_alone():
    return calls(nn.Sequential(nn.Linear(WIDTH, 1021), nn.Tanh(), nn.Linear(1021, 521), nn.Tanh(), nn.Linear(521, 2)))


# ---- Models that write to their own state


def normed():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH))


@program
def batch_norm():
    return Program(Tower(normed))


@program
def batch_norm_recomputed():
    return Program(Tower(normed, run=non_reentrant))


@program
def spectral_norm():
    return Program(Tower(lambda: parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))))


@program
def weight_masked_in_place():
    def forward(net, x):
        net.layer.weight.data *= torch.ones(WIDTH, WIDTH).triu()
        return net.layer(x)

    return Program(Tower(lambda: Net(forward, layer=nn.Linear(WIDTH, WIDTH))))


# ---- Hugging Face models, unmodified


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(vocab_size=37, hidden_size=16, intermediate_size=23, num_hidden_layers=3, num_attention_heads=2)
    return LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings=True, initializer_range=0.2, pad_token_id=0))


def next_token(model, step, tokens=None):
    tokens = torch.randint(3, 37, (2, 7)) if tokens is None else tokens
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


@program
def llama_checkpointed():
    model = llama()
    model.gradient_checkpointing_enable()
    return calls(model, next_token, tolerance=2e-4)


@program
def llama_generate_then_train():
    """pytorch#123962."""

    def loss(model, step):
        count = 2 + 3 * rank()
        sample = model.generate(torch.randint(3, 37, (2, 3)), min_new_tokens=count, max_new_tokens=count)
        return next_token(model, step, sample)

    return Program(llama(), loss, tolerance=2e-4)


@program
def llama_lora():
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(llama(), LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    return calls(adapted, next_token, tolerance=2e-4)
