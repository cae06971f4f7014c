"""Whole programs against their unsharded selves."""
