"""Mixed precision in a compiled module, where no weight is a handle and no buffer is `Loose`.

The compiler cannot trace those classes. So each traced operation is rehearsed with `_precision` on meta tensors, and
the casts that it makes there go into the graph.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from .. import _internals, _precision
from .._arguments import among, name_of, swapped
from .._handle import Handle
from . import dynamo
from .loan import Loan, storage_of

FIRM, WEIGHT, LOOSE, PART = "firm", "weight", "loose", "part of a loose tensor"
Plan = tuple[tuple[torch.dtype, ...], torch.dtype | None]  # For each tensor among the arguments, and for the result.
running: list["Rehearsal"] = []


def may_cast(func: Any, args: Any, kwargs: Any) -> bool:
    """Without loose tensors, only these operations can."""
    dtypes = {tensor.dtype for tensor in among(Tensor, args, kwargs) if tensor.is_floating_point()}
    return len(dtypes) > 1 and (name_of(func) in _precision.PRODUCTS or name_of(func) in _precision.NORMS)


def call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    with _Casting():
        return dynamo.call_module(module, args, kwargs)


class _Casting(TorchFunctionMode):
    """Exists only in a trace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operation = func, args, list(kwargs.items())  # noqa: F841  The two steps below read it.
        plan: Plan | None = None
        dynamo.while_tracing(_make_plan)
        if plan is not None:
            dtypes = list(plan[0])
            args, kwargs = swapped(lambda tensor: tensor.to(dtypes.pop(0)), args, kwargs)
        result = func(*args, **kwargs)
        if plan is not None and plan[1] is not None:
            result = result.to(plan[1])
        dynamo.while_tracing(_note_roles)
        return result


def _make_plan(context: Any) -> None:
    frame = dynamo.Frame(context)
    func, args, pairs = frame.read("operation")
    frame.assign("plan", running[-1].plan(name_of(func), args, pairs))


def _note_roles(context: Any) -> None:
    frame = dynamo.Frame(context)
    func, args, pairs = frame.read("operation")
    running[-1].note(name_of(func), args, pairs, frame.read("result"))


class Rehearsal:
    """Knows what each tensor of a trace would be in eager code."""

    def __init__(self, loan: Loan) -> None:
        self._loan = loan
        self._roles: dict[fx.Node, str] = {}

    def role(self, node: fx.Node) -> str:
        if node in self._roles:
            return self._roles[node]
        if node.op == "placeholder":
            real = dynamo.real_value(node)
            if id(real) in self._loan.loose:
                return PART if self._loan.loose[id(real)] else LOOSE
            return WEIGHT if storage_of(real) in self._loan.lent else FIRM
        first = node.args[0] if node.args else None  # No mode sees `.T`, or an item of a tuple.
        is_alias = isinstance(first, fx.Node) and storage_of(dynamo.fake_value(node)) is storage_of(_first(first))
        return self.role(first) if is_alias else FIRM  # type: ignore[arg-type]

    def plan(self, name: str, args: Any, pairs: Any) -> Plan | None:
        given = [dynamo.fake_value(node) for node in among(fx.Node, args, dict(pairs))]
        if len({tensor.dtype for tensor in given if tensor.is_floating_point()}) < 2:
            return None
        result, dtypes = self._rehearse(name, args, dict(pairs), torch.empty((), dtype=torch.bool, device="meta"))
        plan = dtypes, None if result.dtype == torch.bool else result.dtype
        return None if plan == (tuple(tensor.dtype for tensor in given), None) else plan

    def note(self, name: str, args: Any, pairs: Any, result: Any) -> None:
        roles = [self.role(node) for node in among(fx.Node, args, dict(pairs))]
        for node in among(fx.Node, [result], None):
            role, fake = FIRM, dynamo.fake_value(node)
            if LOOSE in roles or PART in roles:
                twin = self._rehearse(name, args, dict(pairs), _meta(fake))[0]
                role = FIRM if not isinstance(twin, _precision.Loose) else PART if twin._is_part else LOOSE
            elif roles[:1] == [WEIGHT]:
                is_view = storage_of(fake) is storage_of(_first(among(fx.Node, args, dict(pairs))[0]))
                role = WEIGHT if is_view or name in _precision.CASTS else FIRM
            self._roles[node] = role

    def _rehearse(self, name: str, args: Any, kwargs: Any, result: Tensor) -> tuple[Any, tuple[torch.dtype, ...]]:
        """Returns what becomes of the result, and the dtypes that the operation gets."""
        seen: list[torch.dtype] = []

        def kernel(*args: Any, **kwargs: Any) -> Tensor:
            seen.extend(tensor.dtype for tensor in among(Tensor, args, kwargs))
            return result

        def on_handles(*args: Any, **kwargs: Any) -> Any:
            has_weight = among(Handle, args, kwargs)
            return _precision.run(kernel, args, kwargs) if has_weight else kernel(*args, **kwargs)

        kernel.__name__ = on_handles.__name__ = name
        args, kwargs = fx.node.map_arg((tuple(args), kwargs), self._twin)
        args, kwargs = [list(it) if isinstance(it, list) else it for it in args], dict(kwargs)  # They were immutable.
        if among(_precision.Loose, args, kwargs):
            return _precision.Loose.__torch_function__(on_handles, (), args, kwargs), tuple(seen)
        return on_handles(*args, **kwargs), tuple(seen)

    def _twin(self, node: fx.Node) -> Tensor:
        role, fake = self.role(node), dynamo.fake_value(node)
        cls = {FIRM: Tensor, WEIGHT: _Weight}.get(role, _precision.Loose)
        twin: Any = dynamo.make_subclass(cls, _meta(fake), fake.requires_grad)
        twin._is_part, twin.true_device = role == PART, fake.device
        return twin  # type: ignore[no-any-return]


class _Weight(Handle):
    """A meta tensor that passes for a handle."""

    __torch_function__ = _internals.NO_TORCH_FUNCTION
    __torch_dispatch__ = dynamo.NO_TORCH_DISPATCH
    true_device: torch.device

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.true_device


def _meta(fake: Tensor) -> Tensor:
    return torch.empty(dynamo.example_shape(fake), dtype=fake.dtype, device="meta")


def _first(node: fx.Node) -> Any:
    value = dynamo.fake_value(node)
    return value[0] if isinstance(value, tuple | list) and value else value
