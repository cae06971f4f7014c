"""Puts the tensor subclasses in an optimizer's state together again from their `Parts`.

A checkpoint names no code, so a trial step of the optimizer shows which classes to make.
"""

import contextlib
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from functional_fsdp._layout.leaves import refuse_differences, wrong_shape
from functional_fsdp._layout.quantised.flattened import SubclassSpec

from .experiment import OptimizerClass, isolated, switches_of
from .nested import (
    Parts,
    Path,
    State,
    build_subclass,
    find_in_state,
    is_wrapper,
    map_state,
    name_at,
    parts_of,
    subclass_spec_of,
)


class _SubclassSample(NamedTuple):
    """A tensor subclass as a trial step made it."""

    spec: SubclassSpec
    shapes: dict[str, torch.Size]  # Of its parts.


# A cache of `_sampled`, which depends only on its arguments. An entry goes when its optimizer class does.
_samples: weakref.WeakKeyDictionary[OptimizerClass, dict[str, dict[Path, _SubclassSample]]] = (
    weakref.WeakKeyDictionary()
)


def rewrap_subclasses(
    state: State, cls: OptimizerClass, options: dict[str, object], like: Tensor, shape: tuple[int, ...]
) -> State:
    """The reverse of `opened`, for a weight of this shape with the dtype and device of `like`."""

    def wrapper(path: Path, parts: Parts) -> Tensor:
        known = _samples.setdefault(cls, {})
        key = repr((switches_of(options), shape, like.dtype))
        if key not in known:
            known[key] = _sampled(cls, options, like, shape)
        sample = known[key].get(path)
        if sample is None:
            raise ValueError(f"the state is another optimizer's: {cls.__name__} does not quantise its {name_at(path)}")
        shapes = {name: part.shape for name, part in parts.tensors.items()}
        refuse_differences(
            f"{name_at(path)} is the state of other weights, or of another optimizer than {cls.__name__}",
            (name for name in sample.shapes if name not in shapes),
            (name for name in shapes if name not in sample.shapes),
            (wrong_shape(n, shapes[n], want) for n, want in sample.shapes.items() if shapes.get(n, want) != want),
        )
        return build_subclass(sample.spec, map_state(lambda _, part: part.to(like.device), parts))

    result: State = map_state(wrapper, state, Parts)
    return result


def _sampled(
    cls: OptimizerClass, options: dict[str, object], like: Tensor, shape: tuple[int, ...]
) -> dict[Path, _SubclassSample]:
    """The tensor subclasses that one step leaves in the state of such a weight."""

    def on(device: torch.device) -> dict[Path, _SubclassSample]:
        weight = nn.Parameter(torch.ones(shape, dtype=like.dtype, device=device))
        weight.grad = torch.ones_like(weight)
        with isolated(cls, like.device):
            optimizer = cls([weight], **options)
            optimizer.step()
        wrappers = {path: value for path, value in find_in_state(optimizer.state[weight]).items() if is_wrapper(value)}
        return {
            path: _SubclassSample(
                subclass_spec_of(value), {name: part.shape for name, part in parts_of(value).tensors.items()}
            )
            for path, value in wrappers.items()
        }

    with contextlib.suppress(Exception):  # The meta device takes no memory, but not every step can run on it.
        return on(torch.device("meta"))
    return on(like.device)
