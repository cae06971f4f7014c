"""Runs a model's blocks as compiled code, on plain gathered weights.

`block.py` is the entry. Only `options.py` may be imported early, since the rest imports the compiler.
"""
