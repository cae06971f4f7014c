"""A weight inside a call, with mixed precision and tensor parallelism."""
