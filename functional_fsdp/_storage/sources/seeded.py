"""Values for tensors on the meta device, by the model's own initialisers, one unit at a time.

The initialisers run on a copy of the model in which only that unit has memory. A unit's seed depends on its name alone,
so any rank can compute it and the number of ranks does not matter.
"""

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from functional_fsdp._errors import listed
from functional_fsdp._params.params import is_inexact
from functional_fsdp._torch.modules import reset_method

from ..meta_model import TensorSlot, meta_copy, parameter_like, slots_of
from .adapters import is_adapted, is_peft, reset_adapters
from .huggingface import is_transformers

Initializer = Callable[[], object]


class SeededInitializer:
    """Runs a model's `reset_parameters`, `_init_weights` and `init_weights` methods for some of its tensors."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self._seed = seed
        meta_model = meta_copy(model)
        self._modules = dict(meta_model.named_modules())
        self._places: dict[int, list[TensorSlot]] = {}  # In the copy, by the id of the model's own tensor.
        for (_, table, name), place in zip(slots_of(model), slots_of(meta_model), strict=True):
            self._places.setdefault(id(table[name]), []).append(place)

    def values(self, unit: Sequence[Tensor]) -> list[Tensor]:
        """Values on the CPU for some of the model's tensors. Raises if the initialisers leave an element unwritten."""
        places = [self._places[id(tensor)] for tensor in unit]
        values = self._run(unit, places, 0)
        # Integers have no NaN. One that nothing writes shows by following what it was filled with.
        again = values if all(map(is_inexact, unit)) else self._run(unit, places, 1)
        is_unset = [
            value.is_meta or value.shape != tensor.shape or (value != other).any()
            for tensor, value, other in zip(unit, values, again, strict=True)
        ]
        if unset := [slots[0] for slots, flag in zip(places, is_unset, strict=True) if flag]:
            names = [f"{slot.path}.{slot.name}".lstrip(".") for slot in unset]
            owner = type(self._modules[unset[0].path]).__name__
            raise ValueError(
                f"{listed(names, 3)}: on the meta device, with no value in the source and no rule that gives it one. "
                f"Give {owner} a reset_parameters() that fills it, build that module on the CPU, or assign it values."
            )
        return values

    def _run(self, unit: Sequence[Tensor], places: list[list[TensorSlot]], filler: int) -> list[Tensor]:
        """Gives the unit memory that is filled with NaN, or with `filler` for integers, and runs its initialisers."""
        before = [(table, name, table[name]) for slots in places for _, table, name in slots]
        for tensor, slots in zip(unit, places, strict=True):
            fill = torch.nan if is_inexact(tensor) else filler
            value = parameter_like(torch.full(tensor.shape, fill, dtype=tensor.dtype, device="cpu"), like=tensor)
            for _, table, name in slots:
                table[name] = value
        first_path, _, first_name = places[0][0]
        digest = hashlib.sha256(f"{self._seed} {first_path}.{first_name}".encode()).digest()
        try:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
                torch.default_generator.manual_seed(int.from_bytes(digest[:8]))
                for rule in self._rules([slots[0].path for slots in places]):
                    rule()
            return [slots[0].table[slots[0].name].detach() for slots in places]
        except Exception as error:
            error.add_note(f"The model's rules were initialising {first_path}, with all else on the meta device.")
            raise
        finally:
            for table, name, meta in before:
                table[name] = meta

    def _rules(self, owners: list[str]) -> Iterator[Initializer]:
        """The initialisers of these modules and of all above them.

        They come in the order of construction: a module's parts before it, so that it may overrule them.
        """
        above = {".".join(path.split(".")[:depth]) for path in owners for depth in range(path.count(".") + 2)}
        paths = sorted(above, key=lambda path: (-len(path.split(".")) if path else 0, path))
        claimed: set[str] = set()  # A transformers model leaves alone the models inside it, and adapters come later.
        for path in paths:
            module = self._modules[path]
            below = [other for other in paths if other == path or other.startswith(f"{path}.") or not path]
            if is_adapted(module):
                added = [other for other in below if other != path and not other.startswith(f"{path}.base_layer")]
                if added or path in owners:
                    yield self._adapter_rule(path, module)
                claimed.update(added, [path])
            elif _takes(reset := reset_method(module), 0):
                yield reset
            for_parts = _init_weights_of(module)
            if _takes(for_parts, 1):
                yield from (functools.partial(for_parts, self._modules[p]) for p in below if p not in claimed)
            elif _takes(for_parts, 0):
                yield for_parts
            if is_transformers(module):
                claimed.update(below)
            elif hasattr(type(module), "init_weights") and _takes(module.init_weights, 0):
                yield module.init_weights

    def _adapter_rule(self, path: str, layer: nn.Module) -> Initializer:
        configs: Any = next(
            (m.peft_config for m in self._modules.values() if is_peft(m) or "peft_config" in vars(m)), {}
        )
        styles = {name: getattr(config, "init_lora_weights", None) for name, config in configs.items()}
        is_lora = all(config.peft_type == "LORA" for config in configs.values())
        if not is_lora or any(style not in (True, False, "gaussian") for style in styles.values()):
            raise ValueError(f"the adapter in {path} cannot be initialised from a seed. Only plain LoRA can.")
        return functools.partial(reset_adapters, layer, styles)


def _init_weights_of(module: nn.Module) -> object:
    """`_init_weights(part)` is how transformers, timm and nanoGPT initialise a module's parts."""
    method = getattr(type(module), "_init_weights", None)
    return method and method.__get__(module)


def _takes(rule: object, count: int) -> TypeGuard[Callable[..., object]]:
    """Whether `rule` can be called with this many arguments."""
    if not callable(rule):
        return False
    try:
        inspect.signature(rule).bind(*[None] * count)
    except TypeError:
        return False
    return True
