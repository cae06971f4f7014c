"""Which optimizer a leaf gets, with which options at a given step."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _trace
from .probe import Needs, probe
from .schedules import Moment
from .targets import Target

Groups = Callable[[str, Tensor], Mapping[str, Any] | None]
UNIVERSAL = ("lr", "weight_decay")  # What a group with an optimizer of its own inherits.


class Recipe(NamedTuple):
    cls: type
    options: dict[str, Any]
    needs: Needs


class Recipes:
    def __init__(self, cls: type, groups: Groups | None, options: dict[str, Any]) -> None:
        self._cls, self._groups, self._options = cls, groups, options
        self._needs: dict[str, Needs] = {}

    def at(self, moment: Moment, targets: list[Target]) -> list[Recipe]:
        shared, recipes = moment.evaluated(self._options), []
        plain: dict[tuple[int, torch.device], Recipe] = {}  # For the leaves without options of their own.
        for target in targets:
            own = self._groups(target.name, target.shown()) if self._groups else None
            if own is not None and not isinstance(own, Mapping):
                raise TypeError(f"groups must return a dict of options or None, and returned {own!r} for {target.name}")
            kind = len(target.leaf.shape), target.piece.local.device
            if not own and kind not in plain:
                plain[kind] = self._recipe(shared, {}, *kind)
            recipes.append(self._recipe(shared, moment.evaluated(own), *kind) if own else plain[kind])
        return recipes

    def _recipe(self, shared: dict[str, Any], own: dict[str, Any], ndim: int, device: torch.device) -> Recipe:
        is_spare = self._cls is torch.optim.Muon and ndim != 2
        cls = own.pop("optimizer", torch.optim.AdamW if is_spare else self._cls)
        require_class(cls)
        options = {name: value for name, value in shared.items() if cls is self._cls or name in UNIVERSAL} | own
        switches = _switches(options | {"lr": None})  # The probe picks a rate of its own.
        if (key := repr((cls, switches, ndim, device))) not in self._needs:
            with torch.inference_mode(False), torch.no_grad(), _trace.tracing(_trace.Trace(is_graphed=False)):
                self._needs[key] = probe(cls, options, ndim, device)
        return Recipe(cls, options, self._needs[key])


def require_class(cls: object) -> None:
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise TypeError(f"optimizer takes a class such as torch.optim.AdamW, and its options by name, not {cls!r}")


def _switches(value: Any) -> Any:
    """Numbers may follow a schedule, and only whether one is zero can switch a feature."""
    if isinstance(value, dict):
        return {name: _switches(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_switches, value))
    return "a tensor" if isinstance(value, Tensor) else bool(value) if isinstance(value, float) else value
