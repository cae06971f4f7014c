"""A weight inside a call: handles, and mixed precision."""
