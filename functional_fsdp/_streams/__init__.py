"""Work on CUDA streams other than the current one: a call's own, and those that copy to and from the host."""
