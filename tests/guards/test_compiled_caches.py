"""Inductor's caches, which watched and plain runs share, with the compile pool left on."""

import contextlib
import io
import os
import runpy

import pytest

import cudadbg
from support import children, versions

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.slow, versions.needs_compiled_guards]

PROGRAM = """
import torch

@torch.compile
def look_up(table, ids):
    return table[ids] * 2
"""


def run(path, watches):
    """Gives the line of the error, whether the code came from the cache, and what was printed."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(path.parent / "cache")
    if watches:
        cudadbg.watch()
    look_up, table = runpy.run_path(path)["look_up"], torch.ones(4, device="cuda").requires_grad_()
    line = None
    with contextlib.redirect_stderr(io.StringIO()) as said:
        look_up(table, torch.tensor([1, 1]).cuda()).sum().backward()
        assert table.grad.tolist() == [0, 4, 0, 0]
        with pytest.raises(cudadbg.CheckError if watches else RuntimeError) as caught:
            look_up(table, torch.tensor([1, 4]).cuda()).sum().item()
    if watches:
        line = caught.value.origin.lineno
    else:
        assert "device-side assert" in str(caught.value)
    hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
    torch._inductor.async_compile.shutdown_compile_workers()
    return line, hits > 0, said.getvalue()


def test_neither_kind_of_run_gets_the_others_code_and_a_line_may_move(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(PROGRAM)
    assert children.call(run, path, False) == (None, False, "")
    assert children.call(run, path, True) == (6, False, "")
    assert children.call(run, path, True) == (6, True, "")
    path.write_text(f"\n\n{PROGRAM}")
    assert children.call(run, path, True) == (8, False, "")
    assert children.call(run, path, False) == (None, True, "")


@pytest.mark.child
def test_code_from_before_watch_is_told_of_once_and_the_advice_works():
    from support import compiling
    from support.guard_cases import ramp, t

    x, look_up, harmless = ramp(4), torch.compile(lambda x, i: x[i]), torch.compile(lambda x: -x)
    with compiling.afresh(), contextlib.redirect_stderr(io.StringIO()) as said:
        look_up(x, t([0, 1])), harmless(x)
        cudadbg.watch()
        harmless(x)
        assert not said.getvalue()
        look_up(x, t([0, 1])), look_up(x, t([0, 1]))
        assert said.getvalue().count("call torch.compiler.reset()") == 1
        torch.compiler.reset()
        assert compiling.failure(look_up, x, t([0, 4])).value == 4


@pytest.mark.child(unless_simulated=True)
def test_code_that_is_compiled_to_be_saved_has_nothing_of_ours():
    from torch.fx.experimental.proxy_tensor import make_fx

    from support import compiling
    from support.guard_cases import ramp, t

    inputs = [ramp(4), t([0, 1])]
    graph = make_fx(lambda x, i: (x[i],))(*inputs)
    with compiling.watching():
        _, (code,) = torch._inductor.utils.run_and_get_code(
            torch._inductor.standalone_compile, graph, inputs, dynamic_shapes="from_example_inputs"
        )
    assert "device_assert" in code and "cudadbg" not in code
