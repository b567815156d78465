"""Reference counts and memory stay flat over a million calls, failing ones included."""

import contextlib
import gc
import sys

import numpy as np
import pytest
import torch

import cudadbg
from cudadbg import _core
from cudadbg._checks import specs
from support import producers, resident_bytes

pytestmark = pytest.mark.child

# One leaked pointer's worth for each call would be 8 MB.
MOST_GROWTH = 1_000_000


def assert_flat(function, calls, watched):
    def repeat(count):
        for _ in range(count):
            function()
        gc.collect()
        return resident_bytes(), sys.getallocatedblocks(), [sys.getrefcount(x) for x in watched]

    memory, blocks, references = repeat(max(calls // 50, 300))
    memory_after, blocks_after, references_after = repeat(calls)
    assert references_after == references
    assert blocks_after - blocks < 200 and memory_after - memory < MOST_GROWTH


def raising(kind, function):
    def call():
        try:
            function()
        except kind:
            return
        raise AssertionError("it did not fail")

    return call


DEVICES = ["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def array(values, device):
    return np.array(values) if device == "numpy" else torch.tensor(values, device=device)


@pytest.mark.parametrize("device", ["numpy", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_million_calls_into_the_core(device):
    """Half fail, half of those with a refusal. Wording a failure is Python, and is tested below."""
    good, bad, wrong = (array(values, device) for values in ([1, 2], [1, 900], [0.5]))
    cudadbg.check_targets(good, 5)
    spec = specs.make(("check_targets", 0, 499, -100, None))
    if _core.check(good, spec) is NotImplemented:
        good, bad, wrong = map(cudadbg._arrays.adapt.adapt, (good, bad, wrong))

    def four_calls():
        assert _core.check(good, spec) is _core.check(good, spec) is None
        assert _core.check(bad, spec).value == 900
        with contextlib.suppress(_core.Refusal):
            _core.check(wrong, spec)

    assert_flat(four_calls, 250_000, [good, bad, wrong, spec, spec.high, spec.wording])


@pytest.mark.parametrize("device", DEVICES)
def test_the_public_functions(device):
    good, bad = array([1, 2], device), array([1, 900], device)
    broken = producers.Handmade(0, [4])
    calls = [
        lambda: cudadbg.check_targets(producers.Dlpack(good), 5),
        lambda: cudadbg.to_numpy(producers.Dlpack(good)),
        lambda: cudadbg.to_host({"x": [good]}),
        raising(cudadbg.CheckError, lambda: cudadbg.check_targets(bad, 5)),
        raising(ValueError, lambda: cudadbg.check_targets(broken, 5)),
        raising(TypeError, lambda: cudadbg.to_host(iter([good]))),
    ]
    assert_flat(lambda: [call() for call in calls], 1500, [good, bad, broken])


def test_a_producer_is_asked_by_one_name_object():
    """Python's attribute cache goes by address, so it would keep up to 4,096 copies of the name."""
    names = []

    class Listening(type):
        def __getattribute__(cls, name):
            if name == "__dlpack_c_exchange_api__":
                names.append(name)
            return super().__getattribute__(name)

    producer = Listening("Producer", (producers.Dlpack,), {})(np.array([1, 2]))
    for _ in range(3):
        cudadbg.check_targets(producer, 5)
    assert len(names) >= 3 and len(set(map(id, names))) == 1
