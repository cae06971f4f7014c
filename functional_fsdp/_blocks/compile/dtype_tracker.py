"""Works out what mixed precision would do to each tensor of a trace, if the module ran eagerly.

It has no rule of its own. It runs `_handle/precision.py` on meta tensors, with a kernel that only records the dtypes
that it gets, and asks `_handle/full_precision` which results have exact values.
"""

import contextlib
import contextvars
import enum
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, fx

from functional_fsdp import _torch
from functional_fsdp._handle import full_precision, precision
from functional_fsdp._handle.handle import Handle
from functional_fsdp._handle.operations import CASTS, NORMS, PRODUCTS
from functional_fsdp._torch.arguments import among, name_of, written_by
from functional_fsdp._torch.compiler import dynamo
from functional_fsdp._torch.compiler.dynamo import fake_value
from functional_fsdp._torch.typedefs import Args, Kwargs

from .plain_weights import PlainWeights, storage_of

# The dtype of each tensor among the arguments, and that of the result if it changes. A trace takes only plain tuples.
Casts = tuple[tuple[torch.dtype, ...], torch.dtype | None]


class Role(enum.Enum):
    """What a tensor of the trace would be in eager code."""

    PLAIN = enum.auto()
    HANDLE = enum.auto()
    UNCAST_BUFFER = enum.auto()


class TracedOperation:
    """A call in a trace, with a node of the graph in place of each tensor."""

    def __init__(self, func: object, args: Args, kwargs: Kwargs) -> None:
        self.func = func
        self.name = name_of(func)
        self.operands = among(fx.Node, args, kwargs)
        self._args = tuple(args)
        self._kwargs = dict(kwargs)

    def arguments(self, value_of: Callable[[fx.Node], Any]) -> tuple[Args, Kwargs]:
        """The arguments with a value for each node."""
        args, kwargs = fx.node.map_arg((self._args, self._kwargs), value_of)
        return [list(arg) if isinstance(arg, list) else arg for arg in args], dict(kwargs)  # They were immutable.

    def targets(self) -> list[fx.Node]:
        """The operands that it writes to."""
        nodes = {id(fake_value(node)): node for node in self.operands}
        return [nodes[id(fake)] for fake in written_by(self.func, *self.arguments(fake_value)) if id(fake) in nodes]


def may_cast(func: object, args: Args, kwargs: Kwargs) -> bool:
    """Whether mixed precision might cast this operation's operands, none of which is an `UncastBuffer`."""
    dtypes = {tensor.dtype for tensor in among(Tensor, args, kwargs) if tensor.is_floating_point()}
    return len(dtypes) > 1 and (name_of(func) in PRODUCTS or name_of(func) in NORMS)


