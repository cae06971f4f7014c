"""What `sharded` puts around another library's Trainer, whose constructor may load and prepare several models."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import nn

from functional_fsdp._adopt.adopter import Adopter, adopter_of

from .by_name import is_scattered, is_unread, leaving_weights_unread
from .limits import refuse_model
from .unread import read


class Subclass(transformers.Trainer):
    """It comes between our `Trainer`, which has `_adopter` and `_adopt`, and the class that is being sharded."""

    _adopter: Callable[[], Adopter]
    _adopt: Callable[[nn.Module], Adopter]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with leaving_weights_unread() as quantised:
            super().__init__(*args, **kwargs)
            if isinstance(self.model, nn.Module) and (is_unread(self.model) or is_scattered(self.model)):
                self._adopter()
            for model in filter(is_scattered, quantised):
                self._adopt(model)

    def _before_preparing(self, model: nn.Module, evaluation_mode: bool) -> None:
        """Shards a model that is only run. One that is trained too, such as a discriminator, is left to DDP."""
        if model is self.model or adopter_of(model):
            return
        if evaluation_mode:
            refuse_model(getattr(model, "_orig_mod", model), is_model_parallel=False)
            self._adopt(model)
        else:
            read(model.parameters())
