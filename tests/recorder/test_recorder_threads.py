"""Starting and stopping the recorder while other threads launch. It needs no PyTorch, so that it
can run under ThreadSanitizer."""

import threading
import time

import pytest

import cudadbg
from cudadbg import _core
from cudadbg._recorder import suspects
from support import children, faults

pytestmark = [pytest.mark.thread_sanitized, pytest.mark.every_python]


def start_and_stop_while_launching():
    extension, stop, failures = faults.extension(), threading.Event(), []
    assert extension.launch(b"harmless", None) == 0

    def launch(stream):
        while not stop.is_set():
            # Fresh code makes the stack caches evict while other threads read them.
            scope = {"launch": extension.launch, "stream": stream}
            if code := eval(compile("launch(b'harmless', stream)", "<cell>", "eval"), scope):
                failures.append(code)
            _core.call_as_backward(extension.launch, b"harmless", stream)

    legacy, per_thread = None, 2
    threads = [threading.Thread(target=launch, args=[s]) for s in [legacy, per_thread] * 2]
    for thread in threads:
        thread.start()
    try:
        for i in range(5000):
            cudadbg.watch(sync=i % 3 == 0)
            time.sleep(0.001)  # lets the others launch, however busy the machine is
            found = suspects.attribute([0])
            streams = {each.stream for each in found.suspects + found.earlier + found.elsewhere}
            cudadbg.unwatch()
            if i >= 100 and len(streams) == 3:
                break
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    cudadbg.ensure_healthy()
    print(failures, len(streams))


@pytest.mark.gpu
def test_start_and_stop_while_other_threads_launch():
    code = (
        "from recorder import test_recorder_threads as test; test.start_and_stop_while_launching()"
    )
    result = children.python("-c", code)
    assert (result.stdout, result.returncode) == ("[] 3\n", 0), result.stderr
    assert "ThreadSanitizer" not in result.stderr
