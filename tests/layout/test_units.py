import pytest
import torch
from torch import nn

from functional_fsdp._layout import units as _units
from functional_fsdp._layout.leaves import Leaf
from functional_fsdp._layout.units import find_units
from tests.harness.programs import Net, llama
from tests.harness.reference import mlp


def stack(count, make=mlp):
    return nn.Sequential(*(make() for _ in range(count)))


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (lambda: stack(32), [4] * 32),
        (lambda: stack(8, lambda: stack(4)), [4] * 32),
        (lambda: stack(2, lambda: stack(16, lambda: nn.Linear(2, 2))), [2] * 32),
        (lambda: Net(None, **{f"block{at}": mlp() for at in range(32)}), [4] * 32),
        (lambda: nn.ParameterList(mlp().parameters()), [1] * 4),
        (llama, [1, 9, 9, 10]),
        (nn.Tanh, []),
    ],
)
def test_a_unit_is_a_block_however_the_blocks_are_held(make, sizes, monkeypatch):
    monkeypatch.setattr(_units, "SMALL", 0)
    model = make()
    units = find_units(model)
    assert list(map(len, units)) == sizes
    assert [id(weight) for unit in units for weight in unit] == list(map(id, model.parameters()))


@pytest.mark.parametrize(
    ("widths", "sizes"),
    [
        ([140] * 12, [3] * 4),
        ([182] * 12, [1] * 12),
        ([2] * 8, [2] * 4),
        ([140, 140, 210, 140, 140] * 2, [2, 1, 3, 1, 1, 2]),
    ],
)
def test_small_units_are_merged(widths, sizes):
    assert list(map(len, find_units(nn.Sequential(*(nn.Linear(n, n, bias=False) for n in widths))))) == sizes


def test_a_huge_block_is_split_and_its_norms_stay_apart():
    def block():
        up, down = nn.Linear(2**14, 2**15, bias=False), nn.Linear(2**15, 2**14, bias=False)
        return Net(None, up=up, down=down, before=nn.RMSNorm(2**14), after=nn.RMSNorm(2**15))

    with torch.device("meta"):
        model = stack(2, block)
    assert [[weight.ndim for weight in unit] for unit in find_units(model)] == [[1, 1], [2], [2]] * 2


@pytest.mark.parametrize("rows", range(12))
def test_rows_are_split_as_dtensor_splits_them(rows):
    for ranks in range(1, 7):
        chunks = [len(chunk) for chunk in nn.Parameter().new_empty(rows).chunk(ranks)]
        sizes = [Leaf(("w",), (rows,), is_weight=True).local_shape(rank, ranks)[0] for rank in range(ranks)]
        assert sizes == (chunks + [0] * ranks)[:ranks]
