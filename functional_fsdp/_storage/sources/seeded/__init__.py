"""Values for what is on the meta device and in no file, as the model's own code would make them."""

from .initializer import SeededInitializer, uninitialised_weights
from .rebuilt import fill_attributes

__all__ = ["SeededInitializer", "fill_attributes", "uninitialised_weights"]
