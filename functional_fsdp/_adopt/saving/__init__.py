"""How an adopted model's own saving methods get whole weights. Start with `routes`."""
