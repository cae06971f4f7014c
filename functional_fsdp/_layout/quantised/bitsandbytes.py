"""bitsandbytes' weights: a Parameter of packed data, with its scales in attributes of the weight or of its module."""

import copy
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from functional_fsdp import _torch

from ..wrappers import Patch
from .base import Quantised


class Packed(Quantised):
    """What bitsandbytes' 4-bit and 8-bit weights have in common."""

    is_its_first_leaf = True

    def __init__(self, own: Tensor, name: str) -> None:
        if not self.is_quantised(own):
            raise ValueError(
                f"{name} is a {type(own).__name__} that is not quantised yet. bitsandbytes quantises a model when it "
                'moves to a device, so call model.to("cuda") or model.to("cpu") first, on every rank.'
            )
        super().__init__(own, name)
        self.first_class = type(own)

    def _mark_biases(self) -> None:
        """A layer gives its bias the dtype of its input, in place. That lasts for the call, and rounds no shard."""
        for module in self.modules:
            if (bias := _torch.tables(module)[0].get("bias")) is not None:
                vars(bias)["_is_cast_by_its_layer"] = True

    def _fill_data(self, data: Tensor) -> None:
        if data is not self.own:
            _torch.become(self.own, nn.Parameter(data, requires_grad=False))


class FourBit(Packed):
    """A `Params4bit`. Its scales and code tables are in a `quant_state`, whose scales may be quantised in turn."""

    def __init__(self, own: Any, name: str) -> None:
        super().__init__(own, name)
        self._state = copy.copy(self._plain_state())
        self.settings = _settings_of(self._state)

    @staticmethod
    def is_quantised(weight: Tensor) -> bool:
        return vars(weight)["quant_state"] is not None

    def note_leaves(self) -> None:
        super().note_leaves()
        self._state = self._state_of(self.meta_leaves)

    def names(self, name: str) -> list[str]:
        # The table is named after its kind, so that fp4 values cannot be loaded into an nf4 model.
        nested = ["nested_absmax", "nested_quant_map", "nested_offset"] if self._state.nested else []
        return [name, *(f"{name}.{part}" for part in ("absmax", self._state.quant_type, *nested))]

    def values(self) -> list[Tensor]:
        state = self._plain_state()
        self.check_settings(_settings_of(state))
        nested = [state.state2.absmax, state.state2.code, state.offset] if state.nested else []
        return [tensor.detach() for tensor in (self.own, state.absmax, state.code, *nested)]

    def around(self, handles: Sequence[Tensor]) -> tuple[Tensor, list[Patch]]:
        self._mark_biases()
        state = self._state_of([handle.detach() for handle in handles])
        # For inference on some CPUs, a layer would repack its whole weight in place.
        changes = {"quant_state": state, "support_avx512bf16_for_cpu": False}
        tables = [vars(holder) for holder in (self.own, *self.modules)]
        return handles[0], [
            (table, name, value) for table in tables for name, value in changes.items() if name in table
        ]

    def fill(self, values: Sequence[Tensor]) -> None:
        state = self._state_of(values)
        before = self.own.quant_state
        if state.nested and state.offset.is_meta:  # `state_dict()` reads it.
            state.offset = before.offset
        vars(before).update(vars(state))  # The module has the same object.
        self._fill_data(values[0])

    def entry_names(self, name: str) -> list[str]:
        return [f"{name}.quant_map", f"{name}.quant_state.bitsandbytes__{self._state.quant_type}"]

    def entries(self, wholes: Sequence[Tensor]) -> list[Tensor]:
        packed = self._state_of(wholes).as_dict(packed=True)
        return [packed[key[1:]].cpu() for key in self.entry_names("")]

    def leaves_in(self, name: str, entries: Sequence[Tensor]) -> dict[str, Tensor]:
        kind = self._state.quant_type
        (table, packed) = entries
        settings = json.loads(bytes(packed.tolist()))
        self.check_settings(
            (kind, settings["blocksize"], tuple(settings["shape"]), settings["dtype"], settings.get("nested_blocksize"))
        )
        leaves = {f"{name}.{kind}": table}
        if self._state.nested:
            leaves[f"{name}.nested_offset"] = torch.tensor(settings["nested_offset"], dtype=self.meta_leaves[-1].dtype)
        return leaves

    def _plain_state(self) -> Any:
        """The weight's `quant_state`. Raises if bitsandbytes has repacked it."""
        if getattr(self.own.quant_state, "packing_format_for_cpu", False):
            raise ValueError(
                f"bitsandbytes has repacked {self.name} for inference on this CPU, which rounds its scales. Load the "
                "model again, or call its state_dict(), which packs the rounded values as they were packed before."
            )
        return self.own.quant_state

    def _state_of(self, values: Sequence[Tensor]) -> Any:
        """A `quant_state` with these values of the leaves."""
        state = copy.copy(self._state)
        _, state.absmax, state.code, *nested = values
        if nested:
            state.state2 = copy.copy(state.state2)
            state.state2.absmax, state.state2.code, state.offset = nested
        return state


class EightBit(Packed):
    """An `Int8Params`. A layer's first run moves `CB`, the data again, and the scales `SCB` to the layer's `state`."""

    settings = "int8"

    @staticmethod
    def is_quantised(weight: Tensor) -> bool:
        return weight.dtype == torch.int8

    def names(self, name: str) -> list[str]:
        return [name, _beside(name, "SCB")]

    def values(self) -> list[Tensor]:
        holders = self.own, *(table["state"] for table in self._layers())
        scales = next((holder.SCB for holder in holders if holder.SCB is not None), None)
        if scales is None:
            raise ValueError(f"{self.name} is an Int8Params that has lost its scales, SCB")
        return [self.own.detach(), scales.detach()]

    def around(self, handles: Sequence[Tensor]) -> tuple[Tensor, list[Patch]]:
        self._mark_biases()
        data, scales = (handle.detach() for handle in handles)
        return handles[0], self._holding(data, scales)

    def fill(self, values: Sequence[Tensor]) -> None:
        for attributes, name, value in self._holding(*values):
            attributes[name] = value
        self._fill_data(values[0])

    def entry_names(self, name: str) -> list[str]:
        return [_beside(name, "weight_format")]

    def entries(self, wholes: Sequence[Tensor]) -> list[Tensor]:
        return [torch.zeros((), dtype=torch.uint8, device="cpu")]  # By rows.

    def leaves_in(self, name: str, entries: Sequence[Tensor]) -> dict[str, Tensor]:
        if entries[0].item():
            raise ValueError(f"{name} is stored in a tiled format, which bitsandbytes no longer reads")
        return {}

    def _holding(self, data: Tensor, scales: Tensor) -> list[Patch]:
        """The attributes to set, so that the weight and its layers hold this data and these scales."""
        patches: list[Patch] = [(vars(self.own), "CB", None), (vars(self.own), "SCB", scales)]
        for table in self._layers():
            state = copy.copy(table["state"])
            state.CB = data
            state.SCB = scales
            patches.append((table, "state", state))
        return patches

    def _layers(self) -> list[dict[str, Any]]:
        return [vars(module) for module in self.modules if hasattr(vars(module).get("state"), "SCB")]


def _settings_of(state: Any) -> tuple[object, ...]:
    dtype = str(state.dtype).removeprefix("torch.")
    nested = state.state2.blocksize if state.nested else None
    return state.quant_type, state.blocksize, tuple(state.shape), dtype, nested


def _beside(name: str, other: str) -> str:
    return ".".join([*name.split(".")[:-1], other])
