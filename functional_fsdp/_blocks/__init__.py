"""What goes around a model's blocks: activation checkpointing, and `torch.compile`."""
