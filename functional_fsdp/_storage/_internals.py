"""What this package needs from the private parts of PyTorch and transformers, each with its reason."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn


def stand_in(model: nn.Module) -> nn.Module:
    """The same module tree on tensors of the meta device, with ties kept. The model's own code can run on it.

    `deepcopy` would copy every attribute too, and fails on some. No public call copies a module's tables alone.
    """
    made: dict[int, Any] = {id(None): None}

    def twin(value: Any) -> Any:
        if id(value) not in made and isinstance(value, Tensor):
            made[id(value)] = holding(torch.empty(value.shape, dtype=value.dtype, device="meta"), like=value)
        elif id(value) not in made:
            module = made[id(value)] = object.__new__(type(value))
            vars(module).update(
                {k: copy.copy(v) if isinstance(v, list | dict | set) else v for k, v in vars(value).items()}
            )
            for table in (module._parameters, module._buffers, module._modules):
                table.update({name: twin(item) for name, item in table.items()})
        return made[id(value)]

    return twin(model)  # type: ignore[no-any-return]


def holding(values: Tensor, like: Tensor) -> Tensor:
    return nn.Parameter(values, requires_grad=False) if isinstance(like, nn.Parameter) else values


def slots_of(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each weight's and buffer's module path, table and name. `setattr` would run the module's own hooks."""
    for path, module in model.named_modules():
        for table in (module._parameters, module._buffers):
            yield from ((path, table, name) for name, tensor in table.items() if tensor is not None)


def reset_rule(module: nn.Module) -> Callable[[], object] | None:
    """`nn.MultiheadAttention` and `nn.Transformer` keep theirs private."""
    rule = getattr(type(module), "reset_parameters", None) or getattr(type(module), "_reset_parameters", None)
    return rule and rule.__get__(module)


def rule_for_parts(module: nn.Module) -> Callable[[nn.Module], object] | None:
    """`_init_weights(part)` is how transformers, timm and nanoGPT state their rules."""
    rule = getattr(type(module), "_init_weights", None)
    return rule and rule.__get__(module)


def ignored_on_load(model: Any) -> tuple[list[str], list[str]]:
    """Patterns of the missing and the unexpected keys that a transformers model expects. They have no public name."""
    return list(model._keys_to_ignore_on_load_missing or ()), list(model._keys_to_ignore_on_load_unexpected or ())


def conversions_used(model: Any) -> list[Any] | None:
    """Those that `from_pretrained` applied, which `save_pretrained` undoes."""
    return getattr(model, "_weight_conversions", None)
