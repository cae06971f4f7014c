"""A weight inside a call: its handle, and what happens when the model uses one.

An operation on a handle goes through `torch_function.py`, above autograd, and then through `handle.py`, below it,
where `source.py` provides the data. `precision.py` has the rule for mixed precision.
"""

from .handle import Handle
from .torch_function import torch_function

# It needs most of this package, which in turn needs the class. No import of the class can come before this line.
Handle.__torch_function__ = classmethod(torch_function)  # type: ignore[method-assign, assignment]
