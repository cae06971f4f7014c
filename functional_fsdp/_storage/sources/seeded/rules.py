"""Finds a module's own initialisers and their order, and the initialisation that none of them repeats."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeGuard

from torch import nn

from functional_fsdp._torch.modules import reset_method

from ..huggingface import is_transformers
from .constructors import Reference, in_method

RULE_NAME = re.compile(r"(?=.*(init|reset))(?=.*(weight|param|bias))\w+")
IN_PLACE = re.compile(r"(.*\.)?(init\.\w+|trunc_normal)_")
APPLY = re.compile(r"self\.((\w+\.)*)apply")
LIBRARIES = ("torch.", "transformers.", "peft.")  # Whose modules have all of their rules under the usual names.


class Rule(NamedTuple):
    """An initialiser. With a `scope` it takes a module, and is for each one at or below that path."""

    name: str  # As the constructor would refer to it.
    run: Callable[..., object]
    scope: str | None = None
    later: tuple[str, ...] = ()  # The paths of the parts and the ties that the constructor makes after it.


def rules_of(module: nn.Module) -> list[Rule]:
    """The initialisers that the constructor calls, in its order, and then the others that have a usual name."""
    return [*_called_rules(module), *uncalled_rules(module)]


def uncalled_rules(module: nn.Module) -> list[Rule]:
    """The rules that only other code would call. One that another rule calls is left to that, which may overrule it."""
    usual = _usual_rules(module)
    if _is_of_library(module):
        return usual
    called = _called_rules(module)
    known = {rule.name for rule in called}
    for rule in (*called, *usual):
        known |= {used.name for used in in_method(type(module), rule.name.removeprefix("self."))} - {rule.name}
    return [rule for rule in usual if rule.name not in known]


def _is_of_library(module: nn.Module) -> bool:
    return type(module).__module__.startswith(LIBRARIES)


def assigns(module: nn.Module, name: str) -> bool:
    """Whether the constructor assigns the tensor at this path of one of the module's parts, as it does to tie it."""
    return "." in name and f"self.{name}=" in _inline_names(type(module))


def fills_inline(module: nn.Module, name: str) -> bool:
    """Whether the constructor fills the tensor at this path after its last rule, and no other rule may stand for that.

    A write to `.data` is known by the tensor's own name alone, since it is often made through a loop's variable.
    """
    if _is_of_library(module):
        return False
    # A write in a branch may not have happened. If it has, the tensor has counted it, unless it was to `.data`.
    names = [used.name for used in _inline(type(module)) if not (used.is_conditional and IN_PLACE.fullmatch(used.name))]
    rules = {"self.post_init", *(rule.name for rule in _called_rules(module))}
    names = names[max((at for at, used in enumerate(names) if used in rules), default=0) :]
    through_data = re.compile(rf".*\.{re.escape(name.rpartition('.')[2])}\.data(=|(\.\w+)*\.\w+_)")
    arguments = {after.removesuffix(".data") for used, after in itertools.pairwise(names) if IN_PLACE.fullmatch(used)}
    is_filled = f"self.{name}" in arguments or any(map(through_data.fullmatch, names))
    return is_filled and all(rule.scope is not None for rule in uncalled_rules(module))


def makes_plain_tensors(module: nn.Module) -> bool:
    """Whether the constructor calls one of the old tensor classes, which always allocate on the CPU."""
    return not _inline_names(type(module)).isdisjoint({"torch.Tensor", "torch.FloatTensor"})


def takes(rule: object, count: int) -> TypeGuard[Callable[..., object]]:
    """Whether `rule` can be called with this many arguments."""
    if not callable(rule):
        return False
    try:
        inspect.signature(rule).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True


def _usual_rules(module: nn.Module) -> list[Rule]:
    """The rules under the names that PyTorch, transformers, timm and torchtitan use."""
    rules = [Rule(f"self.{reset.__name__}", reset)] if takes(reset := reset_method(module), 0) else []
    for name in ("_init_weights", "init_weights"):
        method = _method(module, name)
        if name == "_init_weights" and takes(method, 1):
            rules.append(Rule(f"self.{name}", method, ""))
        elif takes(method, 0):
            rules.append(Rule(f"self.{name}", method))
    return rules


def _called_rules(module: nn.Module) -> list[Rule]:
    return [] if _is_of_library(module) else list(_rules_among(_inline(type(module)), module))


def _rules_among(references: Sequence[Reference], module: nn.Module) -> Iterator[Rule]:
    """A constructor's initialisers. One in a branch may not have run, so it counts only under a usual name."""
    usual = {rule.name: rule for rule in _usual_rules(module)}
    for at, (name, is_conditional, scope) in enumerate(references):
        owner, _, last = name.rpartition(".")
        if owner not in ("self", "") or (is_conditional and name not in usual):
            continue
        function = _method(module, last) if owner else scope.get(name)
        applied = APPLY.fullmatch(references[at - 1].name)
        if applied and re.search("init|reset", last) and takes(function, 1):
            later = [after.name[len("self.") : -1] for after in references[at:] if re.fullmatch("self.*=", after.name)]
            yield Rule(name, function, applied[1].rstrip("."), tuple(later))
        elif name in usual:
            yield usual[name]
        elif owner and RULE_NAME.fullmatch(last) and takes(function, 0):
            yield Rule(name, function)


def _inline(kind: type) -> tuple[Reference, ...]:
    """What a class's constructor does outside of its rules."""
    return in_method(kind, "__init__", RULE_NAME.fullmatch)


def _inline_names(kind: type) -> set[str]:
    return {reference.name for reference in _inline(kind)}


def _method(module: nn.Module, name: str) -> object:
    """A method of the module's class. transformers' own `init_weights` only calls `_init_weights`, and ties."""
    method = inspect.getattr_static(type(module), name, None)
    if not inspect.isroutine(method) or not hasattr(method, "__get__"):
        return None
    is_driver = is_transformers(module) and name != "_init_weights" and method.__module__.startswith(LIBRARIES)
    return None if is_driver else method.__get__(module, type(module))
