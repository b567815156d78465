"""CuPy's, Numba's and JAX's own GPU arrays."""

import importlib.util
import os
import pkgutil

import numpy as np
import pytest

import cudadbg
from support import versions

pytestmark = pytest.mark.child

DTYPES = ["int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"]
LONG = 2**24


def needs(module):
    reason = f"{module} is not installed"
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=reason)


def failure(check, *args):
    with pytest.raises(cudadbg.CheckError) as caught:
        check(*args)
    return caught.value


def exercise(upload, place):
    """`upload` makes the library's array from NumPy's, and `place` is where errors say it is."""
    for dtype in DTYPES:
        values = np.array([[0, 1, 2], [3, 100, 5]], dtype)
        x = upload(values)
        assert cudadbg.check_range(x, 0, 100) is x
        error = failure(cudadbg.check_range, x, 0, 10)
        assert (error.value, error.index, error.count) == (100, (1, 1), 1)
        assert f"({dtype}, shape (2, 3), {place})" in str(error)
        copy = cudadbg.to_numpy(x)
        assert (type(copy), copy.dtype, copy.tolist()) == (np.ndarray, dtype, values.tolist())
    values = np.arange(12, dtype="float32").reshape(3, 4)
    x = upload(values)
    assert cudadbg.to_numpy(x[:, ::2]).tolist() == values[:, ::2].tolist()
    assert cudadbg.to_device(x, "cpu").tolist() == cudadbg.to_host(x).tolist() == values.tolist()
    assert failure(lambda: (cudadbg.check_range(x, 0, 10, defer=True), cudadbg.flush())).value == 11
    assert failure(cudadbg.check_range, x.T[::-1], 0, 10).index == (0, 2)


def late_nan(x):
    """The library returns before a GPU has computed this."""
    y = x
    for _ in range(20):
        y = y * 1 + 0
    return y / x


def one_zero(count):
    values = np.ones(count, "float32")
    values[-1] = 0
    return values


@pytest.mark.gpu
def test_the_same_steps_on_another_dlpack_producer():
    """A simulated GPU can run this one, so the steps themselves are known to be right."""
    import torch

    from support import producers

    class Array(producers.Dlpack):
        T = property(lambda self: Array(self.array.T))

        def __getitem__(self, key):
            is_reversed = key == slice(None, None, -1)
            return Array(self.array.flip(0) if is_reversed else self.array[key])

    exercise(lambda values: Array(torch.from_numpy(values).cuda()), "cuda:0")


def check_views(upload, views):
    for dtype in ("int8", "int16", "int32", "int64"):
        values = np.array([[0, 1, 2], [3, 100, 4], [5, 6, 7], [8, 9, 0]], dtype)
        for view in views:
            x, expected = view(upload(values)), view(values)
            assert cudadbg.check_targets(x, 101) is x
            error = failure(cudadbg.check_targets, x, 10)
            assert (error.value, error.count, expected[error.index]) == (100, 1, 100)
            assert cudadbg.to_numpy(x).tolist() == expected.tolist()


VIEWS = [lambda x: x, lambda x: x[::-1], lambda x: x[::-2, ::-1], lambda x: x[1:, 1]]


@pytest.mark.gpu
@versions.needs_cupy
def test_cupy_arrays_also_reversed():
    from support import launchers

    check_views(launchers.import_cupy().asarray, [*VIEWS, lambda x: x.T[::-1]])


@pytest.mark.gpu
@needs("numba_cuda")
@versions.needs_cuda_core
def test_numba_arrays_also_reversed():
    from numba import cuda

    check_views(cuda.to_device, VIEWS)


@pytest.mark.real_gpu("CuPy's own kernels have no PTX, so they compute nothing on the simulator")
@needs("cupy")
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_cupy(on_side_stream):
    import cupy

    with cupy.cuda.Stream(non_blocking=True) if on_side_stream else cupy.cuda.Stream.null:
        x = cupy.asarray(one_zero(LONG))
        assert failure(cudadbg.check_finite, late_nan(x)).index == (LONG - 1,)
        exercise(cupy.asarray, "cuda:0")


def has_jax_for_cuda():
    return any(name.startswith("jax_cuda") for _, name, _ in pkgutil.iter_modules())


@needs("jax")
@pytest.mark.parametrize(
    ("platform", "place"),
    [
        ("cpu", "host"),
        pytest.param("cuda", "cuda:0", marks=pytest.mark.real_gpu("XLA is not simulated")),
    ],
)
def test_jax(platform, place):
    if platform == "cuda" and not has_jax_for_cuda():
        pytest.skip("JAX's CUDA plugin is not installed")
    # JAX would otherwise take three quarters of the GPU's memory from the other tests.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false")
    os.environ.update(JAX_PLATFORMS=platform, JAX_ENABLE_X64="1")
    import jax

    exercise(jax.device_put, place)
    x = jax.device_put(one_zero(LONG))
    assert failure(cudadbg.check_finite, jax.jit(late_nan)(x)).index == (LONG - 1,)
