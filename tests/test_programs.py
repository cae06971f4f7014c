import pytest
from programs import PROGRAMS
from ranks import BOTH, on_ranks
from reference import assert_trains_alike


@pytest.mark.parametrize("name", PROGRAMS)
@on_ranks(1, 2, 3, device=BOTH)
def test_trains_as_the_unsharded_model_does(name):
    assert_trains_alike(PROGRAMS[name])
