"""What a running `grad` or `jit` learns of the calls that are made under it."""
