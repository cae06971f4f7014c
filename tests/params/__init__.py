"""Params and state dicts."""
