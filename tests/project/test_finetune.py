"""The demo, on a tiny model of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import functional_fsdp as ff
from tests.harness.programs import llama
from tests.harness.ranks import ONLY_CUDA, on_ranks, rank, shared_pool, world_size
from tests.harness.reference import assert_same

TEXT = " ".join(f"w{number * number % 29} w{number % 7} café" for number in range(300))


def prepare(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["?", *sorted(set(TEXT.split()))])}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    model = llama()
    model.save_pretrained(folder / "base")  # Only rank 0 writes.
    if rank() == 0:
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "base")
        (folder / "my text.txt").write_text(TEXT, encoding="utf-8-sig")
    ff.all_sum(0)


@on_ranks(2, device="cpu")
def test_it_learns_exports_and_resumes_to_the_same_weights(tmp_path):
    from transformers import AutoModelForCausalLM

    from examples import finetune

    def run(out):
        paths = ["--model", tmp_path / "base", "--text", tmp_path / "my text.txt", "--out", tmp_path / out]
        with mock.patch.dict(os.environ, RANK=str(rank()), WORLD_SIZE=str(world_size())):
            losses = finetune.main([*map(str, paths), *"--steps 6 --length 16 --save-every 2 --lr 0.02".split()])
        ff.all_sum(0)
        return losses, AutoModelForCausalLM.from_pretrained(tmp_path / out / "model").state_dict()

    def interrupted(grads, limit, clip=ff.clip_by_global_norm, steps=iter(range(9))):  # noqa: B008
        if next(steps) == 3:
            raise InterruptedError
        return clip(grads, limit)

    prepare(tmp_path)
    (before, after), unbroken = run("unbroken")
    assert after < before
    with mock.patch.object(ff, "clip_by_global_norm", interrupted), pytest.raises(InterruptedError):
        run("broken")
    with mock.patch.object(ff, "clip_by_global_norm", wraps=ff.clip_by_global_norm) as clip:
        assert_same(run("broken")[1], unbroken, 0)
    assert clip.call_count == 4


@pytest.mark.slow
def test_the_script_prints_its_own_lines_once_and_nothing_else(tmp_path):
    shared_pool(2).run(prepare, folder=tmp_path)
    script = Path(__file__).parents[2] / "examples/finetune.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    options = ["--model", "base", "--text", "my text.txt", *"--steps 2 --length 16 --dtype bfloat16".split()]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([*torchrun, script, *options], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.findall(r"^step (\d) of 2: loss", done.stdout, re.MULTILINE) == ["1", "2"]


def loss_after(folder, options):
    from examples import finetune

    paths = "--model", folder / "base", "--text", folder / "my text.txt", "--out", folder / "out"
    # A script has the CPU as its default device.
    with mock.patch.dict(os.environ, RANK=str(rank()), WORLD_SIZE=str(world_size())), torch.device("cpu"):
        _, after = finetune.main([*map(str, paths), *f"--steps 3 --length 16 --lr 0.02 {options}".split()])
    return after


@pytest.mark.parametrize("device", ONLY_CUDA)
def test_cuda_gives_the_cpus_loss_in_float32_and_is_near_it_by_default(device, tmp_path):
    shared_pool(2).run(prepare, folder=tmp_path)
    expected = shared_pool(2).run(loss_after, folder=tmp_path, options="")[0]
    exact = shared_pool(2, device).run(loss_after, folder=tmp_path, options="--dtype float32")[0]
    rounded = shared_pool(2, device).run(loss_after, folder=tmp_path, options="")[0]
    assert exact == pytest.approx(expected, rel=1e-4)
    assert rounded == pytest.approx(expected, rel=0.03) and rounded != exact


def test_bad_text_is_refused_before_any_model_is_loaded(tmp_path, capsys):
    from examples import finetune

    (tmp_path / "wide.txt").write_text(TEXT, encoding="utf-16")
    for name in ("wide.txt", "absent.txt"):
        with pytest.raises(SystemExit):
            finetune.main(["--text", str(tmp_path / name), "--model", "nothing"])
        assert f"{name} as UTF-8" in capsys.readouterr().err
    assert not torch.distributed.is_initialized()
