"""`python -m functional_fsdp check`, which tries the library on the ranks that it is started on."""
