"""The line behind a kernel of each launcher that finds the driver at run time."""

import os
import pkgutil

import numpy as np
import pytest

import cudadbg
from cudadbg._recorder import unseen
from support import SIMULATED, children, versions

torch = pytest.importorskip("torch")

from support import launchers  # noqa: E402
from support.recording import body_line, fault_in, ones  # noqa: E402

pytestmark = pytest.mark.child
either_order = pytest.mark.parametrize(
    "used_before", [False, True], ids=["watch first", "use first"]
)

LAUNCHERS = [
    "triton",
    pytest.param("nvrtc", marks=versions.needs_cuda_core),
    pytest.param("numba", marks=[versions.needs_cuda_core, pytest.mark.slow]),
    pytest.param("pytorch_nvrtc", marks=versions.needs_torch(2, 11, "_compile_kernel's headers")),
    pytest.param("cupy", marks=versions.needs_cupy),
]


def caller_in_this_file(origin):
    return next(frame.lineno for frame in reversed(origin.stack) if frame.filename == __file__)


@pytest.mark.gpu
@either_order
@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_bad_index_is_put_on_its_launch(name, used_before):
    if not used_before:
        cudadbg.watch(checks=False)
    launch = getattr(launchers, name)(asserts=False)
    table, out = torch.arange(5.0, device="cuda"), ones()
    good, bad = torch.tensor([[4, 0, 3, 1], [4, 0, 2**40, 1]], device="cuda").unbind()
    good, bad = good.clone(), bad.clone()  # Triton compiles again for another alignment
    launch(table, good, out)
    assert out.tolist() == [8, 0, 6, 2]

    def run():
        launch(table, good, out)
        launch(table, bad, out)
        launch(table, good, out)
        out.sum().item()

    fault = fault_in(run, sync=not SIMULATED)
    report = str(fault)
    assert fault.code == 700 and "kernel look_up\n" in report
    assert fault.origin.filename == launchers.__file__
    assert caller_in_this_file(fault.origin) == body_line(run, 2)
    assert fault.certainty == ("likely" if SIMULATED else "exact")


@pytest.mark.gpu
@either_order
def test_a_jiterator_kernel_that_reads_out_of_bounds(used_before):
    """It has no PTX, so on the simulator it faults by name."""
    if not used_before:
        cudadbg.watch(checks=False)
    code = "template <typename T> T wild(T x) { return x ? *(T *)(long long)x : x; }"
    wild = torch.cuda.jiterator._create_jit_fn(code)
    good, bad = ones() * 0, ones() * 2**40
    wild(good)
    if SIMULATED:
        import cudasim

        cudasim.fault_on("wild")

    def run():
        y = wild(bad)
        y.sum().item()

    fault = fault_in(run, sync=not SIMULATED)
    assert fault.origin.lineno == body_line(run) and "kernel wild_" in str(fault)


def math_call(library):
    x = torch.eye(4, device="cuda")
    if library == "cufft":
        return lambda: torch.fft.fft(x)
    if library == "cusolver":
        torch.backends.cuda.preferred_linalg_library("cusolver")
        return lambda: torch.linalg.cholesky_ex(x)
    sparse = torch.eye(4).to_sparse_csr().cuda()
    return lambda: sparse @ x


MATH_CALLS = {"cufft": "cufftXtExec", "cusolver": "cusolverDnXpotrf", "cusparse": "cusparseSpMM"}


@either_order
@pytest.mark.simulator
@pytest.mark.parametrize("library", MATH_CALLS)
def test_a_math_library_is_recorded_on_its_stream(library, used_before):
    import cudasim.arithmetic

    if not used_before:
        cudadbg.watch(checks=False)
    call, side = math_call(library), torch.cuda.Stream()
    cudasim.arithmetic.uninstall()  # it would replace these ops
    call()

    def run():
        with torch.cuda.stream(side):
            call()
            ones()

    cudasim.fault_on(library)
    fault = fault_in(run)
    assert fault.certainty == "likely" and f"call {MATH_CALLS[library]}\n" in str(fault)
    assert fault.origin.frame == (__file__, call.__code__.co_firstlineno, "<lambda>")


