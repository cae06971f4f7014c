"""The parts of the sharded transformers Trainer."""
