"""Activation checkpointing and compilation."""
