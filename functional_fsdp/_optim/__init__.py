"""Any `torch.optim` class as two pure functions, and loss scaling as a value."""

from .optimizer import Optimizer, optimizer
from .scaling import LossScale, loss_scale
from .state import OptState

__all__ = ["LossScale", "OptState", "Optimizer", "loss_scale", "optimizer"]
