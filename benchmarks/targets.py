"""The project's targets, and how the results stand against each."""

import dataclasses
import math
import textwrap
from collections.abc import Callable

import tables


@dataclasses.dataclass
class Target:
    jobs: str
    what: str
    ratio: Callable[..., float]  # Of the jobs' results.
    at_least: float | None = None
    at_most: float | None = None


def least(result: dict, family: str, key: str, *options: str) -> float:
    """The best of a family's engines. Of the options that change what is compared, they have just those given."""

    def fits(words: list[str]) -> bool:
        return words[0] == family and set(words) & {"keep", "hybrid", "same_paths", "offload"} == set(options)

    return min(row[key] for row in result["rows"] if fits(row["engine"].split("-")))


def speed(result: dict) -> float:
    return least(result, "fsdp2", "step_ms") / least(result, "functional", "step_ms")


def hybrid_speed(result: dict) -> float:
    return least(result, "fsdp2", "step_ms", "hybrid") / least(result, "functional", "step_ms", "hybrid")


def kept_speed(*theirs: str) -> Callable[[dict], float]:
    return lambda result: least(result, "fsdp2", "step_ms", *theirs) / least(result, "functional", "step_ms", "keep")


def share(key: str, family: str, *options: str) -> Callable[[dict], float]:
    return lambda result: least(result, "functional", key, *options) / least(result, family, key, *options)


def excess(result: dict, family: str, key: str) -> float:
    return least(result, family, key) - least(result, "unsharded", key)


def per_block(result: dict) -> float:
    return least(result, "functional", "block_ms")


def excess_share(key: str) -> Callable[[dict], float]:
    return lambda result: quotient(excess(result, "functional", key), excess(result, "fsdp2", key))


def quotient(ours: float, theirs: float) -> float:
    """Noise can make an excess negative, and then a share of it means nothing."""
    return ours / theirs if theirs > 0 else math.nan


def slowdown(result: dict) -> float:
    return least(result, "functional", "time_ms", "keep") / least(result, "unsharded", "time_ms")


def on_either(prefix: str) -> list[Target]:
    link, few, many, generate = (prefix + name for name in ("link", "host-12", "host-120", "generate"))
    return [
        Target(link, SPEED, speed, at_least=1.3),
        Target(link, f"{SPEED}, when we keep the blocks", kept_speed(), at_least=1.8),
        Target(link, f"{SPEED}, when both keep the blocks", kept_speed("keep"), at_least=1),
        *(Target(job, HOST_EXCESS, excess_share("passes_host_ms"), at_most=0.5) for job in (few, many)),
        Target(f"{few} {many}", FLAT, lambda few, many: quotient(per_block(many), per_block(few)), at_most=1.2),
        Target(generate, "Time, over the unsharded model's", slowdown, at_most=1.3),
    ]


SPEED = "Speed, over FSDP2's"
EXCESS = "Time above unsharded, over FSDP2's"
HOST_EXCESS = "Host time above unsharded, over FSDP2's"
FLAT = "Host time above unsharded per block, 120 blocks over 12"
TARGETS = [
    Target("135m", SPEED, speed, at_least=2),
    Target("tiny", SPEED, speed, at_least=1.5),
    *on_either(""),
    Target("two-hosts", "Bytes between hosts, over FSDP2's", share("between_hosts", "fsdp2"), at_most=1),
    Target("two-hosts", "The same, both hybrid", share("between_hosts", "fsdp2", "hybrid"), at_most=1),
    Target("two-hosts", SPEED, speed, at_least=1),
    Target("two-hosts", "The same, both hybrid", hybrid_speed, at_least=1),
    Target("gpu-8b-8192", EXCESS, excess_share("passes_ms"), at_most=1 / 3),
    Target("gpu-8b-8192-compiled", EXCESS, excess_share("passes_ms"), at_most=1 / 3),
    Target("gpu-8b-2048", SPEED, speed, at_least=1.4),
    Target("gpu-8b-2048", "Peak memory, over FSDP1's", share("peak", "fsdp1"), at_most=1),
    Target("gpu-135m", SPEED, speed, at_least=1.4),
    Target("gpu-135m-graph", EXCESS, excess_share("step_ms"), at_most=0.5),
    *(Target(f"gpu-nccl-{size}-{ranks}", SPEED, speed, at_least=1.2) for size in ("135m", "1b") for ranks in (2, 4)),
    *on_either("gpu-"),
]


def compare(results: dict[str, dict]) -> list[dict]:
    verdicts = []
    for target in TARGETS:
        jobs, ratio, verdict = target.jobs.split(), None, "not run"
        if all(job in results for job in jobs):
            ratio = target.ratio(*map(results.get, jobs))
            is_met = ratio >= target.at_least if target.at_least else ratio <= target.at_most
            ratio, verdict = (None, "too noisy") if math.isnan(ratio) else (ratio, "met" if is_met else "missed")
        bound = f"at least {target.at_least:.3g}" if target.at_least else f"at most {target.at_most:.3g}"
        verdicts.append({"jobs": jobs, "what": target.what, "target": bound, "ratio": ratio, "verdict": verdict})
    return verdicts


def markdown(verdicts: list[dict]) -> str:
    rows = [
        [
            ", ".join(f"`{job}`" for job in row["jobs"]),
            row["what"],
            row["target"],
            "" if row["ratio"] is None else f"{row['ratio']:.2f}",
            row["verdict"],
        ]
        for row in verdicts
        if row["verdict"] != "not run"
    ]
    absent = [f"`{row['jobs'][0]}`" for row in verdicts if row["verdict"] == "not run" and len(row["jobs"]) == 1]
    rest = textwrap.fill(f"Not run: {', '.join(dict.fromkeys(absent))}.", 120, break_on_hyphens=False)
    table = tables.table(["Job", "Ours", "Target", "Measured", "Verdict"], rows)
    return f"### Targets\n\n{table}\n" + (f"\n{rest}\n" if absent else "")
