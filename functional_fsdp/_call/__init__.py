"""Binding handles into the model, running it, and closing the call."""
