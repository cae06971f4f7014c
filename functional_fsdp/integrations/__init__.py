"""Sharded training in frameworks that own the loop. Each module needs its framework, and imports it."""
