"""How the sharded Trainer settles on a batch size."""

import transformers


class BatchSize(transformers.Trainer):
    """The Trainer's methods that look for a batch size that fits."""
