import pytest
import ranks

collect_ignore = ["pretend_cuda"]  # It cannot be imported after PyTorch.


@pytest.fixture(scope="session", autouse=True)
def _stop_workers():
    yield
    for pool in ranks.POOLS.values():
        pool.close()
