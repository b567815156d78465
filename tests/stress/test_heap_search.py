"""Searching the heap, as a failure's report does, while the program's other threads run."""

import sys
import threading
import time
from types import FunctionType

import pytest

from cudadbg import _core

pytestmark = [pytest.mark.sanitized, pytest.mark.every_python]


def test_another_threads_unfinished_tuple_is_not_disturbed():
    errors, done = [], threading.Event()

    def build():
        while not done.is_set():
            try:
                tuple(time.sleep(0) for _ in range(3))
            except SystemError as error:
                errors.append(error)

    interval, builder = sys.getswitchinterval(), threading.Thread(target=build)
    sys.setswitchinterval(1e-5)
    builder.start()
    try:
        for _ in range(5):
            assert build in (function for function in _core.instances_of(FunctionType))
    finally:
        done.set()
        builder.join()
        sys.setswitchinterval(interval)
    assert errors == []
