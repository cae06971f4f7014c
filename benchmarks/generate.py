"""Times greedy `generate` beside the unsharded model, and checks that the tokens are the same.

    torchrun --nproc-per-node 2 benchmarks/generate.py 135m
    python benchmarks/generate.py 1b --simulate 8

An engine that keeps the weights gathers them in its first call, whose traffic is shown and which is not timed.
"""

import copy
import functools
import statistics

import engines
import jobs
import meters
import setting
import simulated
import torch
import torch.distributed as dist

DEFAULT = ["unsharded", "fsdp2-keep", "functional-keep", "adopt-keep"]
PROMPT = 16


def main() -> None:
    parser = setting.parser(__doc__, repeats=5)
    parser.add_argument("size", choices=jobs.SIZES)
    parser.add_argument("--tokens", type=setting.positive, default=64)
    parser.add_argument("--engines", nargs="+", type=engines.checked_name, default=DEFAULT, help=engines.NAMES)
    parser.add_argument("--simulate", type=setting.positive, metavar="RANKS", help="play rank 0 of so many")
    options = parser.parse_args()
    if any(name.startswith("fsdp1") for name in options.engines):
        parser.error("FSDP1 gathers weights for `forward` only, and cannot run `generate`")
    where = setting.join(options, options.simulate)
    model = jobs.llama(options.size, where.device).eval()
    if where.is_simulated:
        simulated.tile(model, options.simulate)
    torch.manual_seed(dist.get_rank())
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT), device=where.device)
    how = {"max_new_tokens": options.tokens, "do_sample": False, "use_cache": True, "eos_token_id": None}
    how["attention_mask"] = torch.ones_like(prompt)
    calls = {}
    for name in dict.fromkeys(["unsharded", *options.engines]):
        engine = engines.build(name, copy.deepcopy(model), where.device, where.dtype)
        calls[name] = functools.partial(engine.generate, prompt, **how)
    del model

    tokens, traffic = {}, {}
    for name, call in calls.items():  # This is also the warm-up.
        traffic[name] = where.traffic(lambda name=name, call=call: tokens.update({name: call()}))
    runs = {name: functools.partial(meters.milliseconds, [call], where.device) for name, call in calls.items()}
    times = setting.interleave(runs, options.repeats, warm_up=0)
    medians = {name: statistics.median(stages[0][0] for stages in times[name]) for name in calls}
    rows = [
        {"engine": name, "time_ms": medians[name], "slowdown": medians[name] / medians["unsharded"]} | traffic[name]
        for name in calls
    ]
    differs = [float(not torch.equal(tokens[name], tokens["unsharded"])) for name in calls]
    on_any_rank = where.mean(torch.tensor(differs, device=where.device)).tolist()
    wrong = [name for name, share in zip(calls, on_any_rank, strict=True) if share]
    where.report(
        f"`generate`, `{options.size}`",
        rows,
        f"{tokens['unsharded'].shape[1] - PROMPT} tokens after a prompt of {PROMPT}. Median of {options.repeats}.",
        f"the tokens of {', '.join(wrong)} differ from the unsharded model's" if wrong else None,
    )


if __name__ == "__main__":
    main()
