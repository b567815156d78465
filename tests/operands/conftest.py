import pytest

import cudadbg
from support import faults


@pytest.fixture
def watched():
    """For a test that faults in this process, on the simulator."""
    cudadbg.watch(checks=False)
    yield
    cudadbg.unwatch()
    faults.revive()
