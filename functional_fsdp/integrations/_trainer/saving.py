"""How the sharded Trainer saves and resumes."""

import os
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from functional_fsdp._adopt.adopter import adopter_of
from functional_fsdp._adopt.optimizer_state import keep_sharded
from functional_fsdp._adopt.whole import gathered


class Saving(transformers.Trainer):
    """The Trainer's methods that write and read checkpoints."""

    _whole_state: dict[str, Tensor] | None = None

    @property
    def _module(self) -> nn.Module:
        return cast(nn.Module, self.model)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Collective: call it on all ranks."""
        if (adopter := adopter_of(self._module)) is None:
            return super().save_model(output_dir, _internal_call)
        adopter.serve()
        state = self._module.state_dict()
        whole = gathered({name: state[name] for name in _names_to_save(self._module, state)}, self.args.should_save)
        self._whole_state = None if whole is None else state | whole
        try:  # PEFT runs a prompt encoder to save it, on the saving rank alone.
            adopter.run_collective("save_model", super().save_model, output_dir, _internal_call=True)
        finally:
            self._whole_state = None
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        return None

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        super()._save(output_dir, self._whole_state if state_dict is None else state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer, scheduler = self._optimizer_and_scheduler()
        if (whole := gathered(optimizer.state_dict(), self.args.should_save)) is not None:
            torch.save(whole, os.path.join(output_dir, OPTIMIZER_NAME))
            torch.save(scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The plain Trainer would put the whole state on each device. Here a rank reads only its own rows."""
        paths = [os.path.join(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if checkpoint is None or not all(map(os.path.isfile, paths)):
            return super()._load_optimizer_and_scheduler(checkpoint)
        optimizer, scheduler = self._optimizer_and_scheduler()
        keep_sharded(getattr(optimizer, "optimizer", optimizer))
        optimizer.load_state_dict(torch.load(paths[0], "cpu", weights_only=True, mmap=True))
        scheduler.load_state_dict(torch.load(paths[1], weights_only=True))
        return None

    def _optimizer_and_scheduler(self) -> tuple[Any, Any]:
        return self.optimizer, self.lr_scheduler


def _names_to_save(model: Any, state: dict[str, Tensor]) -> list[str]:
    """The keys to gather for a save. PEFT drops the base model's frozen matrices, except perhaps its embeddings."""
    if not getattr(model, "peft_config", None) or not hasattr(model, "get_input_embeddings"):
        return list(state)
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    embeddings = {id(weight) for layer in layers for weight in layer.parameters()}
    dropped = {
        name
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight.ndim > 1 and not weight.requires_grad and id(weight) not in embeddings
        if model.peft_config.keys().isdisjoint(name.split("."))
    }
    return [name for name in state if name not in dropped]
