"""`optimizer`, and its state."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .. import _internals, _tape
from .._errors import listed
from .._internals import pytree
from .._layout import Leaf, refuse_differences, wrong_shape
from .._params import Other, Params, is_params
from .._piece import Piece, converted
from .._sharded import DONATED, generation_of, retire, wrap
from .._world import World
from .probe import Needs, probe
from .update import Job, updates_for
from .whole import Task, step_whole

Groups = Callable[[str, Tensor], Mapping[str, Any] | None]


@dataclasses.dataclass(frozen=True, eq=False)
class OptState:
    """An optimizer's state, as a pytree. As in `torch.optim`, a leaf has state from its first update on."""

    step: Tensor  # How many steps were taken.
    leaves: dict[str, dict[str, Any]]  # By the weight's name. What has a weight's shape is sharded as it is.

    def __repr__(self) -> str:
        keys = listed(dict.fromkeys(key for state in self.leaves.values() for key in state))
        return f"OptState(step={int(self.step)}, {len(self.leaves)} leaves{' with ' * bool(keys)}{keys})"


pytree.register_pytree_node(
    OptState,
    lambda state: ([state.step, state.leaves], None),
    lambda children, _: OptState(*children),
    serialized_type_name="functional_fsdp.OptState",
    flatten_with_keys_fn=lambda s: ([(pytree.GetAttrKey(name), getattr(s, name)) for name in ("step", "leaves")], None),
)


@dataclasses.dataclass
class Target:
    """A trainable leaf of the tree being optimized. A plain tensor has no world."""

    node: int
    name: str
    leaf: Leaf
    piece: Piece
    world: World | None


class Optimizer:
    """Two pure functions, `init` and `step`. `optimizer` makes one."""

    def __init__(self, cls: Any, groups: Groups | None, options: dict[str, Any]) -> None:
        self._cls, self._groups, self._options = cls, groups, options
        self._needs: dict[str, Needs] = {}

    def init(self, params: Any) -> OptState:
        """The state before the first step. `params` is Params, or a pytree of Params and plain tensors."""
        targets = list(_targets(params))
        if not targets:
            raise ValueError("there is nothing to optimize: every weight is frozen")
        self._recipes(targets, 0)
        return OptState(torch.zeros((), dtype=torch.int64, device="cpu"), {target.name: {} for target in targets})

    def step(
        self, params: Any, grads: Any, state: OptState, *, donate: bool = False, skip: Tensor | None = None
    ) -> tuple[Any, OptState]:
        """Returns new `(params, state)`. A leaf whose gradient is None, or was used by no rank, is left alone.

        `grads=None` takes each leaf's `.grad`. With `donate`, the step reuses the memory of `params` and `state`,
        and a later use of them raises. If the boolean tensor `skip` is true, only the step count moves.
        """
        if not isinstance(state, OptState):
            raise TypeError(f"step takes (params, grads, state), and the state is a {type(state).__name__}")
        if generation_of(state.step):
            raise RuntimeError(f"this optimizer state {DONATED}")
        targets = list(_targets(params))
        if targets and state.leaves.keys().isdisjoint(target.name for target in targets):
            raise ValueError(f"the optimizer state is for other Params: it has {listed(state.leaves, 3)}")
        found = _gradients(params, grads, targets)
        targets = [target for target in targets if target.name in found]
        with _internals.plain_mode():
            before = [_local_state(target, state.leaves.get(target.name, {})) for target in targets]
        recipes = self._recipes(targets, int(state.step))
        with _internals.plain_mode():
            tasks: list[Task] = []
            for target, (cls, options, _), (local, split) in zip(targets, recipes, before, strict=True):
                value = target.piece.local.detach()
                value, local = (value, local) if donate else (value.clone(), _copied(local))
                tasks.append((target.leaf, cls, Job(value.contiguous(), found[target.name], local, options), split))
            _run(targets, tasks, [needs for _, _, needs in recipes], state if donate else None, skip)
            leaves = {
                t.name: _shown_state(t, task, state.leaves.get(t.name, {}))
                for t, task in zip(targets, tasks, strict=True)
            }
        if not donate:  # A later step may donate this state, and must not reach into the old one.
            leaves = {name: _copied(old) for name, old in state.leaves.items() if name not in leaves} | leaves
        new_state = OptState(state.step + 1, state.leaves | leaves)
        return _rebuilt(params, targets, [job.value for _, _, job, _ in tasks]), new_state

    def _recipes(self, targets: list[Target], step: int) -> list[tuple[Any, dict[str, Any], Needs]]:
        """Each leaf's class, its options at this step, and what that optimizer needs."""
        shared = _at(step, self._options)
        recipes: dict[str, tuple[Any, dict[str, Any], Needs]] = {}
        found = []
        for target in targets:
            shown = self._groups and (
                target.piece.shown(target.leaf, target.world) if target.world else target.piece.local
            )
            own = (self._groups(target.name, shown) if self._groups else None) or {}  # type: ignore[arg-type]
            if not isinstance(own, Mapping):
                raise TypeError(f"groups must return a dict of options or None, and returned {own!r} for {target.name}")
            own = _at(step, own)
            is_spare = self._cls is getattr(torch.optim, "Muon", None) and len(target.leaf.shape) != 2
            cls = own.pop("optimizer", torch.optim.AdamW if is_spare else self._cls)
            if (key := repr((cls, own))) not in recipes:
                inherited = {name: value for name, value in shared.items() if cls is self._cls or name in _UNIVERSAL}
                recipes[key] = cls, inherited | own, self._needs_of(cls, inherited | own, target.piece.local.device)
            found.append(recipes[key])
        return found

    def _needs_of(self, cls: Any, options: dict[str, Any], device: torch.device) -> Needs:
        # Numbers may follow a schedule, and only whether one is zero can switch a feature.
        switches = {
            k: bool(v) if isinstance(v, float | Tensor) else len(v) if isinstance(v, tuple) else v
            for k, v in options.items()
        }
        if (key := repr((cls, switches, device))) not in self._needs:
            with _internals.plain_mode():
                self._needs[key] = probe(cls, options, device)
        return self._needs[key]


