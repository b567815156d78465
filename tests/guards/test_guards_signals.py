"""A guard leaves signal handlers to run after the op, unless it has waited for long."""

import contextlib
import io
import os
import signal
import sys
import threading
import warnings

import pytest

import cudadbg
from support import next_line, versions

torch = pytest.importorskip("torch")

from cudadbg._checks import stalls  # noqa: E402
from cudadbg._guards import demands  # noqa: E402
from cudadbg._guards.table import GUARDS  # noqa: E402
from support.guard_cases import (  # noqa: E402
    call_overload,
    start_training,
    t,
    without_arithmetic,
)

pytestmark = [pytest.mark.gpu, pytest.mark.child, pytest.mark.sanitized, versions.needs_guards]


class Timeout(RuntimeError):
    pass


def python_calls(function):
    """The files of the Python functions that run beneath `function`."""
    files = []

    def note(frame, event, _):
        if event == "call":
            files.append(frame.f_code.co_filename)

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return files


@pytest.mark.parametrize("defer", [False, True])
def test_a_plain_rule_that_passes_runs_no_python(defer):
    guards = [g for g in GUARDS if g.key == "CUDA" and not versions.torch_is_before(g.since)]
    calls = {
        (g, name): call_overload(g, name, False)[0] for g in guards for name in g.overloads.split()
    }
    x, rows = torch.ones(4, 4).cuda(), t([1, 0, 3, 2])
    expanded, turned = rows[:, None].expand(4, 4), t([[1, 0], [3, 2]]).t()
    mask = t([True])
    without_arithmetic()
    start_training()
    cudadbg.watch(defer=defer)
    x[rows]  # the first deferred check sets up the gate

    def enters_cudadbg(call):
        return any(map(cudadbg._origin.is_ours, python_calls(call)))

    plain = [name for (guard, name), call in calls.items() if guard.ranges and enters_cudadbg(call)]
    assert plain == []
    assert not enters_cudadbg(lambda: (x.gather(0, expanded), x[turned], x[rows.cpu()]))
    assert enters_cudadbg(lambda: x.masked_scatter(mask, x))
    cudadbg.flush()


def test_a_handler_waits_for_a_rule_in_python():
    """TorchScript would turn an exception that was raised inside the op into a RuntimeError."""
    warnings.simplefilter("ignore")
    source = "def f(x, ids, offsets):\n  return torch.embedding_bag(x, ids, offsets)\n"
    scripted, operands = torch.jit.CompilationUnit(source).f, (t([[1.0]]), t([0]), t([0]))
    without_arithmetic()
    cudadbg.watch()
    real, events = demands._plain, []

    def signal_inside_the_rule(value):
        os.kill(os.getpid(), signal.SIGUSR1)
        for _ in range(3):  # Python looks for signals as a loop turns
            events.append("rule")
        return real(value)

    def handler(*_):
        events.append("handler")
        sys.exit(3)

    demands._plain = signal_inside_the_rule
    signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(SystemExit):
        scripted(*operands)
        events.append("too late")
    assert events == ["rule"] * 15 + ["handler"]


def hang_and_signal(seconds):
    import cudasim

    cudasim.hang_stream()
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGUSR1)).start()


@pytest.mark.simulator
def test_a_short_wait_runs_no_handler():
    import cudasim

    x, ids = torch.ones(2).cuda(), t([1])
    without_arithmetic()
    cudadbg.watch()
    x.take(ids)
    files = []

    def signal_and_release():
        os.kill(os.getpid(), signal.SIGUSR1)
        threading.Timer(0.1, cudasim.release).start()

    def handler(_, frame):
        files.append(frame.f_code.co_filename)
        raise Timeout

    signal.signal(signal.SIGUSR1, handler)
    cudasim.hang_stream()
    threading.Timer(0.05, signal_and_release).start()
    with cudasim.launch_log() as log, pytest.raises(Timeout):
        x.take(ids)
    assert files == [__file__] and log[-1].kind == "kernel"


@pytest.mark.simulator
@pytest.mark.parametrize("rule", ["plain", "in Python"])
def test_in_a_long_wait_a_handler_finds_pytorch_as_the_program_left_it(rule):
    class Seen(torch.Tensor):
        pass

    x, ids, weight = torch.ones(2).cuda(), t([1]), torch.ones(1, requires_grad=True)
    on_host, bad = torch.ones(2), torch.tensor([5])
    call = (lambda: x.take(ids)) if rule == "plain" else lambda: ids.repeat_interleave(ids)
    cudadbg.watch()
    call()

    def handler(*_):
        import cudasim

        cudasim.release()
        assert (weight * 2).requires_grad and type(on_host.as_subclass(Seen) + 1) is Seen
        with pytest.raises(cudadbg.CheckError):
            x[bad]
        raise ValueError("the handler's own")

    signal.signal(signal.SIGUSR1, handler)
    hang_and_signal(0.05)
    with pytest.raises(ValueError, match="the handler's own"):
        call()
    assert call().item() == 1


@pytest.mark.simulator
def test_a_long_wait_says_once_what_it_is_and_its_advice_works():
    import cudasim

    x, ids = torch.ones(2).cuda(), t([1])
    without_arithmetic()
    cudadbg.watch()
    x.take(ids)
    stalls.SECONDS_BEFORE_NOTICE = 1

    class Stderr(io.StringIO):
        def flush(self):
            threading.Timer(0.1, cudasim.release).start()  # the wait goes on for several turns

    with contextlib.redirect_stderr(Stderr()) as said:
        cudasim.hang_stream()
        line = next_line()
        x.take(ids)
    (notice,) = said.getvalue().splitlines()
    assert "the guard of take at " in notice and f"signals.py:{line} has waited" in notice
    assert "`with cudadbg.watch(checks=False):`" in notice
    with cudadbg.watch(checks=False):
        cudasim.hang_stream()
        x.take(ids)
        cudasim.release()


@pytest.mark.simulator
@pytest.mark.parametrize("waiter", ["the replay of a guarded graph", "the optimizer step"])
def test_so_does_any_other_wait_that_a_guard_brings(waiter):
    import cudasim

    x, ids, graph, optimizer = (
        torch.ones(2).cuda(),
        t([1]),
        torch.cuda.CUDAGraph(),
        start_training(),
    )
    without_arithmetic()
    cudadbg.watch(defer=True)
    with torch.no_grad(), torch.cuda.graph(graph):
        x.take(ids)
    stalls.SECONDS_BEFORE_NOTICE = 0.01

    class Stderr(io.StringIO):
        def flush(self):
            cudasim.release()

    with contextlib.redirect_stderr(Stderr()) as said:
        cudasim.hang_stream()
        graph.replay() if "replay" in waiter else (x.take(ids), optimizer.step())
    assert said.getvalue().startswith(f"cudadbg: {waiter} at ")


@pytest.mark.simulator
def test_an_op_that_waits_for_the_gpu_itself_lets_other_threads_run():
    """PyTorch holds the GIL beneath a kernel in Python. Here only another thread ends the wait."""
    import cudasim

    x, mask, counts = torch.ones(2).cuda(), t([True, False]), t([1, 1])
    calls = [
        lambda: x[mask],
        lambda: x[torch.tensor([1])],
        lambda: x.repeat_interleave(counts),
        lambda: torch.segment_reduce(x, "sum", lengths=counts),
    ]
    cudadbg.watch()
    signal.alarm(60)
    for call in calls:
        expected = call().tolist()
        cudasim.hang_stream()
        threading.Timer(0.05, cudasim.release).start()
        assert call().tolist() == expected
