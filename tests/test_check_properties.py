"""The host path, the device path and a plain Python oracle agree."""

import random

import numpy as np
import pytest

from cudadbg import _core
from support import oracle, producers

CASES = 150


def cases(dtype, **options):
    rng = random.Random(f"{dtype} {options}")
    verdicts = set()
    for _ in range(CASES):
        base, view, check, arguments = oracle.case(rng, dtype, **options)
        expected = oracle.expected(oracle.values_of(view, dtype), view.shape, check, arguments)
        verdicts.add(expected is None)
        yield base, view, check, arguments, expected
    assert verdicts == {True, False}


def offset_of(view, base):
    return (view.ctypes.data - base.ctypes.data) if view.size else 0


def as_dlpack(view, dtype):
    """Describes the same memory by hand: NumPy has no bfloat16."""
    strides = [stride // view.itemsize for stride in view.strides]
    code = {"bfloat16": 4, "bool": 6}.get(dtype, "iuf".find(dtype[0]))
    x = producers.Handmade(view.ctypes.data, view.shape, strides, code=code, bits=8 * view.itemsize)
    x.shape = view.shape
    return x


@pytest.fixture(params=["portable", "avx2", "avx512"])
def simd(request):
    if not _core.choose_simd(request.param):
        pytest.skip(f"this processor has no {request.param}")
    yield
    _core.choose_simd(None)


@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_host(dtype, simd):
    for _, view, check, arguments, expected in cases(dtype, negative_strides=True):
        assert oracle.outcome(as_dlpack(view, dtype), check, arguments) == expected
        if dtype != "bfloat16":
            swapped = view.astype(view.dtype.newbyteorder())
            assert oracle.outcome(view, check, arguments) == expected
            assert oracle.outcome(swapped, check, arguments) == expected


@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_one_bad_value_is_found_at_every_place_and_alignment(dtype, simd):
    stored = np.dtype(oracle.storage_dtype(dtype))
    count = 5 * 64 // stored.itemsize + 3
    memory = np.zeros(count * stored.itemsize + 64, "uint8")
    for misalignment in (0, 1, 8, 40):
        x = memory[misalignment:][: count * stored.itemsize].view(stored)
        for i in range(count):
            x[i] = 1
            assert oracle.outcome(as_dlpack(x, dtype), "check_range", {"max": 0})[1:] == ((i,), 1)
            x[i] = 0


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_nothing_is_missed_where_the_parts_of_a_long_array_meet(dtype, simd):
    """From 8 MiB, an array is read as four parts that end on a KiB, and a short remainder."""
    memory = np.zeros((8 << 20) + 192, "uint8")
    x = memory[-memory.ctypes.data % 64 :][: (8 << 20) + 104].view(dtype)
    ends = [2048 * quarter - back for quarter in range(1, 5) for back in range(6)]
    places = [1024 * end // x.itemsize + side for end in ends for side in (-1, 0)]
    assert oracle.outcome(x, "check_range", {"max": 0}) is None
    for i in [0, *places, x.size - 1]:
        x[i] = 1
        assert oracle.outcome(x, "check_range", {"max": 0})[1:] == ((i,), 1)
        x[i] = 0


def upload(base, dtype):
    import torch

    raw = torch.from_numpy(np.concatenate([base.view("uint8"), np.zeros(8, "uint8")]))
    return [memory.view(getattr(torch, dtype)) for memory in (raw, raw.cuda())]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_tensors(dtype):
    for base, view, check, arguments, expected in cases(dtype, negative_strides=False):
        strides = [stride // view.itemsize for stride in view.strides]
        for memory in upload(base, dtype):
            x = memory.as_strided(view.shape, strides, offset_of(view, base) // view.itemsize)
            assert oracle.outcome(x, check, arguments) == expected, x.device


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int8", "uint16", "float32", "int64"])
def test_negative_strides_on_the_device(dtype):
    for base, view, check, arguments, expected in cases(dtype, negative_strides=True):
        _, memory = upload(base, "uint8")
        data = (memory.data_ptr() + offset_of(view, base), False)
        x = producers.CudaInterface(
            memory, data=data, shape=view.shape, strides=view.strides, typestr=view.dtype.str
        )
        x.shape = view.shape
        assert oracle.outcome(x, check, arguments) == expected
