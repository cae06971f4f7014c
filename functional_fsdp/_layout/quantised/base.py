"""What the rest of the package needs to know of a quantised weight."""

import abc
from collections.abc import Sequence

from torch import Tensor, nn

from ..wrappers import Wrapper, meta_like


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's values are those of one block of memory, which it may only stand for while it is loaded."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ or hasattr(tensor, "_stands_for_a_plain_tensor")


class Quantised(Wrapper):
    """A frozen weight that is stored as packed data and scales, each of which is a leaf."""

    settings: object  # All that is no tensor, such as a block size. Its `repr` is the same on ranks that agree.
    is_its_first_leaf = False  # Whether the model's own tensor holds the packed data, rather than wrap it.

    def __init__(self, own: Tensor, name: str) -> None:
        super().__init__(own)
        self.name = name
        self.modules: list[nn.Module] = []  # The modules that hold it.
        self.meta_leaves: list[Tensor] = []  # Each leaf, on the meta device.

    @staticmethod
    def is_quantised(weight: Tensor) -> bool:
        """False for a weight of this kind that still holds floats."""
        return True

    def note_leaves(self) -> None:
        """Records the leaves' shapes and dtypes, once `modules` is complete."""
        self.meta_leaves = [meta_like(value) for value in self.values()]
        self.leaves = len(self.meta_leaves)

    @abc.abstractmethod
    def names(self, name: str) -> list[str]:
        """The names of its leaves, if the weight has this name."""

    @abc.abstractmethod
    def entry_names(self, name: str) -> list[str]:
        """The keys that a state dict has for it, other than the names of leaves."""

    @abc.abstractmethod
    def entries(self, wholes: Sequence[Tensor]) -> list[Tensor]:
        """What the keys of `entry_names` hold, for these values of the leaves."""

    @abc.abstractmethod
    def leaves_in(self, name: str, entries: Sequence[Tensor]) -> dict[str, Tensor]:
        """The leaves that `entries` were made of."""

    def check_settings(self, theirs: object) -> None:
        if repr(theirs) != repr(self.settings):
            raise ValueError(f"{self.name} is quantised as {theirs}, but was {self.settings} at shard()")
