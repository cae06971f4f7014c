"""What a call changed, and the Params that hold those changes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from functional_fsdp import _torch
from functional_fsdp._comm.handshake import agree, both_ways, checksum
from functional_fsdp._errors import listed
from functional_fsdp._gather.write_detector import WriteDetector, changes, differs, first_flagged
from functional_fsdp._handle import full_precision, precision
from functional_fsdp._handle.handle import Handle
from functional_fsdp._handle.source import Source, digest
from functional_fsdp._params.local_shard import LocalShard
from functional_fsdp._params.params import Params

from .binding import Binding


class Writes:
    def __init__(self, binding: Binding, sources: list[Source], params: Params, write_detector: WriteDetector) -> None:
        """`sources` are those that the handles began with."""
        self._binding = binding
        self._params = params
        self._call = binding.call
        self._write_detector = write_detector
        self._names = binding.slots.names
        if binding.added:
            raise RuntimeError(
                f"{binding.slots.names_of(binding.added)} joined the model during the call, so no Params holds it. "
                "Run the model once before shard(), so that it makes all of its parameters."
            )
        self._look_at_pointers()
        self._drop_unwritten_copies(sources)
        self.weights: dict[int, Tensor] = {}
        for index, (handle, source) in enumerate(zip(binding.handles, sources, strict=True)):
            if handle._source is not source or source.copy is not None:
                self.weights[index] = _written(handle)
        self.weights |= {index: self._assigned(index, value) for index, value in binding.assigned.items()}
        self.buffers: dict[str, Tensor] = {}
        self.frozen: set[str] = set()

    def look_at_flags(self) -> None:
        """A flag that the call changed and did not change back decides what is trained."""
        if not self._call.inputs or self._binding.slots.owner:
            return
        for index, requires_grad in self._call.edits.changed_flags().items():
            if not requires_grad:
                self.frozen.add(self._names[index])
            elif not self._binding.slots.weights[index].requires_grad:
                raise RuntimeError(
                    f"the call turned on requires_grad for {self._names[index]}, which is frozen in its Params and so "
                    "gets no gradient. Use params.unfreeze(...) before the call."
                )

    def look_at_buffers(self, stored: Mapping[str, Tensor], exactly: bool) -> None:
        """Unless `exactly`, every buffer counts as changed, since some kernels write without a trace."""
        versions = self._binding.versions
        unproven: dict[str, tuple[Tensor, Tensor]] = {}
        for name, now in self._binding.left.items():
            if now is None:
                raise RuntimeError(f"the call removed the buffer {name}, which is part of its Params")
            old = stored[name]
            new = precision.without_uncast_class(now).detach()
            is_bound = id(now) in versions
            if exactly and new.shape == old.shape and not (is_bound and _torch.version(now) != versions[id(now)]):
                unproven[name] = new.to(self._call.device), old.to(self._call.device, new.dtype, non_blocking=True)
            else:
                is_cast = self._call.is_mixed and new.is_floating_point() and old.is_floating_point()
                self.buffers[name] = new.to(old.device, old.dtype if is_cast else new.dtype, copy=not is_bound)
                if is_bound and new.device != old.device:
                    self._binding.offloaded.append((self.buffers[name], new))
        if self.buffers or self._finds(changes(list(unproven.values())), "a buffer"):
            self.buffers |= {name: pair[0] for name, pair in unproven.items() if any(changes([pair]))}

    def refuse(self) -> None:
        written = [*(self._names[index] for index in self.weights), *self.buffers]
        written += [f"{name}.requires_grad" for name in sorted(self.frozen)]
        if written:
            raise RuntimeError(
                f"the call wrote to {listed(written)}, and a pure function would lose that. Ask for the new state:\n"
                "  out, params = ff.with_state(shard_fn)(params, ...)\n"
                "If the writes are batch norm's and you are evaluating, call model.eval() first."
            )

    def report(self) -> dict[str, int]:
        """Bits whose "or" over the ranks shows whether all wrote the same."""
        mine = self._params._world.place.slice
        bits = {self._key(index, mine): both_ways(digest(whole)) for index, whole in self.weights.items()}
        wrote = sum(1 << index for index in self.weights)
        spared = wrote ^ (1 << len(self._names)) - 1
        return bits | {"wrote": wrote, "spared": spared, "froze": both_ways(checksum(sorted(self.frozen)))}

    def check_agreement(self, bits: Mapping[str, int]) -> None:
        """All ranks have the same bits, so all raise or none does."""
        wrote = [index for index in range(bits["wrote"].bit_length()) if bits["wrote"] >> index & 1]
        slices = range(self._params._world.place.slices)
        if odd := [
            i for i in wrote if bits["spared"] >> i & 1 or not all(agree(bits[self._key(i, s)]) for s in slices)
        ]:
            raise RuntimeError(
                f"the ranks wrote different values to {listed(self._names[index] for index in odd)}, or only some "
                "ranks wrote. A weight is one value that all ranks share: make the write the same everywhere, or keep "
                "what differs by rank in a buffer. To step an optimizer, do so outside the call, or use ff.adopt."
            )
        if not agree(bits["froze"]):
            raise RuntimeError("the ranks turned off requires_grad for different weights")

    def new_params(self) -> Params:
        local_shards = {name: LocalShard(buffer) for name, buffer in self.buffers.items()}
        for index, whole in self.weights.items():
            name = self._names[index]
            world = self._params._world
            leaf = self._call.spec.weights[index].leaf
            old = self._params._local_shard(name)
            with _torch.plain_mode():
                rows = leaf.part(whole, world.place.shard, world.place.shards).to(world.device)
                # After a write to the bytes of the compute dtype, the other elements keep their stored precision.
                rows = torch.where(differs(rows, old.local.to(rows.dtype)), rows.to(old.local.dtype), old.local)
            if torch.is_grad_enabled() and (tracked := old.tracked()).requires_grad:
                rows = _Overwritten.apply(tracked, rows)
            local_shards[name] = LocalShard(rows.contiguous(), stamp=old.stamp + 1)
        return self._params._replace(local_shards, trainable=self._params._trainable - self.frozen)

    def _look_at_pointers(self) -> None:
        checks = self._call.pointers.take_checks()
        if self._finds([flag for _, flag in checks], "a weight through its data_ptr()") and (
            weight := first_flagged(checks)
        ):
            raise RuntimeError(
                f"{weight.leaf.name} was written to through its data_ptr(), which a call cannot follow. "
                "Have the kernel write to a clone, and copy_() that into the weight, under with_state."
            )

    def _drop_unwritten_copies(self, sources: list[Source]) -> None:
        exposed = {it: (it.copy, it.original) for it in sources if it.copy is not None and it.original is not None}
        is_any_written = self._finds(changes(list(exposed.values())), "a weight through its storage")
        for source, pair in exposed.items():
            source.original = None
            if not (is_any_written and any(changes([pair]))):
                source.copy = None

    def _finds(self, flags: list[Tensor], what: str) -> bool:
        return self._write_detector.finds(flags, (self._call.key, self._binding.slots.model.training), what)

    def _key(self, index: int, slice_number: int) -> str:
        """Only ranks with the same slice of a split weight must write the same."""
        return f"wrote {index}" + f".{slice_number}" * (self._call.spec.leaves[index].cut is not None)

    def _assigned(self, index: int, value: Tensor) -> Tensor:
        weight = self._call.spec.weights[index]
        meta = weight.meta
        replaced = f"the call replaced the Parameter {self._names[index]} with a new one"
        if index in self._binding.slots.wrappers:
            raise RuntimeError(f"{replaced}, which a split or quantised weight cannot be. Write to it in place.")
        if value.shape != meta.shape:
            raise RuntimeError(
                f"{replaced} of shape {tuple(value.shape)}, and Params cannot change shape. "
                "Run the model once on its largest input before shard()."
            )
        if value.requires_grad and self._call.inputs:
            raise RuntimeError(
                f"{replaced}, whose gradient would reach no shard. Assign to its .data instead, under with_state."
            )
        dtype = weight.stored if weight.is_rounded else meta.dtype
        return full_precision.exact(value, dtype).detach().to(self._call.device, dtype).clone()


def _written(handle: Handle) -> Tensor:
    source = handle._source
    if source.copy is not None and source.exact is None:
        return source.copy
    with _torch.plain_mode():
        whole = source.read_exact(handle._view)
    return whole.clone() if source.copy is None else whole


class _Overwritten(torch.autograd.Function):
    """As in PyTorch, a weight that was overwritten is still the same leaf, and collects the later gradients too."""

    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return new.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        return grads[0], None
