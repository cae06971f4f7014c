"""Limits on the JSON and the pickles that describe tensors. They are checked before a parser builds anything.

A parser needs tens of bytes for each byte of its input, and recurses as deep as that input tells it to.
"""

import json
import pickletools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

DEEPEST = 100
MOST_TOKENS = 2**22  # A tensor takes 17 in a safetensors header, and 3 in an index.
MOST_PENDING = 2**20  # Values on a pickle's stack. A pickler adds them to a container a thousand at a time.
MOST_REPEATS = 2**20  # Values that a walk meets again, since their container is in several places. That counts as 8.
TOO_DEEP = f"it is nested more than {DEEPEST} levels deep"
TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(?P<open>[\[{])|(?P<close>[\]}])|,', re.DOTALL)
FILLS = {"APPEND": list, "APPENDS": list, "SETITEM": dict, "SETITEMS": dict}


def parse_json(text: bytes) -> Any:
    depth = 0
    for count, token in enumerate(TOKEN.finditer(text)):
        if token.lastgroup:
            depth += 1 if token.lastgroup == "open" else -1
        if depth > DEEPEST:
            raise ValueError(TOO_DEEP)
        if count > MOST_TOKENS:
            raise ValueError("it holds far too many values")
    return json.loads(text)


class Pickled(NamedTuple):
    """What is known of a value that a pickle would build."""

    origin: str = ""  # The class or function that it is, or that made it.
    depth: int = 0  # Of tuples in tuples, which `hash` follows with no limit.
    size: int = 1  # Of the same, counting a shared one each time.


def check_pickle(data: bytes, first: int | None = None) -> dict[str, type]:
    """Follows a pickle's instructions without building its values, and raises if they are out of all proportion.

    That takes about a second for each MB, so it can stop after the `first` bytes. Returns the classes whose objects
    the pickle fills as a `dict` or a `list`.
    """
    plain = Pickled()
    stack: list[Pickled] = []
    marks: list[int] = []
    memo: dict[int, Pickled] = {}
    containers: dict[str, type] = {}
    for opcode, argument, position in _instructions(data):
        if first is not None and position > first:
            break
        name = opcode.name
        if name == "MARK":
            marks.append(len(stack))
        elif name == "MEMOIZE" or name.endswith("PUT"):
            if (argument or 0) > position:  # The unpickler would allocate a table of this length.
                raise ValueError(f"it claims to have {argument:,} objects")
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        elif name == "GLOBAL":
            stack.append(Pickled(argument.replace(" ", ".")))
        elif not opcode.stack_before:
            stack += [plain] * len(opcode.stack_after)
        else:
            before = opcode.stack_before
            has_mark = pickletools.markobject in before
            start = marks.pop() - before.index(pickletools.markobject) if has_mark else len(stack) - len(before)
            taken = stack[start:]
            made = _tuple_of(taken, len(data)) if name.startswith(("TUPLE", "FROZENSET")) else (taken or [plain])[0]
            stack[start:] = [made] * len(opcode.stack_after)
            if name in FILLS and made.origin:
                containers[made.origin] = FILLS[name]
        if len(stack) + len(marks) > MOST_PENDING:
            raise ValueError("it holds far too many values")
    return containers


def _instructions(data: bytes) -> Iterator[tuple[pickletools.OpcodeInfo, Any, Any]]:
    try:
        yield from pickletools.genops(data)
    except ValueError as error:
        raise ValueError(f"it is not a whole pickle: {str(error)[:200]}") from None


def _tuple_of(items: list[Pickled], file_size: int) -> Pickled:
    made = Pickled("", 1 + max((item.depth for item in items), default=0), 1 + sum(item.size for item in items))
    if made.depth > DEEPEST:
        raise ValueError(TOO_DEEP)
    if made.size > file_size + MOST_REPEATS:
        raise ValueError("it repeats its own parts far too often")
    return made


def check_nesting(value: object) -> None:
    """Raises unless a walk through the dicts, lists and tuples of an unpickled value soon ends."""
    seen: set[int] = set()
    repeats = 0

    def visit(node: object, above: tuple[int, ...]) -> None:
        nonlocal repeats
        if not isinstance(node, Mapping | list | tuple):
            return
        if id(node) in above:
            raise ValueError(f"it has a cycle, in which a {type(node).__name__} holds itself")
        if len(above) > DEEPEST:
            raise ValueError(TOO_DEEP)
        repeats += 8 + len(node) if id(node) in seen else 0
        if repeats > MOST_REPEATS:
            raise ValueError("it repeats its own parts far too often")
        seen.add(id(node))
        for child in node.values() if isinstance(node, Mapping) else node:
            visit(child, (*above, id(node)))

    visit(value, ())
