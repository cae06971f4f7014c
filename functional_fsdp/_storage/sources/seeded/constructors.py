"""What a module's constructor refers to and assigns, read from its code.

A constructor cannot be run again, since its arguments are gone. But its code shows which initialisers it calls, in
which order, and on which parts.
"""

import dis
import functools
import inspect
import re
from collections.abc import Callable
from typing import NamedTuple

DEEPEST = 3  # Methods that use methods.
FRAMEWORKS = ("torch.nn.modules.module", "transformers.modeling_utils")  # Their base classes initialise nothing.
StopsAt = Callable[[str], object] | None
JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Reference(NamedTuple):
    """A dotted name in a function's code, such as `self.head.apply`. One that is assigned ends with "="."""

    name: str
    is_conditional: bool  # In a branch or a loop.
    scope: dict[str, object]  # The function's globals.


def in_method(kind: type, method: str, stops_at: StopsAt = None) -> tuple[Reference, ...]:
    """The names in each definition of a method, the bases' first.

    After another method's name come the names in that one, unless `stops_at` is true of it.
    """
    return _in_method(kind, method, stops_at, ())


@functools.lru_cache(maxsize=4096)
def _in_method(kind: type, method: str, stops_at: StopsAt, above: tuple[str, ...]) -> tuple[Reference, ...]:
    references = []
    for base in reversed(kind.__mro__):
        function = vars(base).get(method)
        function = getattr(function, "__func__", function)
        if not inspect.isfunction(function) or base.__module__ in FRAMEWORKS:
            continue
        for reference in _references(inspect.unwrap(function)):
            references.append(reference)
            owner, _, used = reference.name.rpartition(".")
            is_new = owner == "self" and used not in (method, *above) and len(above) < DEEPEST
            if is_new and not (stops_at and stops_at(used)):
                references += [
                    inner._replace(is_conditional=inner.is_conditional or reference.is_conditional)
                    for inner in _in_method(kind, used, stops_at, (method, *above))
                ]
    return tuple(references)


def _references(function: Callable[..., object]) -> tuple[Reference, ...]:
    references: list[Reference] = []
    branch_end = 0
    for instruction in dis.get_instructions(function) if inspect.isfunction(function) else ():
        value = instruction.argval
        if instruction.opcode in JUMPS:
            branch_end = max(branch_end, value)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR") and references:
            mark = "=" if instruction.opname == "STORE_ATTR" else ""
            references[-1] = references[-1]._replace(name=f"{references[-1].name}.{value}{mark}")
        elif re.search("LOAD_(FAST|DEREF|GLOBAL)", instruction.opname):
            names = value if isinstance(value, tuple) else (value,)  # Python 3.13 loads two variables at once.
            references += [Reference(name, instruction.offset < branch_end, function.__globals__) for name in names]
    return tuple(references)
