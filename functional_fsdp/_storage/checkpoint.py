"""An open checkpoint of format 1. No process group is needed here."""

import functools
import json
import math
from pathlib import Path
from typing import Any

from .._layout import Leaf
from . import folder
from .stored import Stored, dtype_named
from .tensor_file import OnDisk, Span, TensorFile, checked_shape, damaged, parsing
from .tree import decode


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.paths = folder.read_manifest(path)
        self.ranks = len(self.paths)
        self._files: dict[int, TensorFile] = {}

    def file(self, rank: int) -> TensorFile:
        if rank not in self._files:
            self._files[rank] = TensorFile(self.paths[rank], folder.checksum_of(self.paths[rank]))
        return self._files[rank]

    def tree(self, rank: int = 0) -> Any:
        """What one rank saved. Its sharded tensors are whole."""
        file = self.file(rank)
        with parsing(file.path):
            return decode(json.loads(file.metadata["tree"]), functools.partial(self._find, rank))

    def verify(self, rank: int, shards: bool = True) -> None:
        """Reads all of a rank's file, or all but its part of the sharded tensors."""
        file = self.file(rank)
        with parsing(file.path):
            skipped = set() if shards else set(json.loads(file.metadata["split"]))
        for name, span in file.spans.items():
            if name not in skipped:
                span.verify()

    def _find(self, rank: int, node: dict[str, Any]) -> Stored:
        key, dtype = node["key"], dtype_named(node["dtype"])
        leaf = Leaf((key,), checked_shape(node["shape"]), is_weight=node["kind"] == "sharded")
        first = 0 if leaf.is_split or node.get("as_rank_0") else rank

        def size(rank: int) -> int:
            return math.prod(leaf.local_shape(rank, self.ranks)) * dtype.itemsize

        def span(number: int) -> Span:
            file = self.file(first + number)
            if key not in file.spans or file.spans[key].size != size(number):
                raise damaged(file.path, f"it does not hold its part of {key}, which claims the shape {leaf.shape}")
            return file.spans[key]

        span(0)  # An absurd shape is refused before anything is allocated for it.
        return OnDisk(leaf.shape, dtype, span, size(0))