_UNIVERSAL = ("lr", "weight_decay")  # What a group with an optimizer of its own inherits.


def optimizer(cls: Any, *, groups: Groups | None = None, **options: Any) -> Optimizer:
    """Any `torch.optim` class, or one like it, as `init(params)` and `step(params, grads, state)`.

    An option may be a function of the step number, which starts at 0. `groups(name, leaf)` returns a leaf's own
    options, and under the key "optimizer" its own class.

    >>> import torch, functional_fsdp as ff
    >>> params = ff.shard(torch.nn.Linear(4, 3), device="cpu").init()
    >>> no_decay = lambda name, leaf: {"weight_decay": 0.0} if leaf.ndim < 2 else {}
    >>> optimizer = ff.optimizer(torch.optim.AdamW, lr=lambda step: 1e-3 * 0.99**step, groups=no_decay)
    >>> params, state = optimizer.step(params, params.copy(), optimizer.init(params), donate=True)
    >>> state
    OptState(step=1, 2 leaves with step, exp_avg, exp_avg_sq)
    """
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise TypeError(f"optimizer takes a class such as torch.optim.AdamW, and its options by name, not {cls!r}")
    if groups is not None and not callable(groups):
        raise TypeError("groups is a function, groups(name, leaf), that returns a leaf's own options")
    return Optimizer(cls, groups, options)


def _at(step: int, options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value(step) if callable(value) and not isinstance(value, type) else value
        for name, value in options.items()
    }


def _prefix(path: Any) -> str:
    return "".join(f"{next(iter(vars(key).values()))}/" for key in path)


def _targets(tree: Any) -> Iterator[Target]:
    for at, (path, node) in enumerate(pytree.tree_flatten_with_path(tree, is_leaf=is_params)[0]):
        if isinstance(node, Params):
            for name in node.trainable():
                yield Target(at, _prefix(path) + name, node._layout.leaves[name], node._piece(name), node._world)
        elif type(node) in (Tensor, torch.nn.Parameter):
            name = _prefix(path).removesuffix("/")
            yield Target(at, name, Leaf((name,), tuple(node.shape), is_weight=False), Piece(node), None)
        elif node is not None:
            raise TypeError(
                f"an optimizer takes Params, or a pytree of Params and plain tensors, not {type(node).__name__}"
            )


