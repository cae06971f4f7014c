"""The first Params: from rank 0's model or state dict, from files that every rank reads, or from a seed."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from functional_fsdp import _torch
from functional_fsdp._call.slots import Slots
from functional_fsdp._comm.handshake import checksum
from functional_fsdp._comm.transport import Transport
from functional_fsdp._comm.world import World
from functional_fsdp._errors import listed
from functional_fsdp._gather.write_detector import differs
from functional_fsdp._layout.leaves import Layout, Leaf
from functional_fsdp._layout.units import find_units
from functional_fsdp._params.local_shard import LocalShard, converted
from functional_fsdp._params.params import Params
from functional_fsdp._storage._internals import ignored_on_load
from functional_fsdp._storage.checkpoints.save import finish_pending
from functional_fsdp._storage.sources import adapters, huggingface, naming
from functional_fsdp._storage.sources import find as sources
from functional_fsdp._storage.sources.seeded import Rules
from functional_fsdp._storage.stored import InMemory, Stored

from .tree_changes import LeafMatcher

Source = Mapping[str, Any] | str | os.PathLike[str] | None


def init(
    world: World,
    matcher: LeafMatcher,
    slots: Slots,
    device: torch.device,
    source: Source,
    *,
    seed: int | None = None,
    rename: naming.Rename = None,
    missing: naming.Patterns = (),
    unexpected: naming.Patterns = (),
) -> Params:
    """`device` is where calls run."""
    coordinator = world.coordinator
    layout = matcher.layout
    is_files = isinstance(source, str | os.PathLike)
    if is_files:
        finish_pending(world)
    with coordinator.together():
        if seed is not None and type(seed) is not int:
            raise TypeError(f"seed must be an integer, not {type(seed).__name__}")
        tree = slots.read()
        own = dict(zip(slots.names, slots.weights, strict=True))
        matcher.refuse_resized(own)
        own |= _parts_of_quantised(layout)
        own |= slots.buffers | {leaf: table[name] for _, table, name, leaf in tree.buffers if leaf is not None}
        unsaved = [(table, name) for _, table, name, leaf in tree.buffers if leaf is None]
        found: dict[str, dict[str, Stored]] = {}
        if source is not None:
            found = _find(
                layout, slots.model, source, rename, missing if is_files or not world.rank else "*", unexpected
            )
        elif world.rank == 0:
            _check_without_source(own, seed, has_options=bool(rename or missing or unexpected))
        given = {name: _tensor_in(name, tied) for name, tied in found.items() if not is_files}
        values = {name: own[name] for name in layout.leaves if name not in found} | given
        sliced, offers = _slices_among(values, own, given, layout, world)
        # Only rank 0's tensors count, so the others may build on `meta` what it builds for real.
        wanted = [values.get(name) for name in layout.leaves] + [table[name] for table, name in unsaved]
        empty = sum(1 << at for at, it in enumerate(wanted) if world.rank == 0 and it is not None and it.is_meta)
    shapes = [(leaf, own[leaf.name].dtype, tuple(own[leaf.name].shape)) for leaf in layout.leaves.values()]
    shapes_unsaved = [(name, table[name].dtype, table[name].shape) for table, name in unsaved]
    trainable = [name for name in slots.names if own[name].requires_grad]
    settings = [weight.settings for weight in layout.quantised.values()]
    model = f"{type(slots.model).__name__} #{checksum((shapes, shapes_unsaved, trainable, settings)):08x}"
    files = f" from files (keys #{checksum([list(tied) for tied in found.values()]):08x})" * is_files
    sharded = sum(
        (isinstance(values.get(name), DTensor) and name not in sliced) << at for at, name in enumerate(layout.leaves)
    )
    bits = offers | {"sharded": sharded, "empty": empty, "seed": (seed or 0) % 2**64 if world.rank == 0 else 0}
    bits = coordinator.meet(
        f"init of {model} (names, shapes, dtypes and flags{', quantisation' * bool(settings)}){files}", bits
    )
    lacking = bits["lacks given"] & bits["given"] | bits["lacks own"] & ~bits["given"]
    if odd := [name for at, name in enumerate(layout.leaves) if (lacking & bits["sliced"] & ~bits["empty"]) >> at & 1]:
        raise ValueError(
            f"rank 0 has only its own slice of {listed(odd, 3)}, so the ranks that it splits them with must have "
            "theirs, from the same kind of source: a model that is not on the meta device, or a state dict."
        )
    world.inits += 1
    tensors = [own[name] for name in layout.leaves] + [table[name] for table, name in unsaved]
    leaves = {id(own[name]): leaf for name, leaf in layout.leaves.items()}
    empties = [tensor for at, tensor in enumerate(tensors) if bits["empty"] >> at & 1]
    if odd := [leaf.part_of for it in empties if (leaf := leaves.get(id(it))) and leaf.part_of]:
        raise ValueError(f"{odd[0]} is quantised and has no values, which a seed cannot give it. Pass init a source.")
    made = {}
    for tensor, whole in _from_rules(slots.model, empties, bits["seed"], world):
        made[id(tensor)] = _rows(whole, leaves[id(tensor)], world) if id(tensor) in leaves else whole
    if is_files:
        with coordinator.together(), _torch.plain_mode():
            for name, tied in found.items():
                made[id(own[name])] = _read(tied, layout.leaves[name], own[name].dtype, world)
        coordinator.meet("the end of init")
    local_shards = {}
    with _torch.plain_mode():
        for place, (name, leaf) in enumerate(layout.leaves.items()):
            if id(own[name]) in made:
                local = made[id(own[name])]
            elif bits["sharded"] >> place & 1:
                local = converted(values[name].detach(), leaf, world).local.to(own[name].dtype, copy=True)
            elif bits["sliced"] >> place & 1:
                mine = world.place.sliced(leaf)
                like = torch.empty((), dtype=own[name].dtype, device="meta")
                local = _rows(_broadcast(sliced.get(name), like.expand(mine.shape), world, world.data), mine, world)
            else:
                local = _rows(_broadcast(sliced.get(name, values.get(name)), own[name], world), leaf, world)
            local_shards[name] = LocalShard(local, stamp=world.inits << 32)
        views = {id(view) for view, _, _ in slots.views}
        for table, name in unsaved:
            if id(mine := table[name]) in made:
                slots.place(table, name, made[id(mine)].to(device))
            elif id(mine) not in views and mine.layout == torch.strided:
                shared = _broadcast(slots.placed(table, name, device) if world.rank == 0 else None, mine, world)
                if world.rank and (mine.is_meta or differs(shared, mine.to(world.device)).any()):
                    slots.place(table, name, shared.to(device))
    return Params(world, layout, local_shards, trainable)


def _parts_of_quantised(layout: Layout) -> dict[str, Tensor]:
    parts = {}
    for name in dict.fromkeys(leaf.part_of for leaf in layout.leaves.values() if leaf.part_of):
        weight = layout.quantised[name]
        for part, value, like in zip(weight.names(name), weight.values(), weight.likes, strict=True):
            if (value.shape, value.dtype) != (like.shape, like.dtype):
                raise ValueError(f"{part} has changed its shape or dtype since shard(). Shard the model again.")
            parts[part] = value
    return parts


def _slices_among(
    values: Mapping[str, Tensor], own: Mapping[str, Tensor], given: Mapping[str, Tensor], layout: Layout, world: World
) -> tuple[dict[str, Tensor], dict[str, int]]:
    """The local tensor of each value that is on tensor parallelism's mesh, and bits that say which ranks have one."""
    found = {}
    bits = dict.fromkeys(("sliced", "given", "lacks given", "lacks own"), 0)
    for at, (name, leaf) in enumerate(layout.leaves.items()):
        if not isinstance(weight := own[name], DTensor):
            continue
        if isinstance(value := values.get(name), DTensor) and value.device_mesh == weight.device_mesh:
            if value.placements != weight.placements:
                raise ValueError(
                    f"{name} is {value.placements} in the state dict, and {weight.placements} in the model"
                )
            found[name] = _torch.local_of(value)
        has_values = name in found and not found[name].is_meta
        if leaf.cut is not None and world.data.rank == 0:  # A slice comes from the first rank that has it.
            bits["sliced"] |= (world.rank == 0 and name in found) << at
            bits["given"] |= (world.rank == 0 and name in given) << at
            bits["lacks given"] |= (not has_values or name not in given) << at
            bits["lacks own"] |= (not has_values or name in given) << at
    return found, bits


