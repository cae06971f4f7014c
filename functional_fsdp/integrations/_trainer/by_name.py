"""Loads the models that a trainer makes from their names, so that none is whole on any rank.

`from_pretrained` runs as it is, with all of its arguments, but gets tensors that stay in their files. So the model, and
the adapters and heads that are then added to it, come out as they would under DDP. Sharding reads each rank's rows.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from accelerate import PartialState  # type: ignore[import-untyped]
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter

from functional_fsdp._adopt.adopted import Adopted
from functional_fsdp._adopt.quantised_base import sharded_loading
from functional_fsdp._params.local_shard import LocalShard
from functional_fsdp._shard.function import ShardFn
from functional_fsdp._shard.scattered import Scattered
from functional_fsdp._storage.meta_model import meta_copy
from functional_fsdp._storage.sources.find import open_source
from functional_fsdp._storage.stored import Computed, DeferredTensor, InMemory

from .unread import Unread, read, read_the_rest

Load = Callable[..., object]
Convert = Callable[..., Mapping[str, Tensor | list[Tensor]]]


@contextlib.contextmanager
def leaving_weights_unread() -> Iterator[list[nn.Module]]:
    """In this block `from_pretrained` reads no weights. At its end, those that were not sharded are read.

    A quantised model is read at once, and split by rows as that goes on. It joins the list, and must be sharded.
    """
    quantised: list[nn.Module] = []
    load = functools.partial(_load, PreTrainedModel._load_pretrained_model, quantised)
    with mock.patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(load)):
        yield quantised
    read_the_rest()


def is_unread(model: nn.Module) -> bool:
    return any(isinstance(weight, Unread) for weight in model.parameters())


def is_scattered(model: nn.Module) -> bool:
    return any(isinstance(weight, Scattered) for weight in model.parameters())


def adopt_unread(model: nn.Module, shard: Callable[[nn.Module], ShardFn], hold_gradients: bool) -> Adopted:
    """Adopts a model, and reads this rank's rows of its unread weights. The others come from rank 0. Collective."""
    sources = {}
    for name, weight in model.named_parameters():
        if isinstance(weight, Unread) and (source := weight.source) is not None:
            sources[name] = source
            weight.become(source.meta)
    read(model.parameters())  # Those that were written to.
    shard_fn = shard(model)
    world = shard_fn._world
    leaves = shard_fn._layout.leaves

    def blank(name: str) -> Tensor:
        """A sharded tensor without memory, from which `init` makes a shard without communicating."""
        zero = torch.zeros((), dtype=sources[name].dtype, device=world.device)
        return LocalShard(zero.expand(world.place.local_shape(leaves[name]))).as_tensor(leaves[name], world)

    params = shard_fn.init({name: blank(name) for name in sources}, missing="*")
    with world.coordinator.together(), torch.no_grad():
        for name, source in sources.items():
            source.shard(leaves[name], world, source.dtype, out=params._local_shard(name).local)
    world.coordinator.meet("the end of loading")
    return Adopted(shard_fn, params, hold_gradients)


def _load(
    load: Load,
    quantised: list[nn.Module],
    model: PreTrainedModel,
    state_dict: object,
    checkpoint_files: list[str],
    load_config: Any,
    **kwargs: Any,
) -> object:
    """Takes the place of the step of `from_pretrained` that reads the files."""
    quantizer = load_config.hf_quantizer
    if state_dict is not None:
        return load(model, state_dict, checkpoint_files, load_config, **kwargs)
    if quantizer and not getattr(quantizer.quantization_config, "dequantize", False):
        quantised.append(model)
        with sharded_loading(PartialState().device):
            return load(model, state_dict, checkpoint_files, load_config, **kwargs)
    tensors = {key: Unread.of(entry) for file in checkpoint_files for key, entry in open_source(file).tensors.items()}
    convert = functools.partialmethod(_convert_later, WeightConverter.convert, meta_copy(model))
    with mock.patch.object(WeightConverter, "convert", convert):
        result = load(model, tensors, checkpoint_files, load_config, **kwargs)
    read(model.buffers())  # They are not sharded.
    return result


def _convert_later(
    converter: WeightConverter, convert: Convert, skeleton: nn.Module, name: str, **kwargs: Any
) -> dict[str, Tensor]:
    """Takes the place of a step that stacks, splits or dequantises weights. That runs whenever its result is read.

    `skeleton` is the model as it is now, in which the step can still find a weight after adapters have moved it.
    """
    inputs = {pattern: list(map(_source_of, tensors)) for pattern, tensors in converter.materialize_tensors().items()}

    def run(is_dry: bool) -> dict[str, Tensor]:
        step = copy.copy(converter)
        step.collected_tensors = {
            pattern: [source.meta if is_dry else source.read() for source in sources]  # type: ignore[misc]
            for pattern, sources in inputs.items()
        }
        outputs = convert(step, name, **kwargs | {"model": skeleton})
        return {key: value[0] if isinstance(value, list) else value for key, value in outputs.items()}

    def output(key: str) -> Tensor:
        return run(is_dry=False)[key]

    likes = run(is_dry=not kwargs["hf_quantizer"])  # A dequantiser needs real values.
    return {key: Unread.of(Computed(like, functools.partial(output, key))) for key, like in likes.items()}


def _source_of(tensor: Tensor) -> DeferredTensor:
    return tensor.source if isinstance(tensor, Unread) and tensor.source else InMemory(tensor)