@pytest.mark.real_gpu("the simulator has only stand-ins for these libraries")
@pytest.mark.parametrize("library", MATH_CALLS)
def test_a_real_math_library_gives_the_same_result_and_is_recorded(library):
    call, bad = math_call(library), torch.tensor([9], device="cuda")
    plain, x = call()[0].tolist(), ones()

    def run():
        assert call()[0].tolist() == plain
        call()
        x.index_fill_(0, bad, 0)

    with cudadbg.watch(checks=False):
        assert call()[0].tolist() == plain
    assert unseen.at_work() == ()
    fault = fault_in(run)
    assert call.__code__.co_firstlineno in [origin.lineno for origin in fault.candidates]


@pytest.mark.real_gpu("only the real cuSPARSE reads a matrix's indices")
def test_a_sparse_matrix_with_a_wild_column():
    rows, columns = torch.tensor([0, 1, 1], device="cuda"), torch.tensor([2**40], device="cuda")
    sparse = torch.sparse_csr_tensor(rows, columns, ones(1), (2, 2), check_invariants=False)
    dense = ones(2, 2)
    fault = fault_in(lambda: sparse @ dense, sync=True)
    assert fault.certainty == "exact" and "call cusparseSpMM" in str(fault)


@either_order
@pytest.mark.real_gpu("XLA is not simulated")
def test_xla_is_recorded(used_before):
    """XLA clamps every index, so the fault is PyTorch's, and XLA's launch comes just before it."""
    if not any(name.startswith("jax_cuda") for _, name, _ in pkgutil.iter_modules()):
        pytest.skip("JAX's CUDA plugin is not installed")
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_PLATFORMS="cuda")
    if not used_before:
        cudadbg.watch(checks=False)
    import jax

    double, x = jax.jit(lambda x: 2 * x), jax.device_put(np.arange(4.0))
    assert double(x).tolist() == [0, 2, 4, 6]
    y, bad = ones(), torch.tensor([9], device="cuda")

    def run():
        double(x).block_until_ready()
        y.index_fill_(0, bad, 0)

    fault = fault_in(run)
    assert body_line(run) in [origin.lineno for origin in fault.candidates]


@pytest.mark.simulator
def test_a_synchronous_copy_is_recorded():
    import cudasim
    from cudasim import raw

    x = ones().double()

    def run():
        raw.status("cuMemcpyDtoD_v2", x.data_ptr(), x.data_ptr() + 16, 8)
        x + 1

    cudasim.fault_on("cuMemcpyDtoD")
    fault = fault_in(run)
    assert caller_in_this_file(fault.origin) == body_line(run)
    assert "call cuMemcpyDtoD_v2" in str(fault)


@pytest.mark.gpu
@versions.needs_cupy
@pytest.mark.slow
def test_cupy_alone_notices_a_fault_and_ends_cleanly(tmp_path):
    """Its errors have frames of Cython's, and its destructors call sys.excepthook at exit."""
    source = """
        import os, numpy, cupy, cudadbg
        from cupy_backends.cuda.api import runtime
        if os.environ.get("CUDASIM"):
            from cudasim import static_runtime
            static_runtime.replace(runtime.__file__)
        cudadbg.watch()
        code = 'extern "C" __global__ void store(float *x, long long i) { x[i] = 1; }'
        store, x = cupy.RawKernel(code, "store", ("-lineinfo",)), cupy.zeros(4, "float32")
        store((1,), (1,), (x, numpy.int64(2**40)))
        print(x)
    """
    report = children.script(tmp_path, source).stderr
    assert 'script.py", line 9, in <module>\n      store((1,)' in report
    assert "script.py:10, `print(x)`" in report and "Error in sys.excepthook" not in report
