"""`shard`, which turns a module into a pure function of Params."""

import collections
import dataclasses
import datetime
import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from functional_fsdp import _releases, _torch
from functional_fsdp._blocks.wrappers import wrapping
from functional_fsdp._call.call import Method, run
from functional_fsdp._call.slots import Slots
from functional_fsdp._comm.counters import Counters
from functional_fsdp._comm.handshake import checksum
from functional_fsdp._comm.mesh import split_mesh_of
from functional_fsdp._comm.topology import Topology
from functional_fsdp._comm.world import CPU, World, device_for, world_for
from functional_fsdp._gather.backward import watch_autograd
from functional_fsdp._gather.call_spec import CallSpec
from functional_fsdp._gather.call_state import CallState
from functional_fsdp._gather.keep import KeptUnits
from functional_fsdp._gather.options import Compile, ComputeDtype, Options, Remat
from functional_fsdp._gather.write_detector import WriteDetector
from functional_fsdp._layout.leaves import Layout, Leaf, describe, refuse_differences, wrong_shape
from functional_fsdp._layout.units import find_units
from functional_fsdp._params.params import Params, check_dtype, require_params
from functional_fsdp._storage.sources.naming import Patterns, Rename

from . import init as _init
from .snapshot import Origin
from .tree_changes import LeafMatcher

MOST_SPECS = 32


