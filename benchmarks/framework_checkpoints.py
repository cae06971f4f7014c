"""Each rank's peak memory while a framework starts, trains, saves and resumes, with either kind of checkpoint.

    python benchmarks/framework_checkpoints.py [trainer | accelerate | lightning | fabric ...] [--ranks 2] [--size 65m]

A run that saves and a run that resumes each get fresh CPU processes. Memory is the resident set, above what it was
after the imports, which needs Linux. The model is built on `meta`, unless `--whole-start` makes it whole first.
"""

import argparse
import ctypes
import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import functional_fsdp as ff

MB, STEPS, TOKENS = 10**6, 2, 16
SIZES = {
    "65m": dict(hidden_size=512, intermediate_size=1792, num_hidden_layers=16, vocab_size=4096),
    "tiny": dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, vocab_size=512),
}
ROWS = [{"input_ids": row, "labels": row} for row in torch.arange(64 * TOKENS).view(64, TOKENS) % 512]


class Meter:
    """The peak of each stretch between two marks."""

    def __init__(self):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Freed memory that is still resident would hide a part of the first peak.
        self.peaks, self._base = {}, self._resident("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")

    def mark(self, stretch):
        self.peaks[stretch] = max(self.peaks.get(stretch, 0), self._resident("VmHWM") - self._base)
        Path("/proc/self/clear_refs").write_text("5")

    @staticmethod
    def _resident(field):
        (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
        return int(line.split()[1]) * 1024


def llama(size, device):
    with torch.device(device):
        return LlamaForCausalLM(LlamaConfig(**SIZES[size], num_attention_heads=8, use_cache=False))


def built(options):
    model = llama(options.size, "cpu" if options.whole_start else "meta")
    if not options.whole_start:
        ff.adopt(model, seed=0, device="cpu")
    return model


def train(model, optimizer, backward):
    for row in ROWS[:STEPS]:
        backward(model(**{name: tokens[None] for name, tokens in row.items()}).loss)
        optimizer.step()
        optimizer.zero_grad()


def trainer(options, folder, resumes):
    from transformers import TrainerCallback, TrainingArguments

    from functional_fsdp.integrations.transformers import Trainer

    class Marks(TrainerCallback):
        def on_train_begin(self, *_, **__):
            meter.mark("resume" if resumes else "start")

        def on_step_end(self, *_, **__):
            meter.mark("training")

        def on_save(self, *_, **__):
            meter.mark("save")

    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
    steps = {"max_steps": STEPS + resumes, "save_steps": STEPS, "per_device_train_batch_size": 1}
    arguments = TrainingArguments(str(folder), **quiet, **steps, save_strategy="no" if resumes else "steps")
    meter = Meter()
    run = Trainer(
        built(options), arguments, train_dataset=ROWS, callbacks=[Marks()], sharded_checkpoints=options.sharded
    )
    run.train(resume_from_checkpoint=resumes)
    return meter.peaks


def accelerate(options, folder, resumes):
    from functional_fsdp.integrations.accelerate import Accelerator

    run = Accelerator(cpu=True, sharded_checkpoints=options.sharded)
    meter = Meter()
    model = built(options)
    model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
    if resumes:
        run.load_state(folder / "last")
    meter.mark("resume" if resumes else "start")
    train(model, optimizer, run.backward)
    meter.mark("training")
    if not resumes:
        run.save_state(folder / "last")
        meter.mark("save")
    return meter.peaks


def lightning(options, folder, resumes):
    import lightning.pytorch as pl

    from functional_fsdp.integrations.lightning import FunctionalFSDPStrategy

    class Module(pl.LightningModule):
        def configure_model(self):
            self.net = llama(options.size, "cpu" if options.whole_start else "meta")
            if not options.whole_start:
                ff.adopt(self, seed=0, device=self.device)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

        def on_train_start(self):
            meter.mark("resume" if resumes else "start")

        def training_step(self, batch, index):
            return self.net(**batch).loss

        def on_train_end(self):
            meter.mark("training")
            if not resumes:
                self.trainer.save_checkpoint(folder / "last.ckpt")
                meter.mark("save")

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    strategy = FunctionalFSDPStrategy(sharded_checkpoints=options.sharded)
    run = pl.Trainer(accelerator="cpu", devices=options.ranks, strategy=strategy, max_steps=STEPS + resumes, **quiet)
    meter = Meter()
    run.fit(Module(), torch.utils.data.DataLoader(ROWS), ckpt_path=folder / "last.ckpt" if resumes else None)
    meter.mark("end")  # A module that did not adopt itself is made whole again.
    return meter.peaks


def fabric(options, folder, resumes):
    from lightning.fabric import Fabric

    from functional_fsdp.integrations.fabric import FunctionalFSDPStrategy

    strategy = FunctionalFSDPStrategy(sharded_checkpoints=options.sharded)
    run = Fabric(accelerator="cpu", strategy=strategy, devices=options.ranks)
    run.launch()
    meter = Meter()
    model = built(options)
    model, optimizer = run.setup(model, torch.optim.AdamW(model.parameters(), fused=True), move_to_device=False)
    state = {"model": model, "optimizer": optimizer}
    if resumes:
        run.load(folder / "last.ckpt", state)
    meter.mark("resume" if resumes else "start")
    train(model, optimizer, run.backward)
    meter.mark("training")
    if not resumes:
        run.save(folder / "last.ckpt", state)
        meter.mark("save")
    return meter.peaks


FRAMEWORKS = {run.__name__: run for run in (trainer, accelerate, lightning, fabric)}


def worst_peaks(name, options, sharded):
    """Of any rank, in a run that saves and then one that resumes."""
    with tempfile.TemporaryDirectory() as folder:
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={options.ranks}"]
        launch += [__file__, name, f"--ranks={options.ranks}", f"--size={options.size}", f"--worker={folder}"]
        launch += ["--sharded"] * sharded + ["--whole-start"] * options.whole_start
        peaks = {}
        for flags in ([], ["--resumes"]):
            done = subprocess.run(launch + flags, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(done.stderr)
            ranks = [json.loads(file.read_text()) for file in Path(folder).glob("peaks-*.json")]
            peaks = {stretch: max(rank[stretch] for rank in ranks) for stretch in ranks[0]} | peaks
    return peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frameworks", nargs="*", help=f"of {', '.join(FRAMEWORKS)}; all by default")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--size", choices=SIZES, default="65m")
    parser.add_argument("--whole-start", action="store_true", help="let the framework shard a whole model")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--sharded", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--resumes", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.frameworks) - set(FRAMEWORKS):
        parser.error(f"choose among {', '.join(FRAMEWORKS)}, not {', '.join(unknown)}")
    if options.worker:
        peaks = FRAMEWORKS[options.frameworks[0]](options, options.worker, options.resumes)
        (options.worker / f"peaks-{os.environ['RANK']}.json").write_text(json.dumps(peaks))
        if dist.is_initialized():
            dist.barrier()
        return
    sizes = [weight.nbytes for weight in llama(options.size, "meta").parameters()]
    print(f"{sum(sizes) / MB:.0f} MB of weights, the largest {max(sizes) / MB:.1f} MB, AdamW, {options.ranks} ranks")
    stretches = ("training", "start", "save", "resume", "end")
    print(f"{'peak MB of any rank':20}", *(f"{stretch:>9}" for stretch in stretches))
    for name in options.frameworks or FRAMEWORKS:
        for kind in ("sharded", "whole"):
            peaks = worst_peaks(name, options, kind == "sharded")
            print(f"{f'{name}, {kind}':20}", *(f"{peaks[it] / MB:9.0f}" for it in stretches if it in peaks), flush=True)


if __name__ == "__main__":
    main()
