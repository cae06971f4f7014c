"""Reads a folder that `save` wrote. No process group is needed here."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path

import torch

from functional_fsdp._layout.grid import Axis, Grid, Place
from functional_fsdp._layout.leaves import Leaf

from ..stored import DeferredTensor, Tiled, dtype_named
from ..tensor_file import OnDisk, Span, TensorFile, checked_shape, damaged, parsing
from . import folder
from .tree import TensorNode, decode


class Checkpoint:
    """An open checkpoint: its manifest, and each rank's file once that is asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.paths, self.grid = folder.read_manifest(path)
        self.ranks = len(self.paths)
        self._files: dict[int, TensorFile] = {}

    def file(self, rank: int) -> TensorFile:
        if rank not in self._files:
            self._files[rank] = TensorFile(self.paths[rank], folder.checksum_of(self.paths[rank]))
        return self._files[rank]

    def tree(self, rank: int = 0) -> object:
        """The tree that one rank saved. Its sharded tensors stand for the whole, and none is read yet."""
        file = self.file(rank)
        with parsing(file.path):
            return decode(json.loads(file.metadata["tree"]), functools.partial(self._find, rank))

    def has_ranks_of(self, grid: Grid) -> bool:
        """Whether each rank can take its own values back. Those of a tensor-parallel group must stay equal."""
        return sorted(self.grid.rank_groups(Axis.SLICE)) == sorted(grid.renumbered().rank_groups(Axis.SLICE))

    def verify(self, rank: int, shards: bool = True) -> None:
        """Reads all of a rank's file, or all but its part of the sharded tensors."""
        file = self.file(rank)
        with parsing(file.path):
            skipped = set() if shards else set(json.loads(file.metadata["split"]))
        for name, span in file.spans.items():
            if name not in skipped:
                span.verify()

    def _find(self, rank: int, node: TensorNode) -> DeferredTensor:
        """The tensor that a node of one rank's tree describes."""
        key = node["key"]
        dtype = dtype_named(node["dtype"])
        leaf = Leaf((key,), checked_shape(node["shape"]), is_weight=node["kind"] == "sharded")
        if not leaf.is_row_sharded:
            return self._rows(leaf, dtype, [0 if node.get("as_rank_0") else rank])
        (replicas, slices, shards) = self.grid.shape
        replica = node.get("replica", 0)
        tp_dim = node.get("cut")
        if replica not in range(replicas) or tp_dim not in (None, *range(len(leaf.shape))):
            raise ValueError(f"{key} claims to be in replica {replica}, and cut in dimension {tp_dim}")
        leaf = dataclasses.replace(leaf, tp_dim=tp_dim)
        tiles = []
        for number in range(1 if tp_dim is None else slices):
            place = Place(slice=number, slices=slices)
            first = (replica * slices + number) * shards
            rows = self._rows(place.sliced(leaf), dtype, self.grid.ranks[first : first + shards])
            tiles.append(([span.start for span in place.block(leaf)], rows))
        return tiles[0][1] if tp_dim is None else Tiled(leaf.shape, dtype, tiles)

    def _rows(self, leaf: Leaf, dtype: torch.dtype, ranks: Sequence[int]) -> DeferredTensor:
        """A tensor whose rows are in the files of these ranks."""
        key = leaf.name

        def size(number: int) -> int:
            return math.prod(leaf.local_shape(number, len(ranks))) * dtype.itemsize

        def span(number: int) -> Span:
            file = self.file(ranks[number])
            if key not in file.spans or file.spans[key].size != size(number):
                raise damaged(file.path, f"it does not hold its part of {key}, which claims the shape {leaf.shape}")
            return file.spans[key]

        span(0)  # An absurd shape is refused before anything is allocated for it.
        return OnDisk(leaf.shape, dtype, span, size(0))
