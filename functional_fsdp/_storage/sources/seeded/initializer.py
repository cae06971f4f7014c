"""Values for tensors on the meta device, by the model's own initialisers, one unit at a time.

The initialisers run on a copy of the model in which only that unit has memory. A unit's seed depends on its name alone,
so any rank can compute it and the number of ranks does not matter.
"""

import functools
import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from functional_fsdp import _torch
from functional_fsdp._errors import listed
from functional_fsdp._params.params import is_inexact

from ...meta_model import TensorSlot, meta_copy, parameter_like, slots_of
from ..adapters import ADDED, is_adapted, is_peft, reset_adapters
from ..huggingface import is_diffusers, is_transformers, tie_targets
from ..naming import unwrapped
from .rebuilt import RebuiltModel, configured_models
from .rules import Rule, assigns, fills_inline, makes_plain_tensors, rules_of, uncalled_rules

Initializer = Callable[[], object]


class SeededInitializer:
    """Runs a model's initialisers, or its library's constructor, for some of its tensors."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self._seed = seed
        meta_model = meta_copy(model)
        self._modules = dict(meta_model.named_modules())
        self._places: dict[int, list[TensorSlot]] = {}  # In the copy, by the id of the model's own tensor.
        for (_, table, name), place in zip(slots_of(model), slots_of(meta_model), strict=True):
            self._places.setdefault(id(table[name]), []).append(place)
        for slots in self._places.values():
            if len(slots) > 1:  # A tied weight has the values of the slot that it was made for.
                slots[:] = [slot for slot in slots if not self._is_tied_later(slot)] or slots
                slots.sort(key=self._is_assigned)
        self._configured = [path for path, _ in configured_models(meta_model)]
        self._rebuilt = functools.cache(lambda path: RebuiltModel(self._modules[path], self._seed_for(path)))
        self._has_warned = False

    def values(self, unit: Sequence[Tensor]) -> list[Tensor]:
        """Values on the CPU for some of the model's tensors. Raises if nothing writes one of their elements.

        A diffusers model has only its constructor. A transformers model has rules, which leave a few tensors to that.
        """
        values: dict[int, Tensor] = {}
        for is_library in (is_diffusers, is_transformers):
            by_root: dict[str | None, list[Tensor]] = {}
            for tensor in (tensor for tensor in unit if id(tensor) not in values):
                by_root.setdefault(self._root_of(tensor, is_library), []).append(tensor)
            for root, tensors in by_root.items():
                if root is not None or is_library is is_diffusers:
                    values |= self._written(tensors, root)
        if unset := [self._places[id(tensor)][0] for tensor in unit if id(tensor) not in values]:
            owner = type(self._modules[unset[0].path]).__name__
            raise ValueError(
                f"{listed(map(_name_of, unset), 3)}: on the meta device, with no value in the source and no rule that "
                f"gives it one. Give {owner} a reset_parameters() that fills it, build that module on the CPU, or "
                "assign it values."
            )
        return [values[id(tensor)] for tensor in unit]

    def _is_tied_later(self, slot: TensorSlot) -> bool:
        """Whether transformers fills the slot with another weight, which it does after all initialisation."""
        models = [path for path in _paths_above([slot.path]) if is_transformers(self._modules[path])]
        return any(_name_in(path, slot) in tie_targets(self._modules[path]) for path in models)

    def _is_assigned(self, slot: TensorSlot) -> bool:
        """Whether the constructor of a module further out puts another tensor in the slot."""
        return any(assigns(self._modules[path], _name_in(path, slot)) for path in _paths_above([slot.path]))

    def _root_of(self, tensor: Tensor, is_library: Callable[[object], bool]) -> str | None:
        """The path of the library's model whose constructor makes this tensor, if there is one."""
        slot = self._places[id(tensor)][0]
        owner = self._modules[slot.path]
        roots = (path for path in self._configured if _is_below(slot.path, path) and is_library(self._modules[path]))
        return next((root for root in roots if self._rebuilt(root).has(_name_in(root, slot), tensor, owner)), None)

    def _written(self, unit: Sequence[Tensor], root: str | None) -> dict[int, Tensor]:
        """The values of those tensors whose every element gets one, by id."""
        places = [self._places[id(tensor)] for tensor in unit]
        values = self._run(unit, places, root, 0)
        # Integers have no NaN. One that nothing writes shows by following what it was filled with.
        again = values if all(map(is_inexact, unit)) else self._run(unit, places, root, 1)
        return {
            id(tensor): value
            for tensor, value, other in zip(unit, values, again, strict=True)
            if not value.is_meta and value.shape == tensor.shape and (value == other).all()
        }

    def _run(
        self, unit: Sequence[Tensor], places: list[list[TensorSlot]], root: str | None, filler: int
    ) -> list[Tensor]:
        """Gives the unit memory, and runs its initialisers.

        The memory has what the constructor at `root` makes, or else NaN, or `filler` for integers.
        """
        before = [(table, name, table[name]) for slots in places for _, table, name in slots]
        first = places[0][0]
        seed = self._seed_for(f"{first.path}.{first.name}")
        try:
            starts = self._starts(unit, root, seed, filler)
            for tensor, slots, start in zip(unit, places, starts, strict=True):
                value = parameter_like(start, like=tensor)
                for _, table, name in slots:
                    table[name] = value
            with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
                torch.default_generator.manual_seed(seed if root is None else seed ^ 1)
                for rule in self._rules(places, root):
                    rule()
            values = [slots[0].table[slots[0].name].detach() for slots in places]
        except Exception as error:
            error.add_note(f"The model's rules were initialising {first.path}, with all else on the meta device.")
            raise
        finally:
            for table, name, meta in before:
                table[name] = meta
        for tensor, start, value in zip(unit, starts, values, strict=True):
            if value.is_set_to(start):
                self._warn_of_missed_writes(tensor, value, root)
        return values

    def _starts(self, unit: Sequence[Tensor], root: str | None, seed: int, filler: int) -> list[Tensor]:
        if root is None:
            fills = [torch.nan if is_inexact(tensor) else filler for tensor in unit]
            return [torch.full(t.shape, fill, dtype=t.dtype, device="cpu") for t, fill in zip(unit, fills, strict=True)]
        names = [_name_in(root, self._places[id(tensor)][0]) for tensor in unit]
        made = self._rebuilt(root).values(names, seed)
        return [made[name].to(tensor.dtype, copy=True) for name, tensor in zip(names, unit, strict=True)]

    def _seed_for(self, name: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self._seed} {name}".encode()).digest()[:8])

    def _warn_of_missed_writes(self, tensor: Tensor, value: Tensor, root: str | None) -> None:
        """Warns if other code than the rules has initialised a weight. On `meta` it still counts its writes."""
        slot, *tied = self._places[id(tensor)]
        above = [self._modules[path] for path in _paths_above([slot.path])]
        if self._has_warned or not isinstance(tensor, nn.Parameter) or any(map(is_adapted, above)):
            return
        writes = _torch.version(value)
        if root is not None:
            writes += _torch.version(self._rebuilt(root).tensors[_name_in(root, slot)])
        is_plain = not any(map(is_transformers, above))  # transformers' rules overrule most of what constructors do.
        is_counted = is_plain and not tied and _torch.version(tensor) > writes
        is_inline = root is None and (
            (is_plain and not tied and not _torch.version(tensor) and self._is_assigned(slot))
            or any(fills_inline(self._modules[path], _name_in(path, slot)) for path in _paths_above([slot.path]))
        )
        if is_counted or is_inline:
            self._has_warned = True
            warnings.warn(
                f"The model seems to initialise weights such as {_name_of(slot)} by code that a seed cannot run again, "
                "such as lines of an __init__, so the seeded weights lack that step. Move it into that module's "
                "reset_parameters(), or build the model on the CPU.",
                stacklevel=1,
            )

    def _rules(self, places: list[list[TensorSlot]], root: str | None) -> Iterator[Initializer]:
        """The initialisers of these tensors' modules and of all above, but for those that `root`'s constructor ran.

        They come in the order of construction: a module's parts before it, so that it may overrule them.
        """
        owners = [slots[0].path for slots in places]
        paths = _paths_above(owners)
        tied = [slot for slots in places if len(slots) > 1 for slot in slots]
        claimed: set[str] = set()  # A transformers model leaves alone the models inside it, and adapters come later.
        for path in paths:
            module = self._modules[path]
            below = [other for other in paths if _is_below(other, path)]
            if root is not None and _is_below(path, root):
                is_users = path == root and not type(module).__module__.startswith(("diffusers.", "transformers."))
                rules = uncalled_rules(module) if is_users else []
            elif is_adapted(module):
                added = [other for other in below if other != path and not other.startswith(f"{path}.base_layer")]
                if added or path in owners:
                    yield self._adapter_rule(path, module)
                claimed.update(added, [path])
                continue
            else:
                rules = rules_of(module)
            for rule in rules:
                if rule.scope is None:
                    yield rule.run
                    continue
                parts = [part for part in self._parts_for(rule, path, below, tied) if part not in claimed]
                yield from (functools.partial(rule.run, self._modules[part]) for part in parts)
            if is_transformers(module):
                claimed.update(below, (slot.path for slot in tied if _is_below(slot.path, path)))

    def _parts_for(self, rule: Rule, path: str, below: list[str], tied: list[TensorSlot]) -> list[str]:
        """The modules that the one at `path` applies a rule to. Of those that share a weight, the last one wins."""
        sharing = {slot.path for slot in tied if _name_in(path, slot) not in rule.later} - set(below[-1:])
        order = [part for part in self._modules if part in sharing] if sharing else []
        parts = [part for part in below[:-1] if part not in sharing] + order + below[-1:]
        scope, *later = (f"{path}.{name}".strip(".") for name in (rule.scope, *rule.later))
        return [part for part in parts if _is_below(part, scope) and not any(_is_below(part, new) for new in later)]

    def _adapter_rule(self, path: str, layer: nn.Module) -> Initializer:
        configs: Any = next(
            (m.peft_config for m in self._modules.values() if is_peft(m) or "peft_config" in vars(m)), {}
        )
        styles = {name: getattr(config, "init_lora_weights", None) for name, config in configs.items()}
        is_lora = all(config.peft_type == "LORA" for config in configs.values())
        if not is_lora or any(style not in (True, False, "gaussian") for style in styles.values()):
            raise ValueError(
                f"the adapter in {path} cannot be initialised from a seed. Only plain LoRA can. Add it to a model "
                "that has values."
            )
        return functools.partial(reset_adapters, layer, styles)