def _check_without_source(own: Mapping[str, Tensor], seed: int | None, has_options: bool) -> None:
    """A seed is never implied: a donated model is on `meta` too, and must not silently start again from noise."""
    empty = [name for name, value in own.items() if value.is_meta]
    if has_options:
        raise ValueError("rename, missing and unexpected apply to a source, and init has none")
    if empty and seed is None:
        raise ValueError(
            f"{listed(empty, 3)} have no values: the model is on the meta device, or was donated. "
            "Pass init a folder, a hub name or a state dict, or seed=0 to start from random weights."
        )
    if seed is not None and not empty:
        raise ValueError("seed initialises what is on the meta device, and this model already has all of its values")


def _find(
    layout: Layout,
    model: nn.Module,
    source: object,
    rename: naming.Rename,
    missing: naming.Patterns,
    unexpected: naming.Patterns,
) -> dict[str, dict[str, Stored]]:
    """What the source has for each leaf."""
    new_name = naming.renamer(rename)
    if isinstance(source, str | os.PathLike):
        opened = sources.open_source(source)
        what = os.fspath(source)
    elif isinstance(source, Mapping):
        if odd := [key for key, value in source.items() if key in layout.first_names and not isinstance(value, Tensor)]:
            raise TypeError(f"{odd[0]} must be a tensor, not {type(source[odd[0]]).__name__}")
        opened = sources.Found({key: InMemory(value) for key, value in source.items() if isinstance(value, Tensor)})
        what = "the state dict"
    else:
        raise TypeError(f"init takes a path, a hub name or a state dict, not {type(source).__name__}")
    tensors = naming.renamed(naming.renamed(opened.tensors, new_name), naming.unwrapped)
    # Old checkpoints hold buffers that today's models compute, so those are known names too.
    buffers = dict(model.named_buffers(remove_duplicate=False))
    plain = {name: naming.unwrapped(name) for name in (*layout.first_names, *layout.keys, *buffers)}
    inner: Any = getattr(model, "_orig_mod", model)
    if adapters.is_peft(inner) and not any("base_model." in key for key in tensors):
        in_base = adapters.names_in_base(inner, plain.values())
        plain = {name: in_base[short] for name, short in plain.items()}
        inner = inner.get_base_model()
    names, absent, spare = dict.fromkeys(plain.values(), True), [], []  # type: ignore[var-annotated]
    if huggingface.is_transformers(inner):
        absent, spare = ignored_on_load(inner)
        spare += [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"]
        tensors = huggingface.as_loaded(inner, tensors, names) if opened.is_published else tensors
    tensors = naming.with_fitting_prefix(tensors, names, drop_rest=opened.is_training_state)
    ours = {name: tensors[short] for name, short in plain.items() if short in tensors and name in layout.first_names}
    ours |= {key: stored for key, stored in tensors.items() if key not in names}
    for name, weight in layout.quantised.items():
        entries = [tensors.get(plain.get(key, key)) for key in weight.entry_names(name)]
        if all(entries):
            read = [it.tensor if isinstance(it, InMemory) else it.read() for it in entries if it]
            ours |= {part: InMemory(value) for part, value in weight.leaves_in(name, read).items()}
    may_lack = naming.matcher("missing", missing, absent)
    may_have = naming.matcher("unexpected", unexpected, spare)
    found = naming.match(layout, ours, lambda name: may_lack(name) or may_lack(plain[name]), may_have, what)
    _check_quantised(layout, found, what)
    return found


def _check_quantised(layout: Layout, found: Mapping[str, Mapping[str, Stored]], what: str) -> None:
    """Data means nothing with another weight's scales, or in another dtype."""
    for name, weight in layout.quantised.items():
        dtypes = [{it.dtype for it in found.get(part, {}).values()} for part in weight.names(name)]
        if any(dtypes) and dtypes != [{like.dtype} for like in weight.likes]:
            raise ValueError(f"{what} has only a part of the quantised weight {name}, or has it in another form")


def _tensor_in(name: str, tied: Mapping[str, Any]) -> Tensor:
    """A tied weight may be stored under any of its names, or under all."""
    (_, first), *others = ((alias, stored.tensor) for alias, stored in tied.items())
    if first.is_meta:
        raise ValueError(f"{name} in the state dict has no values: it is on the meta device")
    for alias, other in others:
        is_same = first is other or isinstance(first, DTensor) or first.is_set_to(other)
        if not is_same and differs(first, other.to(first)).any():
            raise ValueError(f"{name} and {alias} are tied in the model, but differ in the state dict")
    return first  # type: ignore[no-any-return]


def _read(tied: Mapping[str, Stored], leaf: Leaf, dtype: torch.dtype, world: World) -> Tensor:
    (name, first), *others = tied.items()
    if dtype.is_floating_point and not first.dtype.is_floating_point and leaf.is_weight:
        raise ValueError(
            f"{name} is stored as {first.dtype}, so it is probably quantized. Load the unquantized weights."
        )
    local = first.shard(leaf, world, dtype)
    for alias, other in others:
        if other is not first and differs(local, other.shard(leaf, world, dtype)).any():
            raise ValueError(f"{name} and {alias} are tied in the model, but differ in the source")
    return local


def _from_rules(model: nn.Module, empty: list[Tensor], seed: int, world: World) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor and its whole value. In each round every rank initialises one unit, and sends it to the others."""
    if not empty:
        return
    left = {id(tensor): tensor for tensor in empty}
    groups = [*find_units(model), *(list(module.buffers(recurse=False)) for module in model.modules())]
    units = [unit for group in groups if (unit := [left.pop(id(tensor)) for tensor in group if id(tensor) in left])]
    # The rules fill whole weights, so the values do not depend on how the model is split.
    weights = dict(model.named_parameters(remove_duplicate=False))
    wholes = {
        id(it): nn.Parameter(torch.empty(it.shape, dtype=it.dtype, device="meta"), it.requires_grad)
        for it in weights.values()
        if isinstance(it, DTensor)
    }
    swaps: dict[str, Tensor] = {name: wholes[id(weight)] for name, weight in weights.items() if id(weight) in wholes}
    with world.coordinator.together(), _torch.reparametrized(model, swaps):
        rules = Rules(model, seed)
    for start in range(0, len(units), world.ranks):
        batch = units[start : start + world.ranks]
        with world.coordinator.together(), torch.inference_mode(False):
            mine = rules.values([wholes.get(id(t), t) for t in batch[world.rank]]) if world.rank < len(batch) else []
        world.coordinator.meet("a round of initialisation")
        for owner, unit in enumerate(batch):
            for tensor in unit:
                with _torch.plain_mode():
                    whole = _broadcast(mine.pop(0) if owner == world.rank else None, tensor, world, source=owner)
                yield tensor, whole


def _rows(whole: Tensor, leaf: Leaf, world: World) -> Tensor:
    with _torch.plain_mode():
        return world.place.part(leaf, whole).clone(memory_format=torch.contiguous_format)


def _broadcast(
    value: Tensor | None, like: Tensor, world: World, team: Transport | None = None, source: int = 0
) -> Tensor:
    team = team or world.transport
    if team.rank == source and value is not None:
        whole = value.detach().to(world.device, like.dtype).resolve_conj().contiguous()
    else:
        whole = torch.empty(like.shape, dtype=like.dtype, device=world.device)
    team.broadcast(whole, source)
    return whole
