"""The chart of the benchmarks page: a panel of step times for each of up to three jobs."""

import textwrap
from pathlib import Path

import matplotlib
import tables
from matplotlib.figure import Figure

MOST_PANELS = 3  # The first that have results are drawn.
PANELS = {
    "gpu-8b-8192": "Llama-3-8B's blocks, 8,192 tokens",
    "gpu-8b-2048": "Llama-3-8B's blocks, 2,048 tokens",
    "gpu-135m": "135M Llama, 512 tokens",
    "135m": "135M Llama, 128 tokens",
    "tiny": "Tiny Llama, 16 tokens",
    "link": "6M Llama, slow link",
}
# A bar is the fastest of its engines.
BARS = {
    "Unsharded": ("#c9ccd1", {"unsharded"}),
    "functional_fsdp": ("#1f6feb", {"functional"}),
    "FSDP1": ("#8b929b", {"fsdp1", "fsdp1-prefetch"}),
    "FSDP2": ("#8b929b", {"fsdp2", "fsdp2-prefetch"}),
}
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9}  # Text stays text, and a redraw is the same file.


def panels(results: dict[str, dict]) -> list[str]:
    return [name for name in PANELS if name in results][:MOST_PANELS]


def draw(results: dict[str, dict], files: list[Path]) -> None:
    if not (shown := panels(results)):
        return
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(1.2 + 2.6 * len(shown), 2.5), layout="constrained")
        figure.suptitle("Time of a training step", x=0.01, ha="left", fontsize=10, fontweight="bold")
        for axes, name in zip(figure.subplots(1, len(shown), sharey=True, squeeze=False)[0], shown, strict=True):
            rows = results[name]["rows"]
            times = [min(row["step_ms"] for row in rows if row["engine"] in names) for _, names in BARS.values()]
            bars = axes.barh(list(BARS), times, height=0.7, color=[color for color, _ in BARS.values()])
            axes.bar_label(bars, [tables.in_ms(time) for time in times], padding=3)
            axes.set(xlim=(0, 1.4 * max(times)), ylim=(len(BARS) - 0.5, -0.5), xticks=[])
            axes.set_title(PANELS[name], loc="left", fontsize=9)
            axes.set_xlabel(textwrap.fill(results[name]["setting"], 42), loc="left", fontsize=7, color="#57606a")
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        for file in files:
            figure.savefig(file, dpi=130, metadata={"Date": None} if file.suffix == ".svg" else None)
