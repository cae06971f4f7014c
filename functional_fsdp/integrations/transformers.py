"""The transformers Trainers, sharded. Import them from here in place of `transformers`."""

import functools
import os
from collections.abc import Callable
from typing import Any, cast

import torch
import transformers
from accelerate.utils import DynamoBackend  # type: ignore[import-untyped]
from torch import Tensor, nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from functional_fsdp._adopt.adopted import Adopted
from functional_fsdp._adopt.adopter import Adopter, adopter_of
from functional_fsdp._adopt.optimizer_state import keep_sharded
from functional_fsdp._adopt.whole import gathered
from functional_fsdp._gather.options import Compile, ComputeDtype, Options, Remat
from functional_fsdp._torch.compiler.compiled_modules import options_of

from ._buffers import BufferSync
from ._options import Adoption, Mesh

__all__ = ["Seq2SeqTrainer", "Trainer"]

# The others page their state, project whole matrices, or step inside the backward pass.
_OPTIMIZERS = tuple(
    "adamw_torch adamw_torch_fused adafactor adagrad rmsprop sgd adamw_torch_8bit adamw_torch_4bit adamw_8bit "
    "adamw_bnb_8bit ademamix_8bit lion_8bit rmsprop_bnb_8bit".split()
)
# The events that all ranks reach together, between steps.
_EVENTS = frozenset(
    "on_train_begin on_train_end on_epoch_begin on_epoch_end on_step_end on_evaluate on_predict on_save".split()
)


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with the model, its gradients and the optimizer's state sharded over all ranks.

    The model is sharded when it is first trained or evaluated, and stays so until `trainer.adopted.release()`.
    Checkpoints have the plain Trainer's files, and a peft model's frozen matrices are not gathered for them,
    apart from its embeddings. `torch_compile`, or a model under `torch.compile`, has the blocks compiled.

    `optim` may be `adamw_torch`, `adamw_torch_fused`, `adafactor`, `adagrad`, `rmsprop`, `sgd`, `adamw_8bit`,
    `adamw_bnb_8bit`, `ademamix_8bit`, `lion_8bit`, `rmsprop_bnb_8bit`, `adamw_torch_8bit` or `adamw_torch_4bit`.

    A callback may use the model on one rank alone in `on_train_begin`, `on_train_end`, `on_epoch_begin`,
    `on_epoch_end`, `on_step_end`, `on_evaluate`, `on_predict` and `on_save`, if no collective follows in that
    event.

    `compute_dtype`, `remat`, `compile`, `keep`, `prefetch`, `same_paths`, `offload` and `check_finite` are as for
    `shard`. Arguments that are not named here are those of `transformers.Trainer`.

    Args:
        mesh: `(replicas, shards)`, or a `DeviceMesh` of all ranks.
    """

    def __init__(
        self,
        *args: Any,
        compute_dtype: ComputeDtype = None,
        remat: Remat = False,
        compile: Compile = False,
        keep: float = 0,
        prefetch: float | None = None,
        same_paths: bool = False,
        offload: bool = False,
        mesh: Mesh = None,
        check_finite: bool = False,
        **kwargs: Any,
    ) -> None:
        self._adoption = Adoption(Options.among(locals()), mesh)
        self._whole_state: dict[str, Tensor] | None = None
        model = args[0] if args else kwargs.get("model")
        if model is not None and hasattr(model, "_orig_mod"):  # Under `torch.compile`, whose options go to the blocks.
            self._adoption = self._adoption.compiling(options_of(model))
            if args:
                args = (model._orig_mod, *args[1:])
            else:
                kwargs["model"] = model._orig_mod
        super().__init__(*args, **kwargs)
        self._adoption = self._adoption.compiling(self._compile_setting())
        self._refuse_model()
        if adopter_of(self._module):
            self._adoption.adopt(self._module, self.args.device)
        self._buffer_sync = BufferSync(self.args.ddp_broadcast_buffers is not False)
        handler: Any = self.callback_handler
        handler.call_event = functools.partial(self._call_event, handler.call_event)

    @property
    def adopted(self) -> Adopted:
        """The model as `functional_fsdp.adopt` returns it. Collective if the model is not sharded yet."""
        adopted: Adopted = self._adopter().adopted
        return adopted

    @property
    def _module(self) -> nn.Module:
        return cast(nn.Module, self.model)

    def _adopter(self) -> Adopter:
        """The model's adopter. It adopts the model if that is still to do, and is then collective."""
        if (adopter := adopter_of(self._module)) is None:
            self._refuse_model()  # `model_init` may have made another.
            adopter = self._adoption.adopt(self._module, self.args.device)
        return adopter

    # ---- Set-up

    def create_accelerator_and_postprocess(self) -> None:
        self._refuse_arguments()
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ValueError("this Trainer shards the model itself. Launch without accelerate's FSDP or DeepSpeed.")
        self.accelerator.prepare_model = functools.partial(self._prepare_model, self.accelerator.prepare_model)

    def _compile_setting(self) -> Compile | None:
        """The `compile` option that `torch_compile` and its relatives, or accelerate's launcher, ask for."""
        if self.args.torch_compile:
            return {"backend": self.args.torch_compile_backend or "inductor", "mode": self.args.torch_compile_mode}
        plugin = self.accelerator.state.dynamo_plugin
        return None if plugin.backend == DynamoBackend.NO else plugin.to_kwargs()

    def _refuse_arguments(self) -> None:
        args = self.args
        reasons = {
            "fsdp": "this Trainer shards the model itself",
            "deepspeed": "this Trainer shards the model itself",
            "parallelism_config": "the model is sharded over all ranks, and in no other way",
            "fp16_full_eval": "shards keep their dtype. Pass the Trainer compute_dtype=torch.float16",
            "bf16_full_eval": "shards keep their dtype. Pass the Trainer compute_dtype=torch.bfloat16",
            "auto_find_batch_size": "the ranks could settle on different sizes",
            "enable_jit_checkpoint": "a signal reaches the ranks at different steps, and they must save together",
        }
        for name, reason in reasons.items():
            if getattr(args, name, None):
                raise ValueError(f"{name} cannot be used: {reason}.")
        if args.optim not in _OPTIMIZERS:
            name = getattr(args.optim, "value", args.optim)
            raise ValueError(f"optim={name!r} cannot update sharded weights. Use one of {', '.join(_OPTIMIZERS)}.")
        if args.n_gpu > 1:
            raise ValueError(f"one process sees {args.n_gpu} GPUs. Start one for each, with torchrun.")

    def _refuse_model(self) -> None:
        model = self._module
        if getattr(model, "hf_quantizer", None) or getattr(model, "is_quantized", False):
            raise ValueError("a quantized model cannot be sharded. Load it in a floating dtype, such as bfloat16.")
        if self.is_model_parallel or len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1:
            raise ValueError("the model is spread over devices already. Load it without a device_map.")
        if hasattr(model, "_orig_mod"):
            raise ValueError("model_init made a model under torch.compile. Return the model, and set torch_compile.")

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Does nothing, since only the model's shards go to the device."""

    def _wrap_model(self, model: nn.Module, *args: object, **kwargs: object) -> nn.Module:
        """Adopts the model, where the plain Trainer would wrap it."""
        self._adopter()
        return model

    def _prepare_model(
        self, prepare: Callable[..., object], model: nn.Module, *args: object, **kwargs: object
    ) -> object:
        """Replaces accelerate's `prepare_model`. Its `evaluation_mode` applies mixed precision, and leaves out DDP."""
        if model is not self.model:
            return prepare(model, *args, **kwargs)
        plugin = self.accelerator.state.dynamo_plugin
        backend = plugin.backend
        plugin.backend = DynamoBackend.NO  # The blocks are compiled, and not the whole.
        try:
            return prepare(model, device_placement=False, evaluation_mode=True)
        finally:
            plugin.backend = backend

    # ---- Steps

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._buffer_sync.before_forward(self._module, leads_to_update=self.accelerator.sync_gradients)
        return super().training_step(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._adopter()
        self._buffer_sync.before_forward(self._module, leads_to_update=False)
        return super().evaluation_loop(*args, **kwargs)

    def _call_event(self, call: Callable[..., object], event: str, /, *args: object, **kwargs: object) -> object:
        """Runs the callbacks of an event in a collective scope, so one may use the model on one rank only."""
        if event in _EVENTS and (adopter := adopter_of(self._module)):
            return adopter.run_collective(f"the callbacks' {event}", call, event, *args, **kwargs)
        return call(event, *args, **kwargs)

    # ---- Checkpoints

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


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, sharded as `Trainer` is. Each rank generates for as long as it needs."""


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