class DtypeTracker:
    """Follows one trace, operation by operation."""

    # That of the running trace. The compiler passes its callbacks nothing of ours.
    current: ClassVar[contextvars.ContextVar["DtypeTracker"]] = contextvars.ContextVar("DtypeTracker.current")

    def __init__(self, weights: PlainWeights) -> None:
        self._weights = weights
        self._roles: dict[fx.Node, Role] = {}
        self.exact_values: dict[fx.Node, dynamo.VariableTracker] = {}  # Those that the graph computes.
        self._precisions: dict[fx.Node, tuple[torch.dtype, torch.dtype]] = {}  # Their compute and stored dtypes.
        self._tracked: set[object] = set()  # The storages of all that would have an exact value in eager code.
        self.lacks_exact_value = False  # A write needs one that the graph does not compute.

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = DtypeTracker.current.set(self)
        try:
            yield
        finally:
            DtypeTracker.current.reset(token)

    def role(self, node: fx.Node) -> Role:
        if node in self._roles:
            return self._roles[node]
        if node.op == "placeholder":
            real = dynamo.real_value(node)
            if id(real) in self._weights.uncast_buffers:
                return Role.UNCAST_BUFFER
            return Role.HANDLE if storage_of(real) in self._weights.gathered else Role.PLAIN
        first = node.args[0] if node.args else None  # No mode sees `.T`, or an item of a tuple.
        if isinstance(first, fx.Node) and storage_of(fake_value(node)) is _first_storage(first):
            return self.role(first)
        return Role.PLAIN

    def casts_for(self, operation: TracedOperation) -> Casts | None:
        """The casts that eager code would make around an operation, or None if it would make none."""
        fakes = [fake_value(node) for node in operation.operands]
        if len({fake.dtype for fake in fakes if fake.is_floating_point()}) < 2:
            return None
        # The result is still a bool only if nothing cast it.
        result, dtypes = self._dry_run(operation, torch.empty((), dtype=torch.bool, device="meta"))
        casts = dtypes, None if result.dtype == torch.bool else result.dtype
        return None if casts == (tuple(fake.dtype for fake in fakes), None) else casts

    def note_write(self, operation: TracedOperation) -> bool:
        """Returns whether the operation writes to a buffer, and so must take exact operands."""
        targets = operation.targets()
        if Role.UNCAST_BUFFER not in map(self.role, targets):
            return False
        rounded = filter(self._is_rounded, operation.operands)
        self.lacks_exact_value |= any(node not in self.exact_values or node in targets for node in rounded)
        return True

    def note_roles(self, operation: TracedOperation, result: object) -> None:
        roles = [self.role(node) for node in operation.operands]
        for node in among(fx.Node, [result], None):
            role = Role.PLAIN
            fake = fake_value(node)
            if Role.UNCAST_BUFFER in roles:
                eager_result, _ = self._dry_run(operation, _meta(fake))
                if isinstance(eager_result, precision.UncastBuffer):
                    role = Role.UNCAST_BUFFER
            elif roles[:1] == [Role.HANDLE]:
                is_view = storage_of(fake) is _first_storage(operation.operands[0])
                if is_view or operation.name in CASTS:
                    role = Role.HANDLE
            self._roles[node] = role

    def note_rounding(self, operation: TracedOperation, result: object) -> tuple[torch.dtype, torch.dtype] | None:
        """Returns the compute dtype and the stored one, if the graph is to compute the result's exact value."""
        name = operation.name
        targets = operation.targets()
        floats = {node: fake for node in operation.operands if (fake := fake_value(node)).is_floating_point()}
        self._forget_exact_values(targets)
        if targets:
            outputs = [node for node in targets if self.role(node) is not Role.UNCAST_BUFFER]
        else:
            outputs = among(fx.Node, [result], None)
        precisions = None
        for output in outputs:
            fake = fake_value(output)
            if not fake.is_floating_point() or self.role(output) is Role.HANDLE:
                continue
            rounded = [node for node in floats if self._is_rounded(node)]
            buffers = [node for node in floats if self.role(node) is Role.UNCAST_BUFFER and node not in rounded]
            narrowed = [node for node in buffers if full_precision.is_narrowed(name, floats[node].dtype, fake.dtype)]
            has_activation = any(floats[node].ndim for node in floats if node not in rounded and node not in buffers)
            shapes = [dynamo.example_shape(floats[node]) for node in (*rounded, *narrowed)]
            if not full_precision.propagates(name, shapes, has_activation, dynamo.example_shape(fake)):
                continue
            self._tracked.add(storage_of(fake))
            if output is result and not targets and all(node in self.exact_values for node in rounded):
                precisions = self._precisions[rounded[0]] if rounded else (fake.dtype, floats[narrowed[0]].dtype)
                self._precisions[output] = precisions
        return precisions

    def set_exact_value(self, node: fx.Node, value: dynamo.VariableTracker) -> None:
        self.exact_values[node] = value

    def _forget_exact_values(self, targets: list[fx.Node]) -> None:
        """Drops those of all that shares memory with a write's targets."""
        written = {storage_of(fake_value(node)) for node in targets}
        if not written.isdisjoint(self._tracked):
            self.exact_values = {
                node: value for node, value in self.exact_values.items() if storage_of(fake_value(node)) not in written
            }

    def _is_rounded(self, node: fx.Node) -> bool:
        """Whether a tensor is a weight, or was computed from weights or buffers, in the compute dtype."""
        fake = fake_value(node)
        if node.op == "placeholder":
            storage = storage_of(dynamo.real_value(node))
            if storage in self._weights.tracked:
                return storage not in self._weights.cast_arguments
        return storage_of(fake) in self._tracked or (fake.is_floating_point() and self.role(node) is Role.HANDLE)

    def _dry_run(self, operation: TracedOperation, result: Tensor) -> tuple[Tensor, tuple[torch.dtype, ...]]:
        """Applies the eager rule to a kernel that returns `result`. Gives what becomes of that, and the dtypes seen."""
        dtypes: list[torch.dtype] = []

        def kernel(*args: object, **kwargs: object) -> Tensor:
            dtypes.extend(tensor.dtype for tensor in among(Tensor, args, kwargs))
            return result

        def on_handles(*args: object, **kwargs: object) -> object:
            has_weight = among(Handle, args, kwargs)
            return precision.run_on_handles(kernel, args, kwargs) if has_weight else kernel(*args, **kwargs)

        kernel.__name__ = on_handles.__name__ = operation.name
        args, kwargs = operation.arguments(self._meta_operand)
        if among(precision.UncastBuffer, args, kwargs):
            eager_result = precision.run_on_buffers(on_handles, args, kwargs)
        else:
            eager_result = on_handles(*args, **kwargs)
        return cast(Tensor, eager_result), tuple(dtypes)

    def _meta_operand(self, node: fx.Node) -> Tensor:
        fake = fake_value(node)
        operand = dynamo.make_subclass(_CLASSES[self.role(node)], _meta(fake), fake.requires_grad)
        if isinstance(operand, _MetaHandle):
            operand.true_device = fake.device
        return operand


class _MetaHandle(Handle):
    """A meta tensor that passes for a handle. It names the real device, since autocast is set per device."""

    __torch_function__ = _torch.NO_TORCH_FUNCTION
    __torch_dispatch__ = dynamo.NO_TORCH_DISPATCH
    true_device: torch.device

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.true_device


_CLASSES = {Role.PLAIN: Tensor, Role.HANDLE: _MetaHandle, Role.UNCAST_BUFFER: precision.UncastBuffer}


def _meta(fake: Tensor) -> Tensor:
    return torch.empty(dynamo.example_shape(fake), dtype=fake.dtype, device="meta")


def _first_storage(node: fx.Node) -> object:
    """The storage of a node's tensor, or of the first if it has several."""
    value = fake_value(node)
    return storage_of(value[0] if isinstance(value, tuple | list) and value else value)