class ShardFn:
    """A model as a pure function of its sharded Params. `shard` makes one."""

    def __init__(self, model: nn.Module, world: World, topology: Topology, options: Options) -> None:
        compute_dtype = options.compute_dtype
        self._world = world
        self._topology = topology
        self._options = options
        self._kept_units = KeptUnits(world.coordinator.cache.child()) if options.keep else None
        self._write_detector = WriteDetector()
        self._mark = checksum((options.prefetch, float(options.keep)))  # Plans depend on these.
        self._layout, own = describe(model)
        layout, leaves = self._layout, collections.defaultdict(list)  # By the id of the model's own weight.
        for name, leaf in layout.leaves.items():
            weight = layout.quantised[leaf.part_of].own if leaf.part_of else own[name]
            leaves[id(weight)].append((leaf, _strides(own[name])) if leaf.is_weight else (leaf, ()))
        self._units = [[leaf for weight in unit for leaf in leaves[id(weight)]] for unit in find_units(model)]
        self._packed = {name: own[name].dtype for name, leaf in layout.leaves.items() if leaf.part_of}
        self._slots = Slots(model, self._layout, own, [leaf.name for unit in self._units for leaf, _ in unit])
        self._matcher = LeafMatcher(model, layout, own)
        self._origin = Origin(self._matcher, self._slots)  # Of the latest `init`.
        self._dtypes: dict[str, torch.dtype] = {}
        sizes: collections.Counter[torch.dtype] = collections.Counter()
        for name, weight in zip(self._slots.names, self._slots.weights, strict=True):
            if compute_dtype is not None and weight.is_floating_point() and name not in self._packed:
                dtype = compute_dtype(name) if callable(compute_dtype) else compute_dtype
                check_dtype(f"the compute dtype of {name}", dtype)
                if dtype is not None:
                    self._dtypes[name] = dtype
                sizes[dtype or weight.dtype] += weight.numel()
        # Inputs take the dtype that most of the weights compute in.
        self._activation_dtype = max(sizes, key=sizes.__getitem__, default=None)
        if isinstance(compute_dtype, torch.dtype):
            self._activation_dtype = compute_dtype
        self._specs: dict[object, CallSpec] = {}

    @property
    def model(self) -> nn.Module:
        """The live model."""
        return self._slots.model

    @property
    def device(self) -> torch.device:
        """Where this rank's inputs belong, and where its shards are unless they are offloaded."""
        return self._topology.device

    def counters(self) -> Counters:
        """What this rank's communication has cost so far, for all models on the same ranks."""
        return dataclasses.replace(self._world.watchdog.counters)

    def init(
        self,
        source: _init.Source = None,
        *,
        donate: bool = False,
        seed: int | None = None,
        rename: Rename = None,
        missing: Patterns = (),
        unexpected: Patterns = (),
    ) -> Params:
        """This rank's shards of rank 0's model, or of a source. Collective.

        Args:
            source: Rank 0's state dict, or a file, a folder or a hub name, of which each rank reads its own rows.
            donate: Free the model's own weights, which move to the `meta` device.
            seed: For what is on `meta` and not in the source, which the model's own rules then initialise.
            rename: Regular expressions and their replacements, or a function, for the source's keys.
            missing: Patterns of keys that the source may lack. They come from the model.
            unexpected: Patterns of the source's keys to ignore.
        """
        options: dict[str, Any] = {"seed": seed, "rename": rename, "missing": missing, "unexpected": unexpected}
        params = _init.init(self._world, self._matcher, self._slots, self.device, source, **options)
        if host_copier := self._topology.host_copier:
            for local_shard in (params._local_shard(name) for name in self._slots.names):
                local_shard.local = host_copier.on_host(local_shard.local).copy_(local_shard.local)
        if donate:
            self._slots.free_weights()
        self._origin = Origin(self._matcher, self._slots)
        return self._origin.given_to(params)

    def __call__(self, params: Params, /, *args: Any, **kwargs: Any) -> Any:
        """The model's `forward`, on these Params. Collective."""
        return run(self._forward(), params, args, kwargs)

    def method(self, m: str | Callable[..., Any], *, ranks: Iterable[int] | None = None) -> Method:
        """A method of the model, or any `fn(model, *args)`, as a pure function of Params.

        With `ranks`, only those ranks run it. The others make the call too, serve their shards, and get None.

        >>> import torch, functional_fsdp as ff
        >>> shard_fn = ff.shard(torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2)), device="cpu")
        >>> first_layer = shard_fn.method(lambda model, x: model[:1](x))
        >>> first_layer(shard_fn.init(), torch.ones(4)).shape
        torch.Size([3])
        """
        chosen = None if ranks is None else tuple(sorted(set(map(operator.index, ranks))))
        if chosen is not None and not (chosen and chosen[0] >= 0 and chosen[-1] < self._world.ranks):
            raise ValueError(f"ranks must name some of 0 to {self._world.ranks - 1}, not {list(chosen)}")
        if isinstance(getattr(m, "__self__", None), nn.Module):  # A bound method, such as `model.generate`.
            paths = {id(module): path for path, module in self.model.named_modules()}
            if (path := paths.get(id(m.__self__))) is not None:  # type: ignore[union-attr]
                m = f"{path}.{m.__name__}".lstrip(".")  # type: ignore[union-attr]
        if isinstance(m, str):
            if not callable(found := operator.attrgetter(m)(self.model)):
                raise TypeError(f"{m} of the model is a {type(found).__name__}, which cannot be called")
            fn = functools.partial(_call_attribute, m)
            name = f"{type(self.model).__name__}.{m}"
        elif callable(m):
            fn, name = m, name_of_function(m)  # type: ignore[assignment]
        else:
            raise TypeError(f"method takes a name or a function of the model, not {type(m).__name__}")
        return Method(self, fn, name if chosen is None else f"{name} on ranks {list(chosen)}", chosen)

    def __repr__(self) -> str:
        world = self._world
        return f"ShardFn({type(self.model).__name__}, {len(self._units)} units, {world.ranks} ranks, {self.device})"

    def _forward(self) -> Method:
        return Method(self, operator.call, f"{type(self.model).__name__}.forward")

    def _open(self, params: Params, method: Method) -> tuple[CallState, dict[str, Tensor], int]:
        """Checks the Params. Returns the call's supply, its buffers, and a number that stands for their history."""
        self._check(params, self._layout)
        if self._slots.owner is None:  # With an owner the model's weights are the shards, so no write misses them.
            self._origin_of(params).check_call(params, self._slots)
        local_shards = [params._local_shard(name) for name in self._slots.names]
        sources = [local_shard.source() for local_shard in local_shards]
        is_enabled = torch.is_grad_enabled()
        live = tuple(
            is_enabled and (source is not p.local or source.requires_grad)
            for p, source in zip(local_shards, sources, strict=True)
        )
        shards = [local_shard.local for local_shard in local_shards]
        spec = self._spec_for(tuple(shard.dtype for shard in shards), live)
        layout = spec.checksum ^ self._mark
        key = f"{method.name} (layout #{layout:08x}, differentiating {len(spec.live)} weights)"
        names = self._slots.names
        call = CallState(
            spec,
            self._slots,
            shards,
            [sources[weight.index] for weight in spec.live],
            key,
            self._options,
            requires_grad=[is_live or name in params._trainable for name, is_live in zip(names, live, strict=True)],
            is_mixed=self._activation_dtype is not None,
            may_write=method.returns_state,
        )
        buffers = {name: params._local_shard(name).local for name in self._slots.buffers}
        return call, buffers, hash(tuple(local_shard.stamp for local_shard in local_shards)) & 0xFFFFFF

    def _origin_of(self, params: Params) -> Origin:
        """Params that come from another model are taken to fit this one as it was at its latest `init`."""
        origin = params._layout.origin
        return origin if isinstance(origin, Origin) and origin.matcher is self._matcher else self._origin

    def _after_call(self, given: Params, new: Params, wrote_weights: bool) -> Params:
        return self._origin_of(given).after_call(new, wrote=wrote_weights)

    def _spec_for(self, stored: tuple[torch.dtype, ...], live: tuple[bool, ...]) -> CallSpec:
        if (spec := self._specs.get((stored, live))) is None:
            self._check_packed(stored, live)
            if len(self._specs) >= MOST_SPECS:
                del self._specs[next(iter(self._specs))]
            spec = self._specs[stored, live] = CallSpec(
                self._world, self._topology, self._units, stored, live, self._dtype_of
            )
        return spec

    def _check_packed(self, stored: tuple[torch.dtype, ...], live: tuple[bool, ...]) -> None:
        for name, dtype, is_live in zip(self._slots.names, stored, live, strict=True):
            if name in self._packed and (is_live or dtype != self._packed[name]):
                change = "be trained" if is_live else f"go from {self._packed[name]} to {dtype}"
                raise ValueError(f"{name} is part of a quantised weight, and cannot {change}")

    def _dtype_of(self, leaf: Leaf, stored: torch.dtype) -> torch.dtype:
        return self._dtypes.get(leaf.name, stored)

    def _check(self, params: Params, layout: Layout) -> None:
        require_params(params, "a call's first argument")
        if params._world is not self._world:
            raise ValueError(
                f"these Params are sharded over {params._world.mesh}, and this function over {self._world.mesh}. "
                "If those look alike, the process group was started again in between."
            )
        ours = layout.leaves
        theirs = params._layout.leaves
        if theirs is ours and len(params) == len(ours):
            return
        common = [name for name in params if name in ours]
        refuse_differences(
            f"these Params do not fit {type(self.model).__name__}",
            (name for name in ours if name not in params),
            (name for name in params if name not in ours),
            (wrong_shape(n, theirs[n].shape, ours[n].shape) for n in common if theirs[n].shape != ours[n].shape),
        )


