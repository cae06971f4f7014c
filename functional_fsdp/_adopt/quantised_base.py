"""`sharded_loading`, under which transformers quantises a model one weight at a time, and no rank holds all of it."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from functional_fsdp._comm.world import World, device_for, world_for
from functional_fsdp._layout.quantised import quantised_of
from functional_fsdp._shard.scattered import Scattered, scatter, scatter_quantised


@contextlib.contextmanager
def sharded_loading(device: torch.device | str | int | None = None) -> Iterator[None]:
    """Makes transformers' `from_pretrained` keep only this rank's rows of each weight, as it is loaded. Collective.

    It is for a model with a `quantization_config` of bitsandbytes or torchao, or from files that are quantised
    already. `from_pretrained` itself reads and quantises, so it takes all of its arguments and gives the same bits.
    A rank holds its share of the model, and the one weight that is being loaded.

    ```python
    with ff.sharded_loading():
        model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
    model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig())
    ff.adopt(model)  # or ff.shard(model).init(), or a Trainer, with any options
    ```

    Until the model is sharded, all ranks must treat it alike: whatever needs a matrix's values, as DoRA and
    `resize_token_embeddings` do, gathers it. The first `init` takes the weights and leaves them on `meta`, as
    `donate=True` does. What the block makes in other ways, such as adapters, is left whole.

    Args:
        device: As for `shard`, which says how the process group is found or started.
    """
    from transformers import modeling_utils

    world = world_for(device_for(device, None), None)
    with (
        register_module_parameter_registration_hook(functools.partial(_keep_own_rows, world)),
        # transformers would read ahead without a limit, reserve the whole model's memory on a GPU, and map its files.
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        mock.patch.object(modeling_utils, "caching_allocator_warmup"),
        mock.patch.object(modeling_utils, "safe_open", functools.partial(_unmapped, vars(modeling_utils)["safe_open"])),
    ):
        yield


def _keep_own_rows(world: World, module: nn.Module, name: str, weight: nn.Parameter) -> None:
    """Runs when any module gets a Parameter. transformers marks those that it has read from a file."""
    if weight.is_meta or isinstance(weight, Scattered):
        return
    if quantised := quantised_of(module, name, weight):
        if not isinstance(quantised.values()[0], Scattered):  # It is, if this ties it to another.
            scatter_quantised(quantised, world)
            _return_freed_memory()
    elif type(weight) is nn.Parameter and weight.ndim > 1 and getattr(weight, "_is_hf_initialized", False):
        scatter(weight, world)
        _return_freed_memory()


def _return_freed_memory() -> None:
    """glibc keeps what is freed between the rows that stay, which would add up to more than the unquantised model."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _unmapped(safe_open: Any, *args: object, **kwargs: object) -> object:
    """Every page of a mapped file that has been read would stay resident until the last weight is loaded."""
    return safe_open(*args, **kwargs | ({"backend": "pread"} if "backend" in kwargs else {}))