def uninitialised_weights(model: nn.Module) -> set[int]:
    """The ids of the weights that a transformers model, built on `meta`, has in memory that nothing has written.

    `torch.Tensor(2, 3)` ignores the meta device, and transformers then initialises nothing.
    """
    unwritten: set[int] = set()
    for part in filter(is_transformers, model.modules()):
        if not any(weight.is_meta for weight in part.parameters()):
            continue
        weights = [(weight, makes_plain_tensors(m)) for m in part.modules() for weight in m.parameters(recurse=False)]
        others = [weight.is_meta for weight, is_plain in weights if not is_plain]
        if 2 * sum(others) > len(others):  # It was built there, and is no loaded model with a new part.
            unwritten.update(id(w) for w, is_plain in weights if is_plain and not w.is_meta and not _torch.version(w))
    return unwritten


def _paths_above(owners: Sequence[str]) -> list[str]:
    """The paths of these modules and of all that hold them, the innermost first."""
    above = {".".join(path.split(".")[:depth]) for path in owners for depth in range(path.count(".") + 2)}
    return sorted(above, key=lambda path: (-len(path.split(".")) if path else 0, path))


def _is_below(path: str, root: str) -> bool:
    return not root or path == root or path.startswith(f"{root}.")


def _name_of(slot: TensorSlot) -> str:
    return f"{slot.path}.{slot.name}".lstrip(".")


def _name_in(root: str, slot: TensorSlot) -> str:
    """A tensor's name in the model at `root`, as that was before it got any adapters or wrappers."""
    return unwrapped(ADDED.sub("", _name_of(slot).removeprefix(f"{root}.")))
