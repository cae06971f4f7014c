"""How a module initialises its own weights."""

from collections.abc import Callable

from torch import nn


def reset_method(module: nn.Module) -> Callable[[], object] | None:
    """A module's `reset_parameters`, if any. `nn.MultiheadAttention` and `nn.Transformer` keep theirs private."""
    method = getattr(type(module), "reset_parameters", None) or getattr(type(module), "_reset_parameters", None)
    return method and method.__get__(module)
