"""A call's whole weights and gradients: their memory, their streams, and the units that are kept."""
