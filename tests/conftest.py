import pytest
import ranks


@pytest.fixture(scope="session", autouse=True)
def _stop_workers():
    yield
    for pool in ranks.POOLS.values():
        pool.close()
