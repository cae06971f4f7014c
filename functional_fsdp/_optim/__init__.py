"""A `torch.optim` class as two pure functions, and loss scaling as a value.

Each step makes a new optimizer over this rank's rows of the weights, hands it the state, and takes the state back.
`probe` first finds out whether a class gives the unsharded result that way. If not, `whole` steps whole tensors.
"""

from .optimizer import Optimizer, optimizer
from .scaling import LossScale, loss_scale
from .state import OptState

__all__ = ["LossScale", "OptState", "Optimizer", "loss_scale", "optimizer"]
