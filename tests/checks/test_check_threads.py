"""Eight threads set up, check, defer and probe at once. It needs no PyTorch, so that it can run
under ThreadSanitizer."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import cudadbg
from support import children

pytestmark = pytest.mark.thread_sanitized

THREADS, ROUNDS = 8, 100


def check_from_every_thread():
    from cudasim import raw

    together = threading.Barrier(THREADS)

    def work(number):
        raw.push_context(number % 2)
        interface = {
            "shape": (2,),
            "typestr": "<i8",
            "data": (raw.upload([0, 10 + number]), False),
            "stream": raw.get("cuStreamCreate", raw.NON_BLOCKING),
        }
        x, found = types.SimpleNamespace(__cuda_array_interface__=interface), []
        together.wait()  # so that they race to load the kernels
        for _ in range(ROUNDS):
            cudadbg.check_indices(x, 100, defer=True)
            try:
                cudadbg.check_indices(x, 10)
            except cudadbg.CheckError as error:
                found.append(error.value)
            cudadbg.flush()
            assert cudadbg.to_numpy(x)[1] == 10 + number
        return found

    with ThreadPoolExecutor(THREADS) as pool:
        found = list(pool.map(work, range(THREADS)))
    assert found == [[10 + number] * ROUNDS for number in range(THREADS)]


@pytest.mark.simulator
def test_each_thread_gets_its_own_verdicts():
    code = "from checks import test_check_threads as test; test.check_from_every_thread()"
    result = children.python("-c", code)
    assert (result.returncode, result.stderr) == (0, "")
