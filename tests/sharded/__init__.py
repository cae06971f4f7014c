"""The sharded tensor between calls."""
