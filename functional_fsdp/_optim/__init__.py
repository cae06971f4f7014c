"""Any `torch.optim` class as two pure functions."""
