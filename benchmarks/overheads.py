"""What a whole step costs above the unsharded model's, as a share of FSDP2's, in measures that a GPU would feel.

    torchrun --nproc-per-node 2 benchmarks/overheads.py
    PYTHONPATH=tests torchrun --nproc-per-node 2 -m pretend_cuda benchmarks/overheads.py

The first gives the host's time, and the second counts the device's operations on the stand-in for CUDA. A step is both
passes, clipping and AdamW, in float32. All ranks have the same tokens, so each engine must end at the same loss.
"""

import functools
import math
import statistics
import time

import engines
import jobs
import meters
import setting
import torch
from torch.distributed.fsdp import fully_shard

import functional_fsdp as ff
from functional_fsdp._check.setting import is_stand_in

TOKENS = 4
WARM_UP = 3


class Unsharded:
    def __init__(self, model, device):
        self.model = model
        self.prepare(model, device)
        self.optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def prepare(self, model, device):
        pass

    def passes(self, tokens):
        loss = jobs.loss(self.model, tokens)
        loss.backward()
        self.loss = loss.detach()

    def update(self):
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()


class FSDP2(Unsharded):
    def prepare(self, model, device):
        for module in *model.model.layers, model:
            fully_shard(module, mesh=engines.mesh(device, False))


class Adopt(Unsharded):
    def prepare(self, model, device):
        ff.adopt(model, device=device)


class Functional:
    def __init__(self, model, device):
        shard_fn, self.optimizer = ff.shard(model, device=device), ff.optimizer(torch.optim.AdamW, foreach=True)
        self.params, self.counters = shard_fn.init(), shard_fn.counters
        self.state = self.optimizer.init(self.params)
        self.grad = ff.value_and_grad(lambda params, tokens: jobs.loss(functools.partial(shard_fn, params), tokens))

    def passes(self, tokens):
        self.loss, self.grads = self.grad(self.params, tokens)

    def update(self):
        grads, self.grads = ff.clip_by_global_norm(self.grads, 1.0)[0], None
        self.params, self.state = self.optimizer.step(self.params, grads, self.state, donate=True)


ENGINES = {"unsharded": Unsharded, "fsdp2": FSDP2, "functional": Functional, "adopt": Adopt}


def step(engine, tokens) -> None:
    engine.passes(tokens)
    engine.update()


def handshakes(engine, tokens, counters) -> dict[str, int]:
    def count() -> int:
        return counters().handshakes

    in_passes = meters.spent(count, functools.partial(engine.passes, tokens))
    return {"passes_handshakes": in_passes, "handshakes": in_passes + meters.spent(count, engine.update)}


def meter(device: torch.device):
    """A row's key, what it counts, and the function that reads it."""
    if is_stand_in(device.type):
        import pretend_cuda

        return "operations", "The device's operations", lambda: pretend_cuda.counts()["kernels"]
    if device.type == "cuda":  # Autograd has a thread of its own there, and kernels this small never hold up the host.
        return "host_ms", "The time to issue the work", lambda: 1e3 * time.perf_counter()
    return "host_ms", "The main thread's CPU time", meters.thread_milliseconds


def main() -> None:
    parser = setting.parser(__doc__, repeats=22)
    parser.add_argument("--blocks", type=setting.positive)
    parser.set_defaults(untuned=True, dtype="float32")
    options = parser.parse_args()
    if options.dtype != "float32":
        parser.error("this step is in float32")
    where = setting.join(options)
    built = {
        name: engine(jobs.llama("narrow", where.device, options.blocks), where.device)
        for name, engine in ENGINES.items()
    }
    tokens = torch.randint(jobs.SIZES["narrow"]["vocab_size"], (1, TOKENS), device=where.device)
    key, what, read = meter(where.device)
    steps = {name: functools.partial(step, engine, tokens) for name, engine in built.items()}
    runs = {name: functools.partial(meters.spent, read, run) for name, run in steps.items()}
    costs = {name: statistics.median(it) for name, it in setting.interleave(runs, options.repeats, WARM_UP).items()}
    losses = {name: engine.loss.item() for name, engine in built.items()}
    wrong = [name for name, loss in losses.items() if not math.isclose(loss, losses["unsharded"], rel_tol=1e-3)]
    rows = [{"engine": name, key: cost} for name, cost in costs.items()]
    for row in rows[1:]:
        row["share"] = (row[key] - costs["unsharded"]) / (costs["fsdp2"] - costs["unsharded"])
        if row["engine"] != "fsdp2":  # The counters cover all models on the same ranks.
            row |= handshakes(built[row["engine"]], tokens, built["functional"].counters)
    where.report(
        "Overheads of a whole step",
        rows,
        f"{what}, on rank 0. Median of {options.repeats}.",
        f"the losses of {', '.join(wrong)} differ from the unsharded model's" if wrong else None,
    )


if __name__ == "__main__":
    main()