def _gradients(params: Any, grads: Any, targets: list[Target]) -> dict[str, Tensor]:
    """This rank's part of each gradient that is not to be skipped."""
    given: dict[str, Any] = {}
    if grads is None:
        given = {target.name: target.piece.source().grad for target in targets}
        if targets and all(grad is None for grad in given.values()):
            raise ValueError("grads is None, and no leaf has a .grad. Call requires_grad_() on the leaves first.")
    for path, node in pytree.tree_flatten_with_path(grads, is_leaf=is_params)[0] if grads is not None else ():
        if isinstance(node, Params):
            for name, piece in node._pieces.items():
                given[_prefix(path) + name] = (
                    piece.value if isinstance(piece, Other) else (node._piece(name), node._layout.leaves[name])
                )
        else:
            given[_prefix(path).removesuffix("/")] = node
    nodes = pytree.tree_flatten_with_path(params, is_leaf=is_params)[0]
    known = {_prefix(path) + name for path, node in nodes if isinstance(node, Params) for name in node}
    known |= {target.name for target in targets} | {name for name, grad in given.items() if grad is None}
    shapes = {
        name: grad[1].shape if type(grad) is tuple else getattr(grad, "shape", None) for name, grad in given.items()
    }
    refuse_differences(
        "the gradients do not fit the Params",
        (target.name for target in targets if target.name not in given),
        (name for name in given if name not in known),
        (
            wrong_shape(t.name, shapes[t.name], t.leaf.shape)
            for t in targets
            if shapes.get(t.name) not in (None, t.leaf.shape)
        ),  # type: ignore[arg-type]
    )
    found = {}
    for target in targets:
        if (grad := given[target.name]) is None:
            continue
        piece = (
            grad[0]
            if type(grad) is tuple
            else converted(grad, target.leaf, target.world)
            if target.world
            else Piece(grad)
        )
        if (
            _tape.running
            and torch.is_grad_enabled()
            and (piece.source().requires_grad or target.piece.local.requires_grad)
        ):
            raise RuntimeError(
                "an optimizer step cannot be differentiated. Under grad, write the update with tree_map, or take the "
                "step under torch.no_grad() to treat its result as a constant."
            )
        if not piece.is_unused:
            found[target.name] = piece.local.detach()
    return found


def _local_state(target: Target, state: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    split = {key for key, value in state.items() if isinstance(value, DTensor)}
    if wrong := [
        wrong_shape(f"{target.name}'s {k}", state[k].shape, target.leaf.shape)
        for k in split
        if state[k].shape != target.leaf.shape
    ]:
        refuse_differences("the optimizer state is for other Params", (), (), wrong)
    return {key: _internals.local_of(value) if key in split else value for key, value in state.items()}, split


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value.clone() if isinstance(value, Tensor) else copy.deepcopy(value) for key, value in state.items()}


def _run(
    targets: list[Target], tasks: list[Task], needs: list[Needs], donor: OptState | None, skip: Tensor | None
) -> None:
    by_class: dict[Any, list[Job]] = {}
    by_world: dict[World, list[Task]] = {}
    by_rows = []
    for target, task, need in zip(targets, tasks, needs, strict=True):
        if need is Needs.WHOLE and target.leaf.is_split and target.world and target.world.ranks > 1:
            by_world.setdefault(target.world, []).append(task)
        else:
            by_class.setdefault(task[1], []).append(task[2])
            by_rows.append(task)
    updates = [update for cls, jobs in by_class.items() for update in updates_for(cls, jobs, skip)]
    if donor:  # Only now, when the input has passed every check.
        retire(donor.step)
        for target in targets:
            retire(target.piece.local)
    for update in updates:
        update()
    for leaf, _, job, split in by_rows:
        if leaf.is_split:
            split.update(
                k for k, value in job.state.items() if isinstance(value, Tensor) and value.shape == job.value.shape
            )
    for world, whole in by_world.items():
        if skip is None or not skip.item():
            step_whole(world, whole)


def _shown_state(target: Target, task: Task, old: dict[str, Any]) -> dict[str, Any]:
    _, _, job, split = task
    state = dict(job.state)
    for key in split if target.world else ():
        is_same = isinstance(old.get(key), DTensor) and _internals.local_of(old[key]) is state[key]
        state[key] = old[key] if is_same else wrap(state[key], target.leaf, target.world)  # type: ignore[arg-type]
    return state


def _rebuilt(params: Any, targets: list[Target], values: list[Tensor]) -> Any:
    """Leaves that required gradients still do, so that a loop with `.backward()` goes on."""
    nodes, structure = pytree.tree_flatten(params, is_leaf=is_params)
    pieces: dict[int, dict[str, Piece]] = {}
    for target, value in zip(targets, values, strict=True):
        source = target.piece.source()
        if target.world is None:
            nodes[target.node] = value.requires_grad_(source.requires_grad)
            continue
        piece = pieces.setdefault(target.node, {})[target.leaf.name] = Piece(value, target.piece.stamp + 1)
        if isinstance(source, DTensor):
            piece.shown(target.leaf, target.world).requires_grad_()
    for at, replaced in pieces.items():
        nodes[at] = nodes[at]._replace(replaced)
    return pytree.tree_unflatten(nodes, structure)
