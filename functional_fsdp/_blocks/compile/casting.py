"""Mixed precision in a compiled module, where no weight is a handle and no buffer is `UncastBuffer`.

The compiler cannot trace those classes. So each traced operation is rehearsed with `precision` on meta tensors, and
the casts that it makes there go into the graph. Where eager code would keep a recipe, the graph computes the twin, and
the backend drops those that no write takes. A write that needs any other twin keeps the module eager.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from functional_fsdp import _torch
from functional_fsdp._handle import full_precision, precision
from functional_fsdp._handle.handle import Handle
from functional_fsdp._handle.operations import CASTS, NORMS, PRODUCTS, unrounded
from functional_fsdp._torch import dynamo
from functional_fsdp._torch.arguments import among, name_of, swapped, written_by

from .plain_weights import Loan, storage_of

FIRM = "firm"
WEIGHT = "weight"
LOOSE = "loose"
Plan = tuple[tuple[torch.dtype, ...], torch.dtype | None]  # For each tensor among the arguments, and for the result.
running: list["Rehearsal"] = []


def may_cast(func: Any, args: Any, kwargs: Any) -> bool:
    """Without loose tensors, only these operations can."""
    dtypes = {tensor.dtype for tensor in among(Tensor, args, kwargs) if tensor.is_floating_point()}
    return len(dtypes) > 1 and (name_of(func) in PRODUCTS or name_of(func) in NORMS)


def call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    with _Casting():
        return dynamo.call_module(module, args, kwargs)


class _Casting(TorchFunctionMode):
    """Exists only in a trace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operation = func, args, list(kwargs.items())  # noqa: F841  The steps below read it.
        plan: Plan | None = None
        twins: list[Tensor | None] = []
        is_stored = False
        dynamo.while_tracing(_make_plan)
        given, named = _exchanged(twins, args, kwargs) if is_stored else (args, kwargs)
        if plan is not None:
            dtypes = list(plan[0])
            given, named = swapped(lambda tensor: tensor.to(dtypes.pop(0)), given, named)
        result = func(*given, **named)
        if plan is not None and plan[1] is not None:
            result = result.to(plan[1])
        precisions: tuple[torch.dtype, torch.dtype] | None = None
        dynamo.while_tracing(_note_roles)
        if precisions is not None:
            twin = unrounded(func, *_exchanged(twins, args, kwargs), *precisions)  # noqa: F841
            dynamo.while_tracing(_note_twin)
        return result


def _exchanged(twins: list[Tensor | None], args: Any, kwargs: Any) -> tuple[Any, Any]:
    left = list(twins)

    def exchange(tensor: Tensor) -> Tensor:
        twin = left.pop(0) if left else None
        return tensor if twin is None else twin

    return swapped(exchange, args, kwargs)


def _make_plan(context: Any) -> None:
    frame = dynamo.Frame(context)
    rehearsal = running[-1]
    func, args, pairs = frame.read("operation")
    frame.assign("plan", rehearsal.plan(name_of(func), args, pairs))
    frame.assign("is_stored", rehearsal.is_stored(func, args, pairs))
    frame.assign_list("twins", [rehearsal.twins.get(node) for node in among(fx.Node, args, dict(pairs))])


def _note_roles(context: Any) -> None:
    frame = dynamo.Frame(context)
    rehearsal = running[-1]
    func, args, pairs = frame.read("operation")
    result = frame.read("result")
    rehearsal.note(name_of(func), args, pairs, result)
    frame.assign("precisions", rehearsal.follow(func, args, pairs, result))


def _note_twin(context: Any) -> None:
    frame = dynamo.Frame(context)
    running[-1].twins[frame.read("result")] = frame.variable("twin")


