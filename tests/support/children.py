"""Running test code in another process."""

import functools
import gc
import multiprocessing
import os
import subprocess
import sys
import textwrap
import traceback
from pathlib import Path

import pytest

from . import ROOT

TIMEOUT = 300


@functools.cache
def _forkserver():
    # It imports PyTorch once and never starts CUDA, so a fresh child takes milliseconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "numpy", "torch", "torch._dynamo"])
    return context


def _main(pipe, function, args, kwargs):
    # The collector skips what was inherited. Walking PyTorch's objects would copy all their pages.
    gc.freeze()
    # Processes that the test starts should get the default method, as in a user's program.
    multiprocessing.set_start_method(None, force=True)
    try:
        pipe.send(("returned", function(*args, **kwargs)))
    except pytest.skip.Exception as skip:
        pipe.send(("skipped", str(skip)))
    except BaseException as error:
        report = traceback.TracebackException.from_exception(error)
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        plain = (str, int, float, tuple, BaseException)
        shown = [f"{k} = {v!s:.1500}" for k, v in frame.f_locals.items() if isinstance(v, plain)]
        pipe.send(("failed", "".join(report.format()) + "\n".join(shown)))


def call(function, /, *args, **kwargs):
    """Returns function(...), run in a process that has imported PyTorch but not started CUDA."""
    receiver, sender = _forkserver().Pipe(duplex=False)
    child = _forkserver().Process(target=_main, args=(sender, function, args, kwargs))
    child.start()
    sender.close()
    try:
        if not receiver.poll(TIMEOUT):
            pytest.fail(f"the child did not finish in {TIMEOUT} s")
        try:
            outcome, value = receiver.recv()
        except EOFError:
            child.join()
            pytest.fail(f"the child died with status {child.exitcode}")
    finally:
        child.kill()
        child.join()
        receiver.close()
    if outcome == "skipped":
        pytest.skip(value)
    if outcome == "failed":
        pytest.fail(value, pytrace=False)
    return value


def environment(base=None, **extra):
    """For a fresh interpreter that can import this process's cudadbg, and `support`."""
    import cudadbg

    result = {**(os.environ if base is None else base), **extra}
    paths = [result.get("PYTHONPATH"), Path(cudadbg.__file__).parents[1], ROOT / "tests"]
    result["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    return result


def python(*arguments, env=None, **options):
    """Runs a fresh interpreter. Importing PyTorch there takes seconds: prefer `call`."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        **options,
    )


def script(folder, source, *arguments, **options):
    """Runs `source` as the file script.py, so that it has source lines."""
    path = Path(folder, "script.py")
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return python(path, *arguments, cwd=folder, **options)
