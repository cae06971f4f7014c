"""Which optimizer a leaf gets, with which options at a given step, and whether it runs on the leaf's rows."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .experiment import switches_of
from .probe import Finding, Needs, Plan, probe, trial
from .schedules import Moment
from .targets import Target

Groups = Callable[[str, Tensor], Mapping[str, Any] | None]
UNIVERSAL = ("lr", "weight_decay")  # What a group with an optimizer of its own inherits.


class Recipe(NamedTuple):
    cls: Any  # A class, or what is called as one.
    options: dict[str, Any]
    plan: Plan


class Planner:
    """Runs each experiment once."""

    def __init__(self) -> None:
        self._findings: dict[Any, Finding] = {}
        self._plans: dict[Any, Plan] = {}

    def recipe(self, cls: Any, options: dict[str, Any], switches: str, target: Target) -> Recipe:
        """Options with the same `switches` are taken to behave alike."""
        leaf = target.leaf
        local = target.local_shard.local
        key = cls, switches, leaf.shape, leaf.cut, local.dtype, local.device, target.world and target.world.grid.shape
        if key not in self._plans:
            self._plans[key] = self._plan(cls, options, switches, target)
        return Recipe(cls, options, self._plans[key])

    def _plan(self, cls: Any, options: dict[str, Any], switches: str, target: Target) -> Plan:
        leaf = target.leaf
        local = target.local_shard.local
        world = target.world
        if (key := (cls, switches, len(leaf.shape), local.device)) not in self._findings:
            _refuse_by_interface(cls)
            self._findings[key] = probe(cls, options, len(leaf.shape), local.device)
        finding = self._findings[key]
        if finding.needs is Needs.TRIAL and world and target.is_spread:
            return trial(cls, options, leaf, local, [place for place in world.grid.places if place.supplies(leaf)])
        return Plan(finding.needs is not Needs.ROWS, dict.fromkeys(finding.alike, leaf.shape), finding.shared)


class Recipes:
    def __init__(self, cls: type, groups: Groups | None, options: dict[str, Any]) -> None:
        self._cls = cls
        self._groups = groups
        self._options = options
        self._planner = Planner()

    def at(self, moment: Moment, targets: list[Target]) -> list[Recipe]:
        shared = moment.evaluated(self._options)
        recipes = []
        plain: dict[int, tuple[type, dict[str, Any], str]] = {}  # For the leaves without options of their own.
        for target in targets:
            own = self._groups(target.name, target.shown()) if self._groups else None
            if own is not None and not isinstance(own, Mapping):
                raise TypeError(f"groups must return a dict of options or None, and returned {own!r} for {target.name}")
            ndim = len(target.leaf.shape)
            if not own and ndim not in plain:
                plain[ndim] = self._choice(shared, {}, ndim)
            choice = self._choice(shared, moment.evaluated(own), ndim) if own else plain[ndim]
            recipes.append(self._planner.recipe(*choice, target))
        return recipes

    def _choice(self, shared: dict[str, Any], own: dict[str, Any], ndim: int) -> tuple[type, dict[str, Any], str]:
        is_spare = self._cls is torch.optim.Muon and ndim != 2
        cls = own.pop("optimizer", torch.optim.AdamW if is_spare else self._cls)
        require_class(cls)
        options = {name: value for name, value in shared.items() if cls is self._cls or name in UNIVERSAL} | own
        return cls, options, repr(switches_of(options))


def require_class(cls: object) -> None:
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise TypeError(f"optimizer takes a class such as torch.optim.AdamW, and its options by name, not {cls!r}")


def _refuse_by_interface(cls: Any) -> None:
    if not isinstance(cls, type) or not issubclass(cls, torch.optim.Optimizer):
        return
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise ValueError(
            f"{cls.__name__} evaluates the loss itself and treats all weights as one vector, so it cannot be sharded"
        )
    if issubclass(cls, torch.optim.SparseAdam):
        raise ValueError(f"{cls.__name__} needs sparse gradients, and the gradients of shards are dense. Use Adam.")
