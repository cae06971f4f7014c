"""What a rank's communication has cost."""

import dataclasses
import operator

from functional_fsdp._errors import in_bytes


@dataclasses.dataclass(slots=True)
class Counters:
    """Totals for one rank. Subtract an earlier reading to get what happened in between.

    >>> import torch, functional_fsdp as ff
    >>> shard_fn = ff.shard(torch.nn.Linear(4, 3), device="cpu")
    >>> params, before = shard_fn.init(), shard_fn.counters()
    >>> grads = ff.grad(lambda params: shard_fn(params, torch.ones(4)).sum())(params)
    >>> (shard_fn.counters() - before).reductions
    1
    """

    bytes_sent: int = 0  # Of tensors. Handshakes are not counted.
    bytes_between_hosts: int = 0
    gathers: int = 0
    reductions: int = 0
    handshakes: int = 0
    negotiations: int = 0  # Handshakes that asked for something that the plan lacked.
    seconds_waiting: float = 0.0  # On the host.

    def __sub__(self, earlier: "Counters") -> "Counters":
        return Counters(*map(operator.sub, dataclasses.astuple(self), dataclasses.astuple(earlier)))

    def __str__(self) -> str:
        return (
            f"sent {in_bytes(self.bytes_sent)} ({in_bytes(self.bytes_between_hosts)} between hosts) in "
            f"{self.gathers} gathers and {self.reductions} reductions; {self.handshakes} handshakes "
            f"({self.negotiations} to negotiate); {self.seconds_waiting:.3f} s waiting"
        )
