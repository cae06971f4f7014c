"""Optimizers as values."""
