"""`whole_weights`: a block in which some ranks use sharded models and tensors, and the others serve their requests."""
