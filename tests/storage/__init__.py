"""Checkpoints, sources of weights, and exports."""
