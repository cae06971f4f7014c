import pytest

from tests.harness.programs import PROGRAMS
from tests.harness.ranks import on_ranks
from tests.harness.reference import assert_trains_alike


@pytest.mark.sample(cuda=3)
@pytest.mark.every_case
@pytest.mark.parametrize("name", PROGRAMS)
@on_ranks(1, 3, 2)
def test_trains_as_the_unsharded_model_does(name):
    assert_trains_alike(PROGRAMS[name])


@pytest.mark.parametrize("name", PROGRAMS)
@on_ranks(1, device="cuda")
def test_trains_alike_on_one_device(name):
    assert_trains_alike(PROGRAMS[name], by_grad=(False,))
