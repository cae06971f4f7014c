"""The options of `shard` that a call carries with it."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Options:
    keep: float = 0
    prefetch: float | None = None
    same_paths: bool = False
    offload: bool = False
    check_finite: bool = False

    def __post_init__(self) -> None:
        for name, size in (("keep", self.keep), ("prefetch", 0 if self.prefetch is None else self.prefetch)):
            if not isinstance(size, int | float) or isinstance(size, bool) or not size >= 0:
                raise ValueError(f"{name} is a number of bytes, or math.inf, not {size!r}")
        for name in ("same_paths", "offload"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} is True or False, not {getattr(self, name)!r}")
