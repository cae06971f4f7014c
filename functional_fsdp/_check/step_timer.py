"""Times a training step of one transformer, on this library and then on FSDP2."""

import contextlib
import functools
import gc
import itertools
import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import HashStore, fsdp  # type: ignore[attr-defined]
from torch.distributed.device_mesh import init_device_mesh

import functional_fsdp as ff
from functional_fsdp._errors import in_bytes

from .clock import in_ms, median_seconds
from .errors import Mismatch
from .models import Transformer, batch_on
from .setting import Setting

SHAPES = {True: (128, 4, 1024, (2, 32)), False: (1024, 12, 16384, (4, 1024))}  # By whether sizes are small.
WARM_UP = 3  # Steps, in which plans settle and the allocator's cache fills.
BUDGET_S = 1
LEARNING_RATE = 1e-4


class StepTimer:
    """Times the same step on both libraries, for the report.

    Both have float32 shards and averages, a unit for each block, one unit of prefetch, and fused AdamW.
    """

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._dtype = torch.float32 if setting.device.type == "cpu" else torch.bfloat16
        self._our_seconds: float | None = None

    def time_ours(self) -> str:
        model = self._model()
        device = self._setting.device
        values = sum(weight.numel() for weight in model.parameters())
        batch = batch_on(device, model, self._setting.rank)
        shard_fn = ff.shard(model, device=device, compute_dtype=None if device.type == "cpu" else self._dtype)
        params = shard_fn.init(donate=True)
        optimizer = ff.optimizer(torch.optim.AdamW, lr=LEARNING_RATE)
        state = optimizer.init(params)

        def step() -> Tensor:
            nonlocal params, state
            loss, grads = ff.value_and_grad(shard_fn)(params, *batch)
            params, state = optimizer.step(params, grads, state, donate=True)
            return loss  # type: ignore[no-any-return]

        self._our_seconds, text = self._measure(step)
        dtype = str(self._dtype).removeprefix("torch.")
        return f"{text} ({values / 1e6:.1f}M weights, {batch[0].numel():,} tokens a rank, {dtype})"

    def time_fsdp2(self) -> str:
        model = self._model()
        device = self._setting.device
        batch = batch_on(device, model, self._setting.rank)
        with _process_group(device):
            mesh = init_device_mesh(device.type, (self._setting.ranks,))
            policy = fsdp.MixedPrecisionPolicy(param_dtype=self._dtype, reduce_dtype=torch.float32)
            shard = functools.partial(fsdp.fully_shard, mesh=mesh, mp_policy=policy)
            # Backward starts with the last block and the root, which has the tied weight, so those stay whole.
            blocks = [shard(block, reshard_after_forward=block is not model.blocks[-1]) for block in model.blocks]
            root = shard(model, reshard_after_forward=False)
            for unit, following in itertools.pairwise([root, *blocks]):  # In backward it prefetches by itself.
                unit.set_modules_to_forward_prefetch([following])
            optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)

            def step() -> Tensor:
                loss: Tensor = model(*batch)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                return loss.detach()

            seconds, text = self._measure(step)
        return f"{text}. Ours is {seconds / self._our_seconds:.2f} times as fast" if self._our_seconds else text

    def _model(self) -> Transformer:
        gc.collect()  # What earlier checks left would count in the peak.
        torch.manual_seed(0)
        with self._setting.device:
            return Transformer(*SHAPES[self._setting.is_small])

    def _measure(self, step: Callable[[], Tensor]) -> tuple[float, str]:
        """A step's median seconds, and the report's text for it."""
        device = self._setting.device
        *_, loss = (step().item() for _ in range(WARM_UP))
        if not math.isfinite(loss):
            raise Mismatch(f"the loss is {loss} after {WARM_UP} steps")
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        seconds = median_seconds(step, self._setting, BUDGET_S)
        peak = f", peak {in_bytes(torch.cuda.max_memory_allocated(device))}" if device.type == "cuda" else ""
        return seconds, f"{in_ms(seconds)}{peak}, loss {loss:.3f}"


@contextlib.contextmanager
def _process_group(device: torch.device) -> Iterator[None]:
    """Starts a process group for a block if there is none, since FSDP2 needs one even for a single rank."""
    with contextlib.ExitStack() as stack:
        if not dist.is_initialized():
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        yield
