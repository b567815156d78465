"""Seeded nonsense in DLPack and array-interface descriptors: a right answer or a clear refusal."""

import itertools
import random

import numpy as np
import pytest
import torch

import cudadbg
from support import producers

pytestmark = [pytest.mark.child, pytest.mark.sanitized]

COUNT = 64
WILD = [-(2**63), -(2**40), -1, 2**31, 2**40, 2**62, 2**63 - 1]


def some(rng, usual, unusual):
    return rng.choice(unusual) if rng.random() < 0.08 else rng.choice(usual)


def verdict(x):
    try:
        cudadbg.check_range(x, max=COUNT // 2)
    except cudadbg.CheckError as error:
        return error.value
    except (TypeError, ValueError) as error:
        assert str(error).startswith("Cannot check x. "), error
        return "refused"
    return None


def first_bad(start, shape, strides):
    """The memory holds its own offsets. "outside" if any element is not in it."""
    if 0 in shape:
        return None
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    if (
        start + sum(r for r in reaches if r < 0) < 0
        or start + sum(r for r in reaches if r > 0) >= COUNT
    ):
        return "outside"
    steps = [range(size if stride else 1) for size, stride in zip(shape, strides, strict=True)]
    offsets = (start + int(np.dot(index, strides)) for index in itertools.product(*steps))
    return next((offset for offset in offsets if offset > COUNT // 2), None)


def geometry(rng):
    shape = [some(rng, [1, 2, 3, 4], [0, *WILD]) for _ in range(rng.randrange(5))]
    return rng.randrange(COUNT), shape, [some(rng, range(-6, 7), WILD) for _ in shape]


def test_dlpack():
    rng, memory, seen = random.Random(1), np.arange(COUNT), set()
    spoilers = {
        "ndim": [-1, 257, 2**31 - 1],
        "bits": [0, 1, 7, 255],
        "lanes": [0, 2, 65535],
        "code": [3, 7, 255],
        "device_type": [-1, 0, 4, 99],
        "major": [0, 2, 2**32 - 1],
    }
    for _ in range(20_000):
        start, shape, strides = geometry(rng)
        fields = {name: rng.choice(bad) for name, bad in spoilers.items() if rng.random() < 0.03}
        x = producers.Handmade(memory.ctypes.data, shape, strides, byte_offset=8 * start, **fields)
        expected = (
            "refused" if fields or min(shape, default=0) < 0 else first_bad(start, shape, strides)
        )
        # Nobody can tell how far a producer's host memory really extends.
        if expected != "outside":
            got = verdict(x)
            assert got == expected or (got == "refused" and set(shape + strides) & set(WILD))
            seen.add(type(got))
    assert seen == {int, str, type(None)}


@pytest.mark.gpu
def test_cuda_array_interface():
    rng, memory, seen = random.Random(2), torch.arange(COUNT, device="cuda"), set()
    rubbish = [None, "", "x", 1.5, -1, 2**70, (), [None], ("a", "b"), {}, b"<i8", [[1]], object()]
    for _ in range(5000):
        start, shape, strides = geometry(rng)
        expected = "refused" if min(shape, default=0) < 0 else first_bad(start, shape, strides)
        is_wild = set(shape + strides) & set(WILD)
        fields = {
            "data": (memory.data_ptr() + 8 * start, False),
            "shape": shape,
            "strides": [8 * stride for stride in strides],
        }
        spoilt = rng.random() < 0.2
        if spoilt:
            fields[rng.choice([*fields, "typestr", "mask", "stream"])] = rng.choice(rubbish)
        got = verdict(producers.CudaInterface(memory, **fields))
        if not spoilt and expected != "outside":
            assert got == expected or (got == "refused" and is_wild)
            seen.add(type(got))
    assert seen == {int, str, type(None)}
    cudadbg.ensure_healthy()
