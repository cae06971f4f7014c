"""Predicts each rank's memory and traffic for Llama-3-70B and 405B. It needs no GPU and no weights.

python examples/explain.py
"""

import contextlib
import io

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import functional_fsdp as ff

SHAPES = {
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "405B": {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126, "num_attention_heads": 128},
}


def table(sizes, meshes):
    for size in sizes:
        with torch.device("meta"):
            model = LlamaForCausalLM(LlamaConfig(**SHAPES[size], num_key_value_heads=8, vocab_size=128256))
        for ranks in meshes:
            with contextlib.redirect_stdout(io.StringIO()):  # It prints a longer report.
                found = ff.explain(model, ranks=ranks, compute_dtype=torch.bfloat16)
            figures = found.memory - found.window, found.window, found.memory, found.sent, found.between_hosts
            mesh = f"{ranks:,}" if isinstance(ranks, int) else f"{ranks[0]} x {ranks[1]}"
            yield f"| {size} | {mesh} | {' | '.join(f'{nbytes / 2**30:,.1f}' for nbytes in figures)} |"


if __name__ == "__main__":
    print("| Model | Ranks | State | Window | Memory | Sent | Between hosts |\n" + "| --- " * 7 + "|")
    for row in table(SHAPES, [64, 256, 1024, 4096, (16, 256)]):
        print(row, flush=True)
