"""`auto_find_batch_size`: one rank's lack of memory leads where all ranks' leads the plain Trainer under DDP."""

import gc
import weakref

import pytest
import torch
import transformers

from functional_fsdp.integrations.transformers import Trainer
from tests.harness.ranks import EXHAUSTIVE, on_ranks, rank

from .test_trainer import assert_alike, launched, llama, trainer_for
from .test_trainer_quantised import wide

MOVES_ITS_TENSORS = True
FITS = 2  # From 4, accelerate tries 3 and then 2.
SEARCH = {"auto_find_batch_size": True, "per_device_train_batch_size": 4, "max_steps": 2}


def run_out():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def cramped(cls, place, ranks, from_step=0):
    """A Trainer that runs out of memory in this place on these ranks, with a batch that is too large."""

    class Cramped(cls):
        def check(self, here):
            is_due = self._train_batch_size > FITS and self.state.global_step >= from_step
            if here == place and rank() in ranks and is_due:
                run_out()

        def _prepare_inputs(self, inputs):
            self.check("inputs")
            return super()._prepare_inputs(inputs)

        def compute_loss(self, model, inputs, **kwargs):
            def in_block(block, _, output):
                self.activations.append(weakref.ref(output))
                self.check("forward")
                if output.requires_grad:
                    output.register_hook(lambda _: self.check("backward"))

            with self.model.model.layers[0].register_forward_hook(in_block):
                loss = super().compute_loss(model, inputs, **kwargs)
            self.check("loss")
            self.accelerator.gather(torch.ones(1, device=self.args.device))  # As for a metric.
            return loss

        def _inner_training_loop(self, *args, **kwargs):
            gc.collect()
            assert not any(activation() is not None for activation in self.activations)
            return super()._inner_training_loop(*args, **kwargs)

        activations = []  # noqa: RUF012

    return Cramped


@pytest.mark.sample(cpu=1, cuda=1)
@pytest.mark.parametrize("where", ["loss", "forward", "backward", *["inputs"] * EXHAUSTIVE])
@pytest.mark.parametrize("ranks", [(1,), *[(0,), (0, 1)] * EXHAUSTIVE])
@on_ranks(2)
def test_all_ranks_retry_and_keep_their_finished_steps(where, ranks, tmp_path):
    with launched():
        plain = trainer_for(cramped(transformers.Trainer, "inputs", (0, 1), 1), llama(), tmp_path, **SEARCH)
        ours = trainer_for(cramped(Trainer, where, ranks, 1), llama(), tmp_path, **SEARCH)
        plain.train(), ours.train()
    assert ours.state.train_batch_size == plain.state.train_batch_size == FITS
    assert_alike(ours, plain)


@pytest.mark.skipif(not EXHAUSTIVE, reason="one more case")
@on_ranks(2, device="cuda")
def test_the_loss_scaler_starts_again_after_it_has_unscaled(tmp_path):
    class Short(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if rank() == 1 and state.train_batch_size > FITS:
                run_out()

    with launched():
        plain = trainer_for(transformers.Trainer, llama(), tmp_path, max_steps=2, fp16=True)
        ours = trainer_for(Trainer, llama(), tmp_path, {"callbacks": [Short()]}, fp16=True, **SEARCH)
        plain.train(), ours.train()
        assert ours.accelerator.scaler.state_dict() == plain.accelerator.scaler.state_dict()
    assert_alike(ours, plain, 1e-2)


class Tripping(torch.optim.AdamW):
    """Stops between two weights."""

    def step(self, closure=None):
        if self.trips():
            for weight in self.param_groups[0]["params"][3:]:
                weight.grad = None
        super().step()
        if self.trips():
            run_out()


@pytest.mark.slow
@pytest.mark.parametrize("has_trained", [True, *[False] * EXHAUSTIVE])
@on_ranks(2, device="cpu")
def test_half_a_step_on_one_rank_is_undone(has_trained, tmp_path):
    trainers = []
    with launched():
        for cls, options in ((Trainer, SEARCH), (transformers.Trainer, {"max_steps": 2})):
            optimizer = Tripping((model := llama()).parameters(), lr=0.01, eps=1e-4)
            optimizer.trips = lambda: False
            extra = {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))}
            trainers.append(it := trainer_for(cls, model, tmp_path, extra, **options))
            if has_trained:
                size, it._train_batch_size = it._train_batch_size, FITS
                it.train()
                it._train_batch_size = size
            optimizer.trips = lambda it=it: rank() == 1 and it._train_batch_size > FITS and it.state.global_step == 1
            it.train()
    assert_alike(*trainers)


@pytest.mark.slow
@pytest.mark.parametrize("function", ["cat", *["randn", "zeros_like"] * EXHAUSTIVE])
@on_ranks(2, device="cpu")
def test_no_memory_inside_an_8_bit_step(function, tmp_path):
    """For the buffers of a step on whole tensors, for a trial step, and for the state."""
    options = {"optim": "adamw_8bit", "max_grad_norm": 0, "gradient_accumulation_steps": 1}

    class Short(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if rank() == 1 and state.train_batch_size > FITS:
                patch.setattr(torch, function, lambda *_, **__: run_out())

        def on_train_begin(self, *_, **__):
            patch.undo()

    with launched(), pytest.MonkeyPatch.context() as patch:
        plain = trainer_for(transformers.Trainer, wide(), tmp_path, max_steps=2, **options)
        ours = trainer_for(Trainer, wide(), tmp_path, {"callbacks": [Short()]}, **SEARCH | options)
        original = ours._clean_up
        ours._clean_up = lambda progress: (patch.undo(), original(progress))
        plain.train(), ours.train()
    assert ours.state.train_batch_size == FITS
    assert_alike(ours, plain)


@pytest.mark.slow
@pytest.mark.parametrize("is_sharded", [True, *[False] * EXHAUSTIVE])
@on_ranks(2, device="cpu")
def test_checkpoints_evaluation_and_errors_during_a_search(is_sharded, tmp_path):
    extra = {"sharded_checkpoints": is_sharded}
    options = SEARCH | {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    with launched():
        first, resumed = (
            trainer_for(cls, llama(), tmp_path, extra, **options) for cls in (cramped(Trainer, "inputs", [0]), Trainer)
        )
        first.train()
        resumed.train(str(tmp_path / "checkpoint-1"))
        assert_alike(resumed, first)
        hopeless = trainer_for(Trainer, llama(), tmp_path, **SEARCH)
        hopeless.model.lm_head.register_forward_hook(lambda *_: run_out() if rank() else None)
        with pytest.raises(RuntimeError, match="No executable batch size"):
            hopeless.train()
        with pytest.raises(ValueError, match="same_paths"):
            trainer_for(Trainer, llama(), tmp_path, {"same_paths": True}, **SEARCH).train()
