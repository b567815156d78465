"""Running a program to its end from a `child` test, with no new interpreter to import PyTorch."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

from . import children

_STDERR = "stderr.txt"


def _main(folder, program, args):
    os.chdir(folder)
    os.dup2(os.open(_STDERR, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.stderr = sys.__stderr__
    program(*args)


def run(folder, program, *args):
    """Gives the exit code and the stderr of program(*args), run in a fork in that folder."""
    process = multiprocessing.get_context("fork").Process(
        target=_main, args=(folder, program, args)
    )
    process.start()
    process.join(children.TIMEOUT / 2)
    process.kill()
    return process.exitcode, Path(folder, _STDERR).read_text()


def wait_until(condition):
    deadline = time.monotonic() + children.TIMEOUT / 5
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def wait_for_stderr(text):
    """In such a program, waits until that has been printed."""
    wait_until(lambda: text in Path(_STDERR).read_text())