def shard(
    model: nn.Module,
    *,
    device: torch.device | str | int | None = None,
    mesh: DeviceMesh | None = None,
    compute_dtype: ComputeDtype = None,
    remat: Remat = False,
    compile: Compile = False,
    keep: float = 0,
    prefetch: float | None = None,
    same_paths: bool = False,
    offload: bool = False,
    timeout: float | datetime.timedelta | None = None,
    check_finite: bool = False,
) -> ShardFn:
    """Turns any module into a pure function of sharded Params. It refers to the live model, and does not change it.

    It uses the process group that exists, else starts one from `torchrun`'s variables, else runs alone.

    Args:
        device: Defaults to this rank's GPU, else the CPU.
        mesh: The ranks to shard over: one dimension, or ("replicate", "shard"). Defaults to all.
        compute_dtype: The dtype that floating weights have inside a call, or a function of a weight's name.
        remat: Checkpoints the activations of each block: True recomputes all, and "selective" all but the matrix
            products. A function `remat(name, module)` chooses among all modules.
        compile: Compiles each distinct block once. A dict holds options for `torch.compile`.
        keep: Bytes of whole weights to keep, rather than gather again. `math.inf` keeps all.
        prefetch: Bytes of whole weights to gather ahead. Defaults to the next unit.
        same_paths: Promises that all ranks take the same path through every call, which saves the handshakes.
        offload: Keeps the Params, and so their gradients and optimizer state, in host memory.
        timeout: Seconds to wait for a stalled rank. Defaults to the process group's.
        check_finite: Raise on all ranks if a gradient is not finite, at the cost of a wait for the device.

    >>> import torch, functional_fsdp as ff
    >>> shard_fn = ff.shard(torch.nn.Linear(4, 3), device="cpu", compute_dtype=torch.bfloat16)
    >>> params = shard_fn.init()
    >>> params["weight"].dtype, shard_fn(params, torch.ones(4)).dtype
    (torch.float32, torch.bfloat16)
    """
    _releases.require()
    if not isinstance(model, nn.Module):
        hint = ". Its model, `.model`, is sharded already." * (type(model).__name__ in ("Adopted", "ShardFn"))
        raise TypeError(f"shard takes an nn.Module, not {type(model).__name__}{hint}")
    options = Options.among(locals())
    options.validate()
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if seconds is not None and not 0 < seconds <= math.inf:
        raise ValueError(f"timeout must be positive, not {timeout}")
    watch_autograd()
    split = split_mesh_of(model)
    is_for_shards = offload and device is not None and getattr(mesh, "device_type", None) == "cpu"  # As their own is.
    device = device_for(device, split if mesh is None or is_for_shards else mesh)
    world = world_for(CPU if offload else device, mesh, split)
    if seconds is not None:
        world.set_timeout(seconds)
    shard_fn = ShardFn(model, world, world.offloading(device) if offload else world.topology, options)
    shard_fn._slots.wrapped = wrapping(model, remat, compile)
    return shard_fn


