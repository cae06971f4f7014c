"""`python -m functional_fsdp check`."""
