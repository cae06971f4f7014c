"""An example batch, as the arguments of a call."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from functional_fsdp._torch import pytree


class Batch:
    """A mapping holds keyword arguments, a tuple or a list positional ones, and anything else is one argument."""

    def __init__(self, given: object) -> None:
        self.given = given
        if isinstance(given, Mapping):
            self._arguments: Any = (), dict(given)
        else:
            self._arguments = tuple(given) if isinstance(given, tuple | list) else (given,), {}
        tensors = [leaf for leaf in pytree.tree_leaves(self._arguments) if isinstance(leaf, Tensor)]
        if not tensors:
            raise TypeError(
                "batch is a tensor, a tuple of positional arguments or a dict of keyword arguments, with the tensors "
                f"of one rank's step. This {type(given).__name__} has no tensor."
            )
        if not any(tensor.numel() for tensor in tensors):
            raise ValueError("batch is empty")
        lengths = collections.Counter(len(tensor) for tensor in tensors if tensor.ndim and len(tensor))
        self.examples = max(lengths, key=lengths.__getitem__, default=1)  # The commonest first dimension.
        # Other lengths, such as that of all images' patches, belong to the examples in a way that is not known.
        self.can_split = set(lengths) <= {self.examples, 1}

    def arguments(self, parts: int, place: Callable[[Tensor], Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Those of the first of so many micro-batches. All of the batch is put on the device, by `place`."""
        placed: dict[int, Tensor] = {}

        def part(tensor: Tensor) -> Tensor:
            if id(tensor) not in placed:
                whole = place(tensor)
                is_cut = parts > 1 and tensor.shape[:1] == (self.examples,)
                first = whole[: math.ceil(self.examples / parts)] if is_cut else whole
                placed[id(tensor)] = first.requires_grad_(tensor.requires_grad)
            return placed[id(tensor)]

        args, kwargs = pytree.tree_map_only(Tensor, part, self._arguments)
        return args, kwargs
