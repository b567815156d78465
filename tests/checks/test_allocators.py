"""Checks, guards and the recorder on memory from each of PyTorch's allocators.

The check first asks the driver whether an array's memory exists, and the answer takes a different
form for memory that is mapped piece by piece, or comes from a pool.
"""

import gc
import os

import pytest

import cudadbg
from support import children, next_line, versions

torch = pytest.importorskip("torch")

pytestmark = versions.needs_guards

SETTINGS = {
    "native": "expandable_segments:False",
    "expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}


def allocator_in_use():
    backend = torch.cuda.get_allocator_backend()
    if backend == "native" and any(each["is_expandable"] for each in torch.cuda.memory_snapshot()):
        return "expandable"
    return backend


def failure(function, *args):
    with pytest.raises(cudadbg.CheckError) as caught:
        function(*args)
    return caught.value.value, caught.value.index


def check_both_ends(count):
    labels = torch.zeros(count, dtype=torch.long, device="cuda")
    assert cudadbg.check_targets(labels, 10) is labels
    labels[-1] = 10
    assert failure(cudadbg.check_targets, labels, 10) == (10, (count - 1,))
    assert failure(cudadbg.check_targets, labels[count // 2 :], 10)[0] == 10


def check_in_a_graph():
    labels, graph = torch.zeros(8, dtype=torch.long, device="cuda"), torch.cuda.CUDAGraph()
    cudadbg.check_targets(labels + 1, 10)
    with torch.cuda.graph(graph):
        cudadbg.check_targets(labels + 1, 10, defer=True)
    graph.replay()
    cudadbg.flush()
    labels[5] = 9
    graph.replay()
    assert failure(cudadbg.flush) == (10, (5,))


def exercise(allocator):
    """Ends the process, since cudaMallocAsync aborts it if a tensor is freed after the fault."""
    x, bad = torch.ones(4, device="cuda"), torch.tensor([1, 4], device="cuda")
    assert allocator_in_use() == allocator
    # An expandable segment is mapped in pieces of 2 or 20 MiB. The larger spans three.
    for count in (5, 6 * 2**20, 7):
        check_both_ends(count)
        torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        check_both_ends(1000)
    print("checks", flush=True)

    for defer in (False, True):
        with pytest.raises(cudadbg.CheckError) as caught, cudadbg.watch(defer=defer):
            x[bad]
        assert (caught.value.value, x.sum().item()) == (4, 4)
    print("guards", flush=True)
    check_in_a_graph()
    print("graph", flush=True)

    gc.collect()
    cudadbg.watch(checks=False)
    with pytest.raises(RuntimeError):
        guilty = next_line()
        x.index_fill_(0, bad, 2)
        torch.cuda.synchronize()
    fault = cudadbg.last_error()
    assert fault.code == 710 and guilty in [origin.lineno for origin in fault.candidates], fault
    print("recorder", flush=True)
    os._exit(0)


@pytest.mark.parametrize(
    "allocator",
    [
        pytest.param("native", marks=pytest.mark.gpu),
        pytest.param("expandable", marks=pytest.mark.real_gpu("cuMemMap is not simulated")),
        pytest.param("cudaMallocAsync", marks=pytest.mark.real_gpu("pools are not simulated")),
    ],
)
def test_an_allocator(allocator):
    # PyTorch chooses as it is imported, so this takes a fresh interpreter.
    env = dict.fromkeys(["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"], SETTINGS[allocator])
    code = f"from checks import test_allocators; test_allocators.exercise({allocator!r})"
    done = children.python("-c", code, env=os.environ | env)
    assert done.stdout.split() == ["checks", "guards", "graph", "recorder"], done.stderr[-2000:]
    assert done.returncode == 0
