"""Values for tensors on the meta device, by the model's own rules, one unit at a time.

The rules run on a stand-in for the model, in which only that unit has memory. A unit's seed depends on its name
alone, so any rank can compute it and the number of ranks does not matter.
"""

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from functional_fsdp._errors import listed
from functional_fsdp._params.params import is_inexact

from .. import _internals
from .adapters import is_adapted, is_peft, reset_adapters
from .huggingface import is_transformers

Rule = Callable[[], object]


class Rules:
    def __init__(self, model: nn.Module, seed: int) -> None:
        self._seed = seed
        self._twin = _internals.stand_in(model)
        self._modules = dict(self._twin.named_modules())
        self._places: dict[int, list[tuple[str, dict[str, Any], str]]] = {}  # By the id of the model's own tensor.
        for (_, table, name), place in zip(_internals.slots_of(model), _internals.slots_of(self._twin), strict=True):
            self._places.setdefault(id(table[name]), []).append(place)

    def values(self, unit: Sequence[Tensor]) -> list[Tensor]:
        """On the CPU, for some of the model's tensors. Whatever the rules leave unwritten is refused."""
        places = [self._places[id(tensor)] for tensor in unit]
        values = self._run(unit, places, 0)
        # Integers have no NaN. One that nothing writes shows by following what it was filled with.
        again = values if all(map(is_inexact, unit)) else self._run(unit, places, 1)
        is_unset = [
            value.is_meta or value.shape != tensor.shape or (value != other).any()
            for tensor, value, other in zip(unit, values, again, strict=True)
        ]
        if unset := [f"{p[0][0]}.{p[0][2]}".lstrip(".") for p, is_it in zip(places, is_unset, strict=True) if is_it]:
            owner = type(self._modules[places[is_unset.index(True)][0][0]]).__name__
            raise ValueError(
                f"{listed(unset, 3)}: on the meta device, with no value in the source and no rule that gives it one. "
                f"Give {owner} a reset_parameters() that fills it, build that module on the CPU, or assign it values."
            )
        return values

    def _run(self, unit: Sequence[Tensor], places: list[list[Any]], filler: int) -> list[Tensor]:
        before = [(table, name, table[name]) for slots in places for _, table, name in slots]
        for tensor, slots in zip(unit, places, strict=True):
            fill = torch.nan if is_inexact(tensor) else filler
            value = _internals.holding(torch.full(tensor.shape, fill, dtype=tensor.dtype, device="cpu"), like=tensor)
            for _, table, name in slots:
                table[name] = value
        first_path, _, first_name = places[0][0]
        digest = hashlib.sha256(f"{self._seed} {first_path}.{first_name}".encode()).digest()
        try:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
                torch.default_generator.manual_seed(int.from_bytes(digest[:8]))
                for rule in self._rules([slots[0][0] for slots in places]):
                    rule()
            return [slots[0][1][slots[0][2]].detach() for slots in places]
        except Exception as error:
            error.add_note(f"The model's rules were initialising {first_path}, with all else on the meta device.")
            raise
        finally:
            for table, name, meta in before:
                table[name] = meta

    def _rules(self, owners: list[str]) -> Iterator[Rule]:
        """In the order of construction: a module's parts come before it, and it may overrule them."""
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
            elif _takes(reset := _internals.reset_rule(module), 0):
                yield reset  # type: ignore[misc]
            for_parts: Any = _internals.rule_for_parts(module)
            if _takes(for_parts, 1):
                yield from (functools.partial(for_parts, self._modules[p]) for p in below if p not in claimed)
            elif _takes(for_parts, 0):
                yield for_parts
            if is_transformers(module):
                claimed.update(below)
            elif hasattr(type(module), "init_weights") and _takes(module.init_weights, 0):
                yield module.init_weights

    def _adapter_rule(self, path: str, layer: Any) -> Rule:
        configs: Any = next(
            (m.peft_config for m in self._modules.values() if is_peft(m) or "peft_config" in vars(m)), {}
        )
        styles = {name: getattr(config, "init_lora_weights", None) for name, config in configs.items()}
        is_lora = all(config.peft_type == "LORA" for config in configs.values())
        if not is_lora or any(style not in (True, False, "gaussian") for style in styles.values()):
            raise ValueError(f"the adapter in {path} cannot be initialised from a seed. Only plain LoRA can.")
        return functools.partial(reset_adapters, layer, styles)


def _takes(rule: Any, count: int) -> bool:
    if not callable(rule):
        return False
    try:
        inspect.signature(rule).bind(*[None] * count)
    except TypeError:
        return False
    return True
