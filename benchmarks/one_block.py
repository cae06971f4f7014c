"""Times a call that uses one block of a deep model, beside the same call on a model that has only that block.

    torchrun --nproc-per-node 2 benchmarks/one_block.py

A call that pays only for what it uses takes as long in both. Each result is checked against the unsharded model's.
"""

import functools
import statistics

import engines
import jobs
import meters
import setting
import torch
from torch.distributed.fsdp import fully_shard

import functional_fsdp as ff

ENGINES = ["unsharded", "fsdp2", "functional", "adopt"]
TOKENS = 4
WARM_UP = 5  # A first plan has every unit, and forgets those that are not used.


def first_block(model, hidden, positions):
    return model.model.layers[0](hidden, position_embeddings=positions).square().mean()


def calls_of(name: str, blocks: int, where: setting.Setting) -> dict:
    """The call without gradients and the call with them, by whether it has them. Each returns its loss."""
    model = jobs.llama("narrow", where.device, blocks).to(where.dtype)
    hidden = torch.randn(1, TOKENS, model.config.hidden_size, device=where.device, dtype=where.dtype)
    inputs = hidden, model.model.rotary_emb(hidden, torch.arange(TOKENS, device=where.device)[None])
    if name == "functional":
        shard_fn = ff.shard(model, device=where.device)
        params, method = shard_fn.init(donate=True), shard_fn.method(first_block)
        forward, grad = functools.partial(method, params, *inputs), ff.value_and_grad(method)
        return {False: torch.no_grad()(forward), True: lambda: grad(params, *inputs)[0]}
    if name == "adopt":
        ff.adopt(model, device=where.device)
    elif name == "fsdp2":
        for block in model.model.layers:
            fully_shard(block, mesh=engines.mesh(where.device, False))
    used = list(model.model.layers[0].parameters())

    def differentiated():
        (loss := first_block(model, *inputs)).backward()
        for weight in used:
            weight.grad = None
        return loss

    return {False: torch.no_grad()(functools.partial(first_block, model, *inputs)), True: differentiated}


def main() -> None:
    parser = setting.parser(__doc__, repeats=31)
    parser.add_argument("--blocks", type=setting.positive, default=60)
    parser.set_defaults(device="cpu")
    options = parser.parse_args()
    if options.device != "cpu":
        parser.error("this measures one thread, and on a GPU autograd has another")
    where = setting.join(options)
    depths = {"alone_ms": 1, "among_ms": options.blocks}
    calls = {
        (name, with_gradients, key): call
        for name in ENGINES
        for key, blocks in depths.items()
        for with_gradients, call in calls_of(name, blocks, where).items()
    }
    runs = {case: functools.partial(meters.spent, meters.thread_milliseconds, call) for case, call in calls.items()}
    times = setting.interleave(runs, options.repeats, WARM_UP)
    losses = {case: call().detach() for case, call in calls.items()}
    wrong = sorted({case[0] for case, loss in losses.items() if not loss.allclose(losses["unsharded", *case[1:]])})
    rows = []
    for with_gradients in False, True:
        for name in ENGINES:
            row = {key: statistics.median(times[name, with_gradients, key]) for key in depths}
            row["growth"] = row["among_ms"] / row["alone_ms"]
            rows.append({"engine": name, "with_gradients": with_gradients} | row)
    where.report(
        f"A call that uses one block of {options.blocks}",
        rows,
        f"The main thread's CPU time on rank 0, by the size of the model. Median of {options.repeats}.",
        f"the results of {', '.join(wrong)} differ from the unsharded model's" if wrong else None,
    )


if __name__ == "__main__":
    main()
