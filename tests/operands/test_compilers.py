"""Kernels from Triton, Inductor, Numba and CuPy, whose names give no types."""

import pytest

import cudadbg
from support import faults, versions

torch = pytest.importorskip("torch")
cudasim = pytest.importorskip("cudasim")

from support import compiling, launchers  # noqa: E402
from support.graphs import captured, fault_after  # noqa: E402

pytestmark = [pytest.mark.simulator, pytest.mark.child, pytest.mark.slow]

FREED = "freed after capture"


COMPILERS = [
    pytest.param("numba", marks=versions.needs_cuda_core),
    pytest.param("cupy", marks=versions.needs_cupy),
]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_freed_table(compiler):
    name_a_freed_table(compiler)


def test_triton_and_inductor():
    """In one process, which imports the compilers once."""
    name_a_freed_table("triton")
    faults.revive()
    with compiling.afresh():
        spare_inductors_graphs()


def name_a_freed_table(compiler):
    cudadbg.watch(checks=False)
    table, out = torch.ones(2**23, device="cuda"), torch.ones(4, device="cuda")
    ids, look_up = torch.arange(4, device="cuda"), getattr(launchers, compiler)(asserts=False)

    def run():
        stream = torch.cuda.current_stream()
        if compiler != "cupy":
            return look_up(table, ids, out)
        with launchers.import_cupy().cuda.Stream.from_external(stream):
            return look_up(table, ids, out)

    run()
    graph = captured(run)
    cudasim.fault_on("graph")
    assert FREED not in str(fault_after(graph.replay))
    faults.revive()
    table = None
    torch.cuda.empty_cache()
    assert f"uses a block of 32.0 MiB that was {FREED}" in str(fault_after(graph.replay))


def spare_inductors_graphs():
    """They pass blocks to one another by design."""

    @torch.compile(mode="reduce-overhead")
    def model(x, weight):
        hidden = x @ weight
        torch._dynamo.graph_break()
        return hidden @ weight

    weight = torch.nn.Parameter(torch.ones(4, 4, device="cuda"))

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad():
            model(torch.ones(4, 4, device="cuda"), weight)

    for _ in range(3):
        step()
    torch.cuda.empty_cache()
    cudasim.fault_on("graph", skip=1)
    report = str(fault_after(step))
    assert "Inside the replayed CUDA graph" in report and FREED not in report
    assert "could not be told" not in report
