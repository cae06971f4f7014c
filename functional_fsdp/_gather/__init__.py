"""One call's whole weights in, and its gradients out."""
