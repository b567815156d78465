"""Real bad pointers, and what the report says of each. blame_trials.py runs them.

Each kind returns a function that faults, and the words that the report should have.
"""

import contextlib

import torch

import cudadbg
from support import pointer_kernels

ACCUSATIONS = ("to host memory", "to another GPU", "freed after capture")


def host():
    copy, to, on_host = pointer_kernels.load(), torch.ones(4, device="cuda"), torch.ones(4)
    return lambda: copy(to, on_host), "argument 3 points to host memory"


def other_gpu():
    if torch.cuda.device_count() < 2:
        return None, None
    to, far = torch.ones(4, device="cuda:0"), torch.ones(4, device="cuda:1")
    copy = pointer_kernels.load()
    return lambda: copy(to, far), "argument 3 points to another GPU, cuda:1"


def freed():
    copy, to, graph = pointer_kernels.load(), torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    weight = torch.empty(2**23, device="cuda")  # large enough for a segment of its own
    copy(to, weight)
    with torch.cuda.graph(graph):
        copy(to, weight)
    graph.replay()
    del weight
    torch.cuda.empty_cache()
    return lambda keep=to: graph.replay(), "block of 32.0 MiB that was freed after capture"


def pinned():
    """A good pointer to the host, beside one to nowhere, which is no evidence of any kind."""
    copy, on_host = pointer_kernels.load(), torch.ones(4).pin_memory()
    return lambda: copy(0x7E0000000000, on_host), None


def trial(kind, turn):
    cudadbg.watch(checks=False)
    torch.ones(1, device="cuda")
    guilty, expected = globals()[kind]()
    if guilty is None:
        return {"verdict": "needs two GPUs"}
    with turn(), contextlib.suppress(RuntimeError):
        guilty()
        torch.cuda.synchronize()
    # Some systems let a GPU reach all host memory, or another GPU's.
    if not isinstance(fault := cudadbg.last_error(), cudadbg.DeviceFault):
        return {"verdict": "reachable" if kind in ("host", "other_gpu") else "no fault"}
    report = str(fault)
    if not any(words in report for words in ACCUSATIONS):
        verdict = "silent" if expected else "right"
    else:
        verdict = "right" if expected and expected in report else "wrong"
    return {"verdict": verdict, "certainty": fault.certainty, "code": fault.code, "report": report}
