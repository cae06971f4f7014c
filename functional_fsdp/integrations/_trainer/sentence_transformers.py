"""What the trainers of sentence-transformers need from a sharded Trainer."""

from typing import Any

import torch

from .subclass import Subclass


class ForSentenceTransformers(Subclass):
    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """One call, since rank 0 alone runs the evaluator, and gives each rank its own number of batches."""
        with torch.no_grad(), self._adopter().adopted.call("evaluation"):
            return super().evaluation_loop(*args, **kwargs)
