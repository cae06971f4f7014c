"""Runs the constructor of a library's model again, from its config, with memory for only some of its weights.

diffusers has no initialisers to call: its constructors compute tables, and zero or draw weights, inline.
"""

import copy
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..huggingface import is_diffusers, is_transformers
from .rules import takes

REPLACED = 2  # How far before a weight the one that it was made from may be, as weight norm makes two of one.


class RebuiltModel:
    """A model as its constructor makes it. `outline` has its buffers and plain tensors, and its weights on `meta`."""

    def __init__(self, model: Any, seed: int) -> None:
        self._model = model
        self.outline, weights = self._build((), seed)
        self.tensors = _tensors_of(self.outline)
        self._turns = {id(weight): turn for turn, weight in enumerate(weights)}
        self._replaced = {*range(len(weights))} - {self._turns.get(id(tensor)) for tensor in self.tensors.values()}

    def has(self, name: str, like: Tensor, owner: nn.Module) -> bool:
        """Whether the constructor makes this tensor, in such a module. The model may have been changed since."""
        tensor = self.tensors.get(name)
        if tensor is None or tensor.shape != like.shape or (tensor.is_meta and id(tensor) not in self._turns):
            return False
        return type(self.outline.get_submodule(name.rpartition(".")[0])).__name__ == type(owner).__name__

    def values(self, names: Collection[str], seed: int) -> dict[str, Tensor]:
        turns = {self._turns[id(self.tensors[name])] for name in names if self.tensors[name].is_meta}
        turns |= {turn - back for turn in turns for back in range(1, REPLACED + 1)} & self._replaced
        tensors = _tensors_of(self._build(turns, seed)[0]) if turns else self.tensors
        return {name: tensors[name].detach() for name in names}

    def _build(self, kept: Collection[int], seed: int) -> tuple[nn.Module, list[Tensor]]:
        """The model, and its weights in the order that they were made. Only those at the `kept` turns have memory."""
        weights: dict[int, Tensor] = {}

        def register(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
            if id(weight) not in weights and len(weights) not in kept:
                weight = nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
            weights[id(weight)] = weight
            return weight

        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            register_module_parameter_registration_hook(register),
        ):
            torch.default_generator.manual_seed(seed)
            kind = type(self._model)
            config = copy.deepcopy(self._model.config)
            return kind.from_config(config) if is_diffusers(self._model) else kind(config), list(weights.values())


def configured_models(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The models in a model that their configs are enough to build, with their paths, the outer ones first."""
    for path, module in model.named_modules():
        kind = type(module)
        if is_diffusers(module) and hasattr(kind.__init__, "__wrapped__") and hasattr(module, "config"):
            yield path, module  # `register_to_config` wraps the constructors whose arguments it records.
        elif is_transformers(module) and kind.__module__.startswith("transformers.") and takes(kind, 1):
            yield path, module


def fill_attributes(model: nn.Module) -> None:
    """Gives values to the tables that a diffusers model on `meta` keeps as plain attributes, and not as buffers."""
    for inner in filter(is_diffusers, dict(configured_models(model)).values()):
        empty = [
            (path, module, name)
            for path, module in inner.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, Tensor) and value.is_meta
        ]
        modules = dict(RebuiltModel(inner, 0).outline.named_modules()) if empty else {}
        for path, module, name in empty:
            if isinstance(value := getattr(modules.get(path), name, None), Tensor) and not value.is_meta:
                vars(module)[name] = value


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))
