"""Real JAX arrays on the host. Each test is a child, as a process that has run JAX cannot fork."""

import importlib.util
import os

import numpy as np
import pytest

import cudadbg
from cudadbg import CheckError

pytestmark = [
    pytest.mark.child,
    pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed"),
]
INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
FLOATS = ["bfloat16", "float16", "float32", "float64"]


def start_jax():
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1", JAX_NUM_CPU_DEVICES="2")
    import jax

    return jax, jax.numpy


def failure(check, *args):
    with pytest.raises(CheckError) as caught:
        check(*args)
    return caught.value


def test_checks():
    jax, jnp = start_jax()
    for dtype in INTEGERS + FLOATS:
        x = jax.device_put(np.array([[0, 1, 2], [3, 100, 5]], jnp.dtype(dtype)))
        assert cudadbg.check_range(x, 0, 100) is x
        check = cudadbg.check_targets if dtype in INTEGERS else cudadbg.check_range
        error = failure(check, x, *([10] if dtype in INTEGERS else [0, 10]))
        assert (error.value, error.index, error.count, error.shape) == (100, (1, 1), 1, (2, 3))
        assert f"({dtype}, shape (2, 3), " in str(error)
    for dtype in FLOATS:
        x = jax.device_put(np.array([1, np.inf, np.nan], jnp.dtype(dtype)))
        error = failure(cudadbg.check_finite, x)
        assert (error.value, error.index, error.count) == (np.inf, (1,), 2)

    assert failure(cudadbg.check_indices, jnp.int32(7), 7).index == ()
    assert cudadbg.check_indices(jnp.zeros((0, 3), "int32"), 1).shape == (0, 3)
    assert failure(cudadbg.check_range, jnp.array([False, True]), 0, 0).index == (1,)
    # JAX returns before it has computed this.
    late = jax.jit(lambda a: (a @ a).at[499, 499].set(jnp.nan))(jnp.ones((500, 500)))
    assert failure(cudadbg.check_finite, late).index == (499, 499)


def test_transfers():
    jax, jnp = start_jax()
    for dtype in [*INTEGERS, *FLOATS, "bool", "complex64"]:
        values = np.array([[0, 1, 2], [3, 100, 5]]).astype(jnp.dtype(dtype))
        x = jax.device_put(values)
        array = cudadbg.to_numpy(x)
        assert type(array) is np.ndarray and array.tolist() == values.tolist()
        assert array.dtype == ("float32" if dtype == "bfloat16" else dtype)
        assert cudadbg.to_host({"x": [x]})["x"][0] is x
        tensor = cudadbg.to_device(x, "cpu")
        assert tensor.tolist() == values.tolist()
    assert cudadbg.to_numpy([jnp.float32(1.5), jnp.float32(2)]).tolist() == [1.5, 2]


def test_arrays_that_cannot_be_read_say_why():
    jax, jnp = start_jax()
    with pytest.raises(TypeError, match="traced by jax"):
        jax.jit(cudadbg.check_finite)(jnp.ones(3))
    deleted = jnp.ones(3)
    deleted.delete()
    with pytest.raises(TypeError, match="deleted"):
        cudadbg.check_finite(deleted)
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    spread = jax.device_put(jnp.ones(4), jax.NamedSharding(mesh, jax.P("rows")))
    with pytest.raises(TypeError, match=r"sharded .* Pass jax.device_get\(x\)"):
        cudadbg.to_numpy(spread)
    assert cudadbg.to_numpy(jax.device_get(spread)).tolist() == [1] * 4
