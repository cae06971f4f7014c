"""Compiled blocks. Only `options` may be imported early, since the rest imports the compiler."""
