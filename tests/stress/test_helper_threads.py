"""A thread that is still exiting may hold a lock, which a fork would copy and nobody release."""

import ctypes
import functools
import os
import threading

import pytest
import torch

import cudadbg

pytestmark = [pytest.mark.gpu, pytest.mark.child]


def slow_down_thread_exits():
    """Each new thread gets a native destructor that sleeps. Returns the list of their ids."""
    libc, key, started = ctypes.CDLL(None), ctypes.c_uint(), []
    assert libc.pthread_key_create(ctypes.byref(key), libc.usleep) == 0
    run = threading.Thread.run

    def run_then_linger(thread):
        assert libc.pthread_setspecific(key, ctypes.c_void_p(200_000)) == 0
        started.append(threading.get_native_id())
        run(thread)

    threading.Thread.run = run_then_linger
    return started


@pytest.mark.parametrize(
    "call",
    [functools.partial(cudadbg.health, timeout=60), cudadbg.ensure_healthy],
    ids=["health", "ensure_healthy"],
)
def test_helper_threads_are_gone_on_return(call):
    assert torch.ones(1, device="cuda").item() == 1
    started = slow_down_thread_exits()
    call()
    remaining = set(map(int, os.listdir("/proc/self/task")))
    assert started and remaining.isdisjoint(started)
