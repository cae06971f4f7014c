"""`jit`: a whole step as one function. So far it runs eagerly on every device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from functional_fsdp.transforms._scope import require_function


def jit(step: Callable[..., Any], donate: int | Sequence[int] = ()) -> Callable[..., Any]:
    """Runs a whole step, eagerly. `donate` has the numbers of the arguments whose memory the step may reuse.

    >>> import torch, functional_fsdp as ff
    >>> ff.jit(lambda x: 2 * x)(torch.ones(2))
    tensor([2., 2.])
    """
    require_function(step, "jit")
    numbers = tuple(donate) if isinstance(donate, Sequence) else (donate,)
    if not all(type(number) is int for number in numbers):
        raise TypeError(f"donate has argument numbers, such as (0, 1), not {donate!r}")

    @functools.wraps(step, updated=())
    def jitted(*args: Any, **kwargs: Any) -> Any:
        return step(*args, **kwargs)

    return jitted
