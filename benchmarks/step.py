"""Times a training step of an unmodified Llama beside FSDP2 and the unsharded model, interleaved in one run.

    torchrun --nproc-per-node 2 benchmarks/step.py 135m 128

Shards are fp32. Compute is bf16 on GPUs and fp32 on CPUs. Ranks may outnumber GPUs, and then share them over sockets.
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
from jobs import ENGINES, SIZES, llama
from meters import loopback_bytes, peak_bytes

CHECKED = "model.layers.1.mlp.up_proj.weight"
WARM_UP = 2


def join() -> torch.device:
    if not (gpus := torch.cuda.device_count()):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:  # NCCL shares a GPU only between ranks of different hosts.
        os.environ |= {"NCCL_HOSTID": f"host{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus))
    dist.init_process_group("nccl", device_id=device)
    return device


def time_once(engine, tokens) -> tuple[float, float]:
    """Milliseconds for forward and backward, and for the whole step."""
    marks = []
    dist.barrier()
    for stage in (lambda: None, lambda: engine.backward(tokens), engine.update):
        stage()
        if tokens.is_cuda:
            torch.cuda.synchronize()
        marks.append(1e3 * time.perf_counter())
    engine.clear()
    return marks[1] - marks[0], marks[2] - marks[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("tokens", type=int, help="per rank")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    options = parser.parse_args()
    device = join()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    engines = {name: ENGINES[name](llama(options.size, device), device, dtype) for name in options.engines}
    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(SIZES[options.size]["vocab_size"], (1, options.tokens), device=device)

    gradients = {}
    for name, engine in engines.items():
        engine.backward(tokens)
        gradients[name] = engine.gradient(CHECKED)
        engine.clear()
    rounds = [{name: time_once(it, tokens) for name, it in engines.items()} for _ in range(WARM_UP + options.repeats)]
    times = {name: [statistics.median(one[name][at] for one in rounds[WARM_UP:]) for at in (0, 1)] for name in engines}
    peers = [times[name] for name in engines if name.startswith("fsdp2")] or list(times.values())
    best, reference = [min(column) for column in zip(*peers, strict=True)], next(iter(gradients.values()))

    lines = [
        f"{options.size}, {options.tokens} tokens, {dist.get_world_size()} real {dist.get_backend()} ranks, {dtype}, "
        f"torch {torch.__version__}, median of {options.repeats}. Speed is relative to the best FSDP2.",
        f"{'':15} fwd+bwd ms  speed   step ms  speed  peak MiB  sent MiB  grad error",
    ]
    for name, engine in engines.items():

        def once(engine=engine):
            engine.backward(tokens)
            engine.clear()

        peak, sent = peak_bytes(once, device) / 2**20, loopback_bytes(once) / 2**20
        error = (gradients[name] - reference).norm() / reference.norm()
        (passes, step), (best_passes, best_step) = times[name], best
        lines.append(
            f"{name:15}{passes:11.1f}{best_passes / passes:7.2f}{step:10.1f}{best_step / step:7.2f}"
            f"{peak:10.1f}{sent:10.1f}{error:12.1e}"
        )
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
