"""Optimizer steps that an adopted model takes on plain tensors, in place of those on sharded ones."""
