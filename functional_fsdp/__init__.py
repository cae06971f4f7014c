"""JAX-style fully sharded training for PyTorch."""

from ._adopt.adopted import adopt
from ._clip import clip_by_global_norm
from ._collectives import all_mean, all_sum
from ._errors import RankError, RankLost
from ._optim.optimizer import optimizer
from ._params import Params
from ._shard import ShardFn, shard, with_state
from ._state_dict import full_state_dict
from ._world import fence
from .transforms import grad, value_and_grad

__all__ = [
    "Params",
    "RankError",
    "RankLost",
    "ShardFn",
    "adopt",
    "all_mean",
    "all_sum",
    "clip_by_global_norm",
    "fence",
    "full_state_dict",
    "grad",
    "optimizer",
    "shard",
    "value_and_grad",
    "with_state",
]
