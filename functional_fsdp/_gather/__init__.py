"""One call's communication: gathering its weights, following its backward passes, and reducing its gradients."""
