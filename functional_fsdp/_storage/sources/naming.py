"""Matches a source's keys to a model's leaves. It looks at names and shapes alone."""

import collections
import fnmatch
import glob
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TypeVar

from functional_fsdp._errors import listed
from functional_fsdp._layout.leaves import Layout, refuse_differences, wrong_shape

from ..stored import DeferredTensor, Refused

Rename = Mapping[str, str] | Callable[[str], str | None] | None
Patterns = str | Iterable[str]
T = TypeVar("T")
WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def renamer(rename: Rename) -> Callable[[str], str | None]:
    """`rename` as a function.

    A mapping holds regular expressions and their replacements, which are applied in order.
    """
    if rename is None or isinstance(rename, Mapping):
        try:
            rules = [(re.compile(old), new) for old, new in (rename or {}).items()]
        except re.error as error:
            raise ValueError(f"rename's key {error.pattern!r} is not a regular expression: {error}") from None

        def substitute(name: str) -> str:
            for old, new in rules:
                name = old.sub(new, name)
            return name

        return substitute
    if not callable(rename):
        raise TypeError(f"rename is a dict or a function of a key, not {type(rename).__name__}")
    return rename


def renamed(values: Mapping[str, T], rename: Callable[[str], str | None]) -> dict[str, T]:
    """The values under their new names. A key whose new name is None is dropped."""
    origins: dict[str, str] = {}
    for old in values:
        if (new := rename(old)) is None:
            continue
        if not isinstance(new, str):
            raise TypeError(f"rename must return a string or None, and returned {new!r} for {old}")
        if origins.setdefault(new, old) != old:
            raise ValueError(f"{origins[new]} and {old} would both be named {new}")
    return {new: values[old] for new, old in origins.items()}


def matcher(what: str, patterns: Patterns, expressions: Iterable[str] = ()) -> Callable[[str], bool]:
    """A test of whether a key matches any pattern or regular expression. A pattern is a module's path or a glob."""
    given = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    if odd := [pattern for pattern in given if not isinstance(pattern, str)]:
        raise TypeError(f"{what} takes patterns of keys, such as 'head' or '*', not {odd[0]!r}")
    globs = [r"\A" + fnmatch.translate(f"{pattern}{tail}") for pattern in given for tail in ("", ".*")]
    compiled = [re.compile(expression) for expression in (*globs, *expressions)]
    return lambda name: any(expression.search(name) for expression in compiled)


def unwrapped(name: str) -> str:
    """A name without what `torch.compile` and checkpoint wrappers add to it."""
    return WRAPPERS.sub("", name)


def with_fitting_prefix(
    tensors: dict[str, DeferredTensor], names: Collection[str], drop_rest: bool
) -> dict[str, DeferredTensor]:
    """Removes or adds the one prefix that makes the most keys match. With `drop_rest`, keys without it go."""
    matches = collections.Counter((prefix, "") for key in tensors for prefix, rest in splits(key) if rest in names)
    matches.update(("", prefix) for name in names for prefix, rest in splits(name) if rest in tensors)
    most = max(matches.values(), default=0)
    if most <= sum(key in names for key in tensors):
        return tensors
    (old, new), *ties = [change for change, count in matches.items() if count == most]
    if ties and old:
        prefixes = listed(repr(a or b) for a, b in [(old, new), *ties])
        advice = f"rename={ {f'^{re.escape(old)}': ''} }"
        if not drop_rest:
            chosen = [key.removeprefix(old) for key in tensors if key.startswith(old)]
            advice += f", unexpected={_patterns_for([key for key in tensors if not key.startswith(old)], chosen)}"
        raise ValueError(f"the source has the model's keys under each of {prefixes}. Choose with {advice}.")
    if ties:
        return tensors

    def change(key: str) -> str | None:
        if not key.startswith(old):
            return None if drop_rest else key
        return key if new and key in names and new + key not in names else new + key.removeprefix(old)

    return renamed(tensors, change)


