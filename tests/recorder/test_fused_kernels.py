"""A fault in Inductor's code is put on the compiled call, with the kernel's lines as sources."""

import gc
import os
import runpy

import pytest

import cudadbg
from support import SIMULATED, children, faults, versions

torch = pytest.importorskip("torch")

from support.recording import body_line, fault_in, lines, ones  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# Backward has nodes called mul and sub, which are not the forward's. Two lines are alike.
MODEL = """\
def model(table, ids, weight):
    rows = table[ids]
    rows = rows.sin()
    out = rows @ weight
    out = (out - 1) * 3
    rows = out.tanh()
    rows = rows.sin()
    return rows
"""
LOOK_UP, FIRST_SINE, PRODUCT, SCALE, TANH, SECOND_SINE = range(2, 8)


def load(folder, name, source, **options):
    path = folder / f"{name}.py"
    path.write_text(source)
    return torch.compile(runpy.run_path(str(path))["model"], **options), str(path)


def use_cache(folder, pool=False):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")
    from torch._inductor import async_compile, config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    if SIMULATED:
        CachingAutotuner.bench = lambda *args, **kwargs: 1.0  # it would make thousands of launches
    config.compile_threads = 2 if pool else 1
    if pool:
        async_compile.AsyncCompile.wakeup()
        async_compile.AsyncCompile.wait_pool_ready()
        assert async_compile.AsyncCompile.use_process_pool()


def operands():
    return ones(8, 4).requires_grad_(), torch.tensor([1, 2], device="cuda"), ones(4, 4)


def cache_hits():
    return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]


def places(fault):
    return sorted((source.filename, source.lineno) for source in fault.sources)


def fault_in_forward(model, path, moved=0):
    table, ids, weight = operands()
    ids[1] = 99

    def run():
        out = model(table, ids, weight)
        out.sum().item()

    fault = fault_in(run, sync=not SIMULATED)
    report = str(fault)
    assert fault.code == 710 and fault.origin.frame == (__file__, body_line(run), "run")
    assert places(fault) == [(path, LOOK_UP + moved), (path, FIRST_SINE + moved)]
    assert "kernel triton_" in report and "rows = table[ids]" in report
    assert fault.sources[0].stack[-1] == fault.sources[0].frame
    assert fault.origin.frame in fault.sources[0].stack


def fault_in_backward(model, path, moved=0):
    table, ids, weight = operands()
    loss = model(table, ids, weight).sum()
    ids.data[1] = 99

    def run():
        loss.backward()
        table.grad.sum().item()

    fault = fault_in(run, sync=not SIMULATED)
    assert fault.code == 710 and fault.origin.frame == (__file__, body_line(run), "run")
    assert places(fault) == [(path, LOOK_UP + moved), (path, FIRST_SINE + moved)]


def train_once(model):
    model(*operands()).sum().backward()


def fill_cache(folder):
    use_cache(folder)
    train_once(load(folder, "first", MODEL)[0])


@pytest.mark.child
@versions.needs_fused_lines
def test_a_cold_cache_with_the_compile_pool_and_dynamic_shapes(tmp_path):
    cudadbg.watch(checks=False)
    use_cache(tmp_path, pool=True)
    model, path = load(tmp_path, "cold", MODEL, dynamic=True)
    try:
        train_once(model)
    finally:
        torch._inductor.async_compile.shutdown_compile_workers()
    assert cache_hits() == 0
    fault_in_forward(model, path)
    if SIMULATED:
        faults.revive()
        fault_in_backward(model, path)


def with_moved_lines(folder, used_before, cause_fault):
    if not used_before:
        cudadbg.watch(checks=False)
    use_cache(folder)
    model, path = load(folder, "moved", "# A new line.\n" + MODEL)
    train_once(model)
    assert cache_hits() == 2
    cause_fault(model, path, moved=1)


