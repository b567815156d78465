"""Kernels from Triton, Inductor, NVRTC and Numba really run on the simulator."""

import contextlib
import os
import re
import tempfile

import pytest

cudasim = pytest.importorskip("cudasim")
torch = pytest.importorskip("torch")
from support import launchers, versions  # noqa: E402

pytestmark = [pytest.mark.simulator, pytest.mark.child]

# Where each one's assert says that it is, and what it says.
ASSERT_LINES = {
    "triton": ("triton_kernel.py:16", "id < size"),
    "inductor": (r"\.py:\d+", "index out of bounds: 0 <= tmp\\d+ < 5"),
    "nvrtc": ("look_up.cu:3", "id < size"),
    "numba": ("look_up.cu:3", "id < size"),
}


@contextlib.contextmanager
def native_output(descriptor):
    """Yields a function that gives what has been written to the file descriptor."""
    saved = os.dup(descriptor)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), descriptor)
        try:
            yield lambda: os.pread(log.fileno(), 2**20, 0).decode()
        finally:
            os.dup2(saved, descriptor)


def operands():
    table = torch.arange(5.0, device="cuda")
    return table, torch.tensor([4, 0, 3, 1], device="cuda"), torch.zeros(4, device="cuda")


def error_of_a_wait():
    with pytest.raises(RuntimeError, match="CUDA error"):
        torch.cuda.synchronize()
    code = cudasim.context_error()
    cudasim.revive()
    return code


def eager_and_replayed(launch, tensors):
    """Yields two ways to run it."""
    yield lambda: launch(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(*tensors)
    yield graph.replay


@pytest.mark.parametrize(
    "compiler",
    [
        pytest.param(name, marks=[versions.needs_cuda_core] if name in ("nvrtc", "numba") else [])
        for name in ASSERT_LINES
    ],
)
@pytest.mark.slow
def test_a_kernel_computes_asserts_and_faults_also_in_a_replay(compiler):
    _, ids, out = tensors = operands()
    for asserts, bad_id, code in ((True, 5, 710), (False, 2**40, 700)):
        launch = getattr(launchers, compiler)(asserts)
        for run in eager_and_replayed(launch, tensors):
            ids[2] = 2
            out.zero_()
            run()
            assert out.tolist() == [8, 0, 4, 2]
            ids[2] = bad_id
            with native_output(2) as printed:
                run()
                cudasim.native.settle()
                assert printed() == ""
                assert error_of_a_wait() == code
                text = printed()
            place, message = ASSERT_LINES[compiler]
            thread = r"block: \[0,0,0\], thread: \[\d+,0,0\]"
            line = rf".*{place}: .*: {thread} Assertion `{message}` failed\.\n"
            assert re.fullmatch(f"({line})+" if asserts else "", text)


@pytest.mark.parametrize("has_ptx", [True, False])
@versions.needs_cuda_core
def test_the_log_tells_whether_a_kernel_computed(has_ptx):
    tensors = operands()
    launch = launchers.nvrtc(asserts=False, lineinfo=has_ptx)
    with cudasim.launch_log() as log:
        launch(*tensors)
    assert [(each.name, each.computed) for each in log] == [("look_up", has_ptx)]
    assert tensors[2].tolist() == ([8, 0, 6, 2] if has_ptx else [0, 0, 0, 0])


def test_matrix_instructions():
    from support.triton_kernel import multiply

    pairs = [(torch.half, torch.half), (torch.bfloat16, torch.float), (torch.float, torch.float)]
    for given, wanted in [*pairs, (torch.int8, torch.int32)]:
        a, b = torch.randint(-4, 4, (32, 96)), torch.randint(-4, 4, (96, 32))
        product = torch.empty(32, 32, dtype=wanted, device="cuda")
        multiply[(1,)](a.to("cuda", given), b.to("cuda", given), product, 96)
        assert product.tolist() == (a @ b).tolist(), given


@versions.needs_cuda_core
@pytest.mark.slow
def test_numba_prints_and_raises_by_its_own_means():
    from numba import cuda

    @cuda.jit(debug=True, opt=False)
    def kernel(x):
        print("x is", x[0], "of", len(x))
        assert x[0] > 0

    with native_output(1) as printed:
        kernel[1, 1](cuda.to_device([1.5, 0]))
        assert printed() == "x is 1.500000 of 2\n"
    with pytest.raises(AssertionError, match="In function 'kernel'"):
        kernel[1, 1](cuda.to_device([-1.5]))