def in_chosen_part(
    tensors: Mapping[str, DeferredTensor],
    names: Collection[str],
    stored: Mapping[str, DeferredTensor],
    parts: Mapping[str, str],
) -> dict[str, DeferredTensor]:
    """Of a training checkpoint's renamed tensors, the model's and those stored beside them: no average or optimizer.

    `stored` has them under their first keys, and `parts` has the path of the dict that each of those keys was in.
    """
    origins = {id(deferred): key for key, deferred in stored.items()}
    chosen = set()
    for name in tensors.keys() & names:
        key = origins[id(tensors[name])]
        part = parts.get(key, "")
        chosen.add((part, max(part, key.removesuffix(name) if key.endswith(name) else "", key=len)))

    def is_chosen(key: str) -> bool:
        return any(parts.get(key, "") == part and key.startswith(prefix) for part, prefix in chosen)

    return {name: deferred for name, deferred in tensors.items() if not chosen or is_chosen(origins[id(deferred)])}


def match(
    layout: Layout,
    tensors: Mapping[str, DeferredTensor],
    may_lack: Callable[[str], bool],
    may_have: Callable[[str], bool],
    what: str,
    note: str = "",
) -> dict[str, dict[str, DeferredTensor]]:
    """For each leaf that the source has, what it has under each of the leaf's names. `note` goes in an error."""
    by_leaf = {}
    missing = []
    wrong = []
    lacking = []
    for name, leaf in layout.leaves.items():
        given = {alias: tensors[alias] for alias in leaf.names if alias in tensors}
        if refused := [deferred for deferred in given.values() if isinstance(deferred, Refused)]:
            raise ValueError(f"{what} cannot give {name}: {refused[0].reason}")
        misshapen = [
            wrong_shape(alias, deferred.shape, leaf.shape)
            for alias, deferred in given.items()
            if deferred.shape != leaf.shape
        ]
        if given and not misshapen:
            by_leaf[name] = given
        elif not any(map(may_lack, leaf.names)):
            lacking.append(name)
            wrong += misshapen
            if not misshapen:
                missing.append(name)
    known = layout.first_names.keys() | layout.keys
    unexpected = [key for key in tensors if key not in known and not may_have(key)]
    try:
        refuse_differences(f"{what} does not fit the model", missing, unexpected, wrong)
    except ValueError as error:
        reasons = [deferred.reason for key in unexpected if isinstance(deferred := tensors[key], Refused)]
        lines = [str(error), note, *reasons[:1], _advice(lacking, unexpected, by_leaf)]
        raise ValueError("\n".join(filter(None, lines))) from None
    return by_leaf


def _advice(lacking: Collection[str], unexpected: Collection[str], fitting: Collection[str]) -> str:
    """The options that would mend a misfit, with their values if those are few and something fits at all."""
    options = []
    for option, keys, effect in [
        ("missing", lacking, "takes those weights from the model"),
        ("unexpected", unexpected, "skips those keys"),
    ]:
        patterns = _patterns_for(keys, fitting)
        if patterns:
            options.append(f"{option}={patterns if fitting and len(patterns) <= 8 else '[patterns]'} {effect}")
    return ", ".join(["rename= changes keys"] * bool(lacking and unexpected) + options) + "."


def _patterns_for(keys: Collection[str], others: Collection[str]) -> list[str]:
    """A few patterns that match all of `keys`, and none of `others`."""
    words = {word for key in others for word in key.split(".")}
    paths = {prefix for key in others for prefix, _ in splits(key)}

    def pattern(key: str) -> str:
        path = next((prefix[:-1] for prefix, _ in splits(key) if prefix not in paths), key)
        parent, _, word = path.rpartition(".")
        return f"*.{glob.escape(word)}" if parent and word not in words and not word.isdigit() else glob.escape(path)

    return list(dict.fromkeys(map(pattern, keys)))


def splits(key: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a dotted key into a prefix and the rest."""
    return ((key[: dot.end()], key[dot.end() :]) for dot in re.finditer(r"\.", key))
