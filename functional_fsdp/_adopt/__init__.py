"""The bridge to frameworks and loops that own the model, its gradients and its optimizer."""
