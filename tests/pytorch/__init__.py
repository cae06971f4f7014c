"""PyTorch's private calls, and the error for a release that lacks one."""
