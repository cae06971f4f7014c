"""Puts back what a model's code changes in a step: its attributes, and the random generators."""

import collections
import contextlib
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import nn

DEPTH = 2  # How many other objects deep the attributes of a module are followed.
_SHARED = torch.Tensor, type, types.ModuleType, types.FunctionType, types.MethodType


@contextlib.contextmanager
def restored(*roots: object) -> Iterator[None]:
    """A cache that the model fills would otherwise be left with `meta` tensors."""
    saved = [(container, _items(container)) for container in _containers(roots)]
    python_state = random.getstate()
    numpy_state = numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
        for container, items in saved:
            if (items or container) and list(map(id, _items(container))) != list(map(id, items)):
                _refill(container, items)


def _containers(roots: tuple[object, ...]) -> Iterator[Any]:
    seen = set()
    queue = collections.deque((root, 0) for root in roots)
    while queue:
        value, depth = queue.popleft()
        if value is None or type(value) in (bool, int, float, str) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | set | collections.deque):
            yield value
            queue += [(item, depth) for item in (value.values() if isinstance(value, dict) else value)]
        elif isinstance(value, tuple):
            queue += [(item, depth) for item in value]
        elif isinstance(value, nn.Module):
            queue.append((vars(value), 0))
        elif depth < DEPTH and hasattr(value, "__dict__") and not isinstance(value, _SHARED):
            queue.append((vars(value), depth + 1))


def _items(container: Any) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[object]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
