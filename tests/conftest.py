import collections
import os
import zlib

import pytest

from tests.harness import ranks

collect_ignore = ["pretend_cuda"]  # It cannot be imported after PyTorch.
PER_TEST, PER_FILE = 1, 5  # The sample of cases that runs on the stand-in, which is slow.


def pytest_collection_modifyitems(config, items):
    """`CUDA_ALL=1` runs every case, as a GPU does. So does a test with the mark `every_case`, or one that is named."""
    if ranks.HAS_GPU or os.environ.get("CUDA_ALL") or any("::" in argument for argument in config.args):
        return
    sampled = (item for item in items if item.get_closest_marker("cuda") and not item.get_closest_marker("every_case"))
    taken, left_out = collections.Counter(), set()
    for item in sorted(sampled, key=lambda item: zlib.crc32(f"tests/{item.path.name}::{item.name}".encode())):
        if taken[item.function] < PER_TEST and taken[item.path] < PER_FILE:
            taken.update([item.function, item.path])
        else:
            left_out.add(item)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session", autouse=True)
def _stop_workers():
    yield
    for pool in ranks.POOLS.values():
        pool.close()
