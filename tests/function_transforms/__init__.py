"""The package `transforms`, which a folder of that name would hide under `PYTHONPATH=tests`."""