class Rehearsal:
    """Knows what each tensor of a trace would be in eager code."""

    def __init__(self, loan: Loan) -> None:
        self._loan = loan
        self._roles: dict[fx.Node, str] = {}
        self.twins: dict[fx.Node, Any] = {}
        self._precisions: dict[fx.Node, tuple[torch.dtype, torch.dtype]] = {}  # Of those that have a twin.
        self._followed: set[Any] = set()  # The storages of all that would have one in eager code.
        self.lacks_a_twin = False

    def role(self, node: fx.Node) -> str:
        if node in self._roles:
            return self._roles[node]
        if node.op == "placeholder":
            real = dynamo.real_value(node)
            if id(real) in self._loan.loose:
                return LOOSE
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
            role = FIRM
            fake = dynamo.fake_value(node)
            if LOOSE in roles:
                outcome = self._rehearse(name, args, dict(pairs), _meta(fake))[0]
                role = LOOSE if isinstance(outcome, precision.UncastBuffer) else FIRM
            elif roles[:1] == [WEIGHT]:
                is_view = storage_of(fake) is storage_of(_first(among(fx.Node, args, dict(pairs))[0]))
                role = WEIGHT if is_view or name in CASTS else FIRM
            self._roles[node] = role

    def is_stored(self, func: Any, args: Any, pairs: Any) -> bool:
        """Whether the operation writes to a buffer."""
        targets = _targets(func, args, pairs)
        if LOOSE not in map(self.role, targets):
            return False
        operands = [node for node in among(fx.Node, args, dict(pairs)) if self._is_rounded(node)]
        self.lacks_a_twin |= any(node not in self.twins or node in targets for node in operands)
        return True

    def follow(self, func: Any, args: Any, pairs: Any, result: Any) -> tuple[torch.dtype, torch.dtype] | None:
        """The compute dtype and the stored one, if the graph is to compute the result's twin."""
        name = name_of(func)
        targets = _targets(func, args, pairs)
        fakes = {node: dynamo.fake_value(node) for node in among(fx.Node, args, dict(pairs))}
        fakes = {node: fake for node, fake in fakes.items() if fake.is_floating_point()}
        written = {storage_of(dynamo.fake_value(node)) for node in targets}
        if not written.isdisjoint(self._followed):
            self.twins = {n: twin for n, twin in self.twins.items() if storage_of(dynamo.fake_value(n)) not in written}
        precisions = None
        for new in (
            [node for node in targets if self.role(node) != LOOSE] if targets else among(fx.Node, [result], None)
        ):
            fake = dynamo.fake_value(new)
            if not fake.is_floating_point() or self.role(new) == WEIGHT:
                continue
            old = [node for node in fakes if self._is_rounded(node)]
            loose = [node for node in fakes if self.role(node) == LOOSE and node not in old]
            narrowed = [node for node in loose if full_precision.is_narrowed(name, fakes[node].dtype, fake.dtype)]
            has_activation = any(it.ndim and node not in old and node not in loose for node, it in fakes.items())
            shapes = [dynamo.example_shape(fakes[node]) for node in (*old, *narrowed)]
            if not full_precision.continues(name, shapes, has_activation, dynamo.example_shape(fake)):
                continue
            self._followed.add(storage_of(fake))
            if new is result and not targets and all(node in self.twins for node in old):
                precisions = self._precisions[old[0]] if old else (fake.dtype, fakes[narrowed[0]].dtype)
                self._precisions[new] = precisions
        return precisions

    def _is_rounded(self, node: fx.Node) -> bool:
        fake = dynamo.fake_value(node)
        if node.op == "placeholder" and storage_of(dynamo.real_value(node)) in self._loan.followed:
            return not self._loan.followed[storage_of(dynamo.real_value(node))]
        return storage_of(fake) in self._followed or (fake.is_floating_point() and self.role(node) == WEIGHT)

    def _rehearse(self, name: str, args: Any, kwargs: Any, result: Tensor) -> tuple[Any, tuple[torch.dtype, ...]]:
        """Returns what becomes of the result, and the dtypes that the operation gets."""
        seen: list[torch.dtype] = []

        def kernel(*args: Any, **kwargs: Any) -> Tensor:
            seen.extend(tensor.dtype for tensor in among(Tensor, args, kwargs))
            return result

        def on_handles(*args: Any, **kwargs: Any) -> Any:
            has_weight = among(Handle, args, kwargs)
            return precision.run(kernel, args, kwargs) if has_weight else kernel(*args, **kwargs)

        kernel.__name__ = on_handles.__name__ = name
        args, kwargs = fx.node.map_arg((tuple(args), kwargs), self._stand_in)
        args, kwargs = [list(it) if isinstance(it, list) else it for it in args], dict(kwargs)  # They were immutable.
        if among(precision.UncastBuffer, args, kwargs):
            return precision.meet(on_handles, args, kwargs), tuple(seen)
        return on_handles(*args, **kwargs), tuple(seen)

    def _stand_in(self, node: fx.Node) -> Tensor:
        role = self.role(node)
        fake = dynamo.fake_value(node)
        cls = {FIRM: Tensor, WEIGHT: _Weight}.get(role, precision.UncastBuffer)
        stand_in: Any = dynamo.make_subclass(cls, _meta(fake), fake.requires_grad)
        stand_in.true_device = fake.device
        return stand_in  # type: ignore[no-any-return]


class _Weight(Handle):
    """A meta tensor that passes for a handle."""

    __torch_function__ = _torch.NO_TORCH_FUNCTION
    __torch_dispatch__ = dynamo.NO_TORCH_DISPATCH
    true_device: torch.device

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.true_device


def _targets(func: Any, args: Any, pairs: Any) -> list[fx.Node]:
    nodes = {id(dynamo.fake_value(node)): node for node in among(fx.Node, args, dict(pairs))}
    args, kwargs = fx.node.map_arg((tuple(args), dict(pairs)), dynamo.fake_value)
    args = [list(it) if isinstance(it, list) else it for it in args]  # They were immutable.
    return [nodes[id(fake)] for fake in written_by(func, args, kwargs) if id(fake) in nodes]


def _meta(fake: Tensor) -> Tensor:
    return torch.empty(dynamo.example_shape(fake), dtype=fake.dtype, device="meta")


def _first(node: fx.Node) -> Any:
    value = dynamo.fake_value(node)
    return value[0] if isinstance(value, tuple | list) and value else value
