"""The models that are timed, and the engines that train them."""

import functools

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import functional_fsdp as ff

SIZES = {
    # Llama-3-8B's blocks, a quarter of them.
    "8b": dict(hidden_size=4096, intermediate_size=14336, heads=(32, 8), num_hidden_layers=8, vocab_size=32000),
    "1b": dict(hidden_size=2048, intermediate_size=8192, heads=(32, 8), num_hidden_layers=16, vocab_size=32000),
    "135m": dict(hidden_size=576, intermediate_size=1536, heads=(9, 3), num_hidden_layers=30, vocab_size=49152),
    "tiny": dict(hidden_size=64, intermediate_size=128, heads=(2, 2), num_hidden_layers=12, vocab_size=512),
}
RATE = 1e-4


def llama(size: str, device: torch.device) -> LlamaForCausalLM:
    shape = dict(SIZES[size])
    shape["num_attention_heads"], shape["num_key_value_heads"] = shape.pop("heads")
    torch.manual_seed(0)
    with device:
        return LlamaForCausalLM(LlamaConfig(**shape, max_position_embeddings=16384, use_cache=False))


def loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


class Unsharded:
    """The limit: one rank's work, with no communication at all."""

    def __init__(self, model, device, dtype):
        self.model = self.prepare(model, device, dtype)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), RATE, fused=True)

    def prepare(self, model, device, dtype):
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
        return model

    def backward(self, tokens):
        loss(self.model, tokens).backward()

    def update(self):
        self.optimizer.step()

    def clear(self):
        self.model.zero_grad()

    def gradient(self, name):
        mean = self.model.get_parameter(name).grad.float() / dist.get_world_size()
        dist.all_reduce(mean)
        return mean


class FSDP2(Unsharded):
    """A unit per block, the head kept for backward, and gradients averaged in fp32, as ours are."""

    prefetch = False

    def prepare(self, model, device, dtype):
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        policy = fsdp.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        shard = functools.partial(fsdp.fully_shard, mesh=mesh, mp_policy=policy)
        units = [shard(unit) for unit in (model.model.embed_tokens, *model.model.layers)]
        shard([model.model.norm, model.lm_head], reshard_after_forward=False)
        for unit, following in zip(units, [*units[1:], model.lm_head], strict=True) if self.prefetch else ():
            unit.set_modules_to_forward_prefetch([following])
        return shard(model)

    def gradient(self, name):
        return self.model.get_parameter(name).grad.full_tensor()


class FSDP2Prefetch(FSDP2):
    prefetch = True


class Adopt(FSDP2):
    def prepare(self, model, device, dtype):
        ff.adopt(model, device=device, compute_dtype=None if dtype == torch.float32 else dtype)
        return model


class Functional:
    def __init__(self, model, device, dtype):
        shard_fn = ff.shard(model, device=device, compute_dtype=None if dtype == torch.float32 else dtype)
        self.params = shard_fn.init(donate=True)
        self.grad = ff.grad(shard_fn.method(loss))
        self.optimizer = ff.optimizer(torch.optim.AdamW, lr=RATE)
        self.state = self.optimizer.init(self.params)

    def backward(self, tokens):
        self.grads = self.grad(self.params, tokens)

    def update(self):
        self.params, self.state = self.optimizer.step(self.params, self.grads, self.state, donate=True)

    def clear(self):
        self.grads = None

    def gradient(self, name):
        return self.grads[name].full_tensor()


ENGINES = {
    "unsharded": Unsharded,
    "fsdp2": FSDP2,
    "fsdp2-prefetch": FSDP2Prefetch,
    "functional": Functional,
    "adopt": Adopt,
}
