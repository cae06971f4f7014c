"""Under offload an adopted model's shards are on the host, and its buffers are where its calls run."""

import copy

import torch
from torch import nn

import functional_fsdp as ff
from tests.harness.ranks import BOTH, on_ranks
from tests.harness.reference import WIDTH, Tower, assert_same, average_gradients, batch, mlp, seed


class Shifted(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(WIDTH)
        self.register_buffer("shift", torch.randn(WIDTH), persistent=False)

    def forward(self, x):
        return super().forward(x) + self.shift


@on_ranks(1, 3, device=BOTH)
def test_training_loading_and_release():
    plain = Tower(lambda: nn.Sequential(Shifted(), mlp()))
    model, device = copy.deepcopy(plain).cpu(), plain.head.weight.device
    adopted = ff.adopt(model, offload=True)
    model.to(device)
    assert {buffer.device for buffer in model.buffers()} == {device}
    assert {leaf.device.type for leaf in adopted.params.values()} == {"cpu"}
    start = adopted.params.copy()
    first = ff.full_state_dict(start)
    for it in (plain, model):
        optimizer = torch.optim.SGD(it.parameters(), 0.05, momentum=0.9)
        for step in range(2):
            seed(step)
            optimizer.zero_grad()
            it(batch()).square().mean().backward()
            if it is plain:
                average_gradients(plain)
            optimizer.step()
    assert_same(model.state_dict(), plain.state_dict())
    adopted.load(start)
    assert_same(adopted.release().state_dict(), first, 0)
    assert {value.device.type for value in model.state_dict().values()} == {"cpu"}
