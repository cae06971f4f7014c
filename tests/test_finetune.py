"""The demo, on a tiny model of its own."""

import os
from unittest import mock

import pytest
import torch
from programs import llama
from ranks import on_ranks, rank, world_size
from reference import assert_same

import functional_fsdp as ff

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


@on_ranks(2)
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


def test_bad_text_is_refused_before_any_model_is_loaded(tmp_path, capsys):
    from examples import finetune

    (tmp_path / "wide.txt").write_text(TEXT, encoding="utf-16")
    for name in ("wide.txt", "absent.txt"):
        with pytest.raises(SystemExit):
            finetune.main(["--text", str(tmp_path / name), "--model", "nothing"])
        assert f"{name} as UTF-8" in capsys.readouterr().err
    assert not torch.distributed.is_initialized()