def with_state(fn: ShardFn | Method) -> Method:
    """Makes a call return `(out, new_params)`, with what it wrote to buffers or weights.

    >>> import torch, functional_fsdp as ff
    >>> shard_fn = ff.shard(torch.nn.BatchNorm1d(2), device="cpu")
    >>> out, params = ff.with_state(shard_fn)(shard_fn.init(), torch.randn(4, 2))
    >>> params["num_batches_tracked"]
    tensor(1)
    """
    if not isinstance(fn, ShardFn | Method):
        raise TypeError(
            f"with_state takes a shard_fn or a shard_fn.method(...), not {type(fn).__name__}. "
            "Apply it to the call inside your function, and return the new Params from there."
        )
    return dataclasses.replace(fn._forward() if isinstance(fn, ShardFn) else fn, returns_state=True)


def name_of_function(fn: Any) -> str:
    """The same for a fresh lambda on each step, and on every rank. It holds no object of the user's."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    line = getattr(getattr(fn, "__code__", None), "co_firstlineno", None)
    name = getattr(fn, "__qualname__", type(fn).__qualname__)
    return f"{name} (line {line})" if line and name.endswith("<lambda>") else name


def _call_attribute(path: str, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return operator.attrgetter(path)(model)(*args, **kwargs)


def _strides(weight: Tensor) -> tuple[int, ...]:
    """A dense weight keeps its memory format, such as channels last."""
    local = _torch.local_of(weight) if isinstance(weight, DTensor) else weight
    return torch.empty_like(local, device="meta").stride()
