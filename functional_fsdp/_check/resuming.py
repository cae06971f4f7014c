"""Saves in the middle of a run, and resumes from the checkpoint."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import functional_fsdp as ff
from functional_fsdp._errors import ranks_named

from .errors import Mismatch, Skip
from .models import Batch, Transformer, seeded
from .setting import Setting
from .training import FunctionalLoop
from .unsharded import batch_for


def resumes(setting: Setting, folder: Path | None) -> str:
    """Checks that a checkpoint loads bit for bit, and that the run goes on as an unbroken one does.

    The state is compared where it is loaded. After more steps, a GPU's kernels need not give the same bits.
    """
    model = seeded(Transformer)
    loop = FunctionalLoop(model, setting, {})
    first, second, third = (batch_for(model, setting.device, step, setting.rank) for step in range(3))
    with _shared_folder(setting, folder) as shared:
        params, state, _, _ = loop.step(*loop.init(), first)
        saved = _contents(params, state)
        pending = ff.save(shared / "checkpoint", (params, state), background=True)
        unbroken = _loss_after(loop, params, state, second, third)  # It overwrites what is being saved.
        pending.wait()
        params, state = ff.load(shared / "checkpoint", loop.init())
        loaded = _contents(params, state)
        resumed = _loss_after(loop, params, state, second, third)
    for name, value in saved.items():
        if name not in loaded or not torch.equal(loaded[name], value):
            raise Mismatch(f"{name} was not loaded as it was saved")
    if not torch.isclose(resumed, unbroken, rtol=1e-5):
        raise Mismatch(f"the resumed run's loss is {resumed:.6f}, and the unbroken one's {unbroken:.6f}")
    return f"bit for bit, in {shared.parent}"


def _loss_after(loop: FunctionalLoop, params: ff.Params, state: ff.OptState, *batches: Batch) -> Tensor:
    for batch in batches:
        params, state, loss, _ = loop.step(params, state, batch)
    return loss


def _contents(params: ff.Params, state: ff.OptState) -> dict[str, Tensor]:
    """Copies of this rank's shards."""
    values = {**params, "the step count": state.step}
    values |= {f"{key} of {name}": value for name, leaf in state.leaves.items() for key, value in leaf.items()}
    local = {name: value.to_local() if isinstance(value, DTensor) else value for name, value in values.items()}
    return {name: value.detach().to("cpu", copy=True) for name, value in local.items()}


@contextlib.contextmanager
def _shared_folder(setting: Setting, chosen: Path | None) -> Iterator[Path]:
    """A temporary folder that all ranks see. Hosts seldom share `/tmp`, and often the folder that a job starts in."""
    world = setting.world
    parent = chosen or (Path.cwd() if setting.hosts > 1 else Path(tempfile.gettempdir()))
    with contextlib.ExitStack() as stack:
        name = None
        with world.coordinator.together():
            if setting.rank == 0:
                made = tempfile.TemporaryDirectory(prefix="functional_fsdp-check-", dir=parent)
                name = Path(stack.enter_context(made)).name
        world.coordinator.meet("the making of the check's folder")
        folder = parent / world.handshaker.collect(name)[0]
        if without_access := world.handshaker.collect(None if folder.is_dir() else True):
            problem = f"{parent} is not shared with {ranks_named(without_access)}. Name a folder that is, with --folder"
            raise OSError(problem) if chosen else Skip(problem)
        yield folder
        world.coordinator.meet("the end of the check's folder")
