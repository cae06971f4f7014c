"""`python -m functional_fsdp`: inspects, verifies and exports a checkpoint, with no process group and no model."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ._errors import in_bytes, listed
from ._params import stored_as
from ._storage import folder, weights_folder
from ._storage.checkpoint import Checkpoint
from ._storage.export import FILE_BYTES
from ._storage.stored import dtype_name, dtype_named
from ._storage.tree import PerRank, SavedGenerator, SavedParams, SavedTensor, joined, walk


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m functional_fsdp", description="Works on a folder that ff.save wrote.")
    commands = parser.add_subparsers(required=True, metavar="command")
    for run in (inspect, verify, export):
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.add_argument("checkpoint", type=Path)
        command.set_defaults(run=run)
    command.add_argument("output", type=Path, help="a folder, or a file that ends in .safetensors")
    command.add_argument("--key", help="which Params, as inspect names them, if there are several")
    command.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="for the floating weights")
    options = vars(parser.parse_args(arguments))
    try:
        options.pop("run")(Checkpoint(options.pop("checkpoint")), **options)
    except BrokenPipeError:  # As under `| head`.
        sys.stdout = None
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def inspect(checkpoint: Checkpoint) -> None:
    """List what a checkpoint holds."""
    rows = []
    for path, saved in walk(checkpoint.tree()):
        rows.append((path or ".", _described(saved)))
        if isinstance(saved, SavedParams):
            rows += [(joined(path, name), _described(leaf)) for name, leaf in saved.leaves.items()]
            rows += [(joined(path, name), f"tied to {first}") for name, first in saved.ties.items()]
    width = max((len(path) for path, _ in rows), default=0)
    print(_summary(checkpoint), *(f"{path:{width}}  {text}" for path, text in rows), sep="\n")


def verify(checkpoint: Checkpoint) -> None:
    """Check every byte against its checksum."""
    faults = []
    for rank in range(checkpoint.ranks):
        try:
            checkpoint.verify(rank)
        except ValueError as error:
            faults.append(str(error))
    if faults:
        raise ValueError("\n".join(faults))
    checkpoint.tree()
    print(f"whole: {_summary(checkpoint)}")


def export(checkpoint: Checkpoint, output: Path, key: str | None, dtype: str | None) -> None:
    """Write a checkpoint's weights as safetensors."""
    found = {path or ".": saved for path, saved in walk(checkpoint.tree()) if isinstance(saved, SavedParams)}
    if not found:
        raise ValueError("the checkpoint holds no Params")
    if key not in found and (key is not None or len(found) > 1):
        raise ValueError(f"choose the Params with --key: the checkpoint has {listed(found)}")
    params = found[key or next(iter(found))]
    weights_folder.write(
        output,
        {name: leaf.stored for name, leaf in params.leaves.items()},
        lambda name, it: stored_as(it.meta, dtype_named(dtype) if dtype and params.leaves[name].is_sharded else None),
        ties=params.ties,
        file_bytes=FILE_BYTES,
        progress=True,
    )


def _summary(checkpoint: Checkpoint) -> str:
    size = sum(checkpoint.file(rank).path.stat().st_size for rank in range(checkpoint.ranks))
    writers = f"{checkpoint.ranks} rank{'s' * (checkpoint.ranks > 1)}{checkpoint.grid.describe()}"
    return f"format {folder.format_for(checkpoint.grid)}, {in_bytes(size)}, written by {writers}"


def _described(saved: Any) -> str:
    if isinstance(saved, SavedParams):
        return f"Params, {sum(leaf.stored.meta.numel() for leaf in saved.leaves.values() if leaf.is_sharded):,} values"
    if isinstance(saved, SavedTensor):
        return f"{saved.stored.shape} {dtype_name(saved.stored.dtype)}{', sharded' * saved.is_sharded}"
    if isinstance(saved, PerRank | SavedGenerator):
        return "one for each rank"
    return text if len(text := " ".join(repr(saved).split())) <= 60 else f"{text[:57]}..."


if __name__ == "__main__":
    sys.exit(main())
