"""The parts of the sharded Accelerator."""