def kernels_and_their_lines(model, path):
    """Faults at each launch of a step in turn, and gives the lines for those of Inductor's."""
    import cudasim

    found = []
    for pattern, count in (("triton", 5), ("gemm", 2)):
        for skip in range(count):
            cudasim.fault_on(pattern, skip=skip)
            fault = fault_in(lambda: train_once(model))
            assert {source.filename for source in fault.sources} <= {path}
            found.append(sorted(lines(fault.sources)))
            faults.revive()
    return found


def with_edited_models(folder):
    use_cache(folder)
    first, last = [LOOK_UP, FIRST_SINE], [SCALE, TANH, SECOND_SINE]
    # Forward; backward, which fills a gradient with zeros before adding to it; the two products.
    right = [first, last, last, [LOOK_UP], first, [PRODUCT], [PRODUCT]]
    assert kernels_and_their_lines(*load(folder, "same", MODEL)) == right

    # This shares its generated files with the first. Only a forward's stack tells them apart.
    found = kernels_and_their_lines(*load(folder, "twin", MODEL))
    assert found == [first, last, [], [], [], [PRODUCT], []]

    # The cache's names for the nodes now belong to other lines.
    torch.compiler.reset()
    swapped = MODEL.replace("rows", "?").replace("out", "rows").replace("?", "out")
    found = kernels_and_their_lines(*load(folder, "swapped", swapped))
    assert all(set(some) <= set(every) for some, every in zip(found, right, strict=True)), found

    torch.compiler.reset()
    commented = MODEL.replace("\n", "  # edited\n")
    found = kernels_and_their_lines(*load(folder, "commented", commented))
    assert found[:5] == right[:5] and all(some in ([], [PRODUCT]) for some in found[5:])


@versions.needs_fused_lines
def test_a_cache_that_a_plain_run_has_filled_from_another_file(tmp_path):
    """Each fault is final on hardware, so each has a process."""
    children.call(fill_cache, tmp_path)
    children.call(with_moved_lines, tmp_path, False, fault_in_forward)
    children.call(with_moved_lines, tmp_path, True, fault_in_forward)
    children.call(with_moved_lines, tmp_path, True, fault_in_backward)
    if SIMULATED:
        children.call(with_edited_models, tmp_path)


@pytest.mark.child
@versions.needs_fused_lines
def test_two_lines_that_have_changed_places_since_the_cache_was_filled(tmp_path):
    use_cache(tmp_path)
    head, steps = "def model(x, w, a, b):\n", ["    x = x[a] @ w\n", "    x = x[b] @ w\n"]
    x, ids = ones(4, 4), torch.arange(4, device="cuda")
    for name, order in ("old", steps), ("new", steps[::-1]):
        model, _ = load(tmp_path, name, "".join([head, *order, "    return x\n"]))
        model(x, x + 1, ids, ids.clone())
    assert cache_hits() == 1
    bad = ids + 99
    fault = fault_in(lambda: model(x, x + 1, ids, bad), sync=True)
    assert [source.frame.source for source in fault.sources] == ["x = x[b] @ w"]


@pytest.mark.child
def test_a_function_that_is_hidden_by_gc_freeze_does_not_get_its_twins_lines(tmp_path):
    use_cache(tmp_path)
    source, x, ids = "def model(x, i):\n    return x[i].sin()\n", ones(4), torch.arange(4).cuda()
    first, second = (load(tmp_path, name, source)[0] for name in ("first", "second"))
    first(x, ids)
    gc.freeze()
    second(x, ids)
    bad = ids + 99
    fault = fault_in(lambda: first(x, bad), sync=True)
    assert fault.sources == () and "could not be told for certain" in str(fault)


@pytest.mark.child
def test_the_eager_backend_blames_the_call_and_not_the_def_line(tmp_path):
    model, _ = load(tmp_path, "model", "def model(x, i):\n    return x[i]\n", backend="eager")
    x, bad = ones(4), torch.tensor([9], device="cuda")

    def run():
        model(x, bad)

    assert fault_in(run, sync=True).origin.frame == (__file__, body_line(run), "run")
