"""A module that another thread is still importing is in sys.modules, with most names missing."""

import pytest

from support import children

# What follows this runs while the other thread is held early in the module's __init__.py.
HALF_IMPORTED = """
import sys, threading, time
import cudadbg

name, held = sys.argv[1], threading.Event()

def hold(event, arguments):
    if event == "import" and arguments[0].startswith(f"{name}.") and not held.is_set():
        held.set()
        time.sleep(1)

assert name not in sys.modules
sys.addaudithook(hold)
threading.Thread(target=__import__, args=(name,)).start()
held.wait()
"""


def output_of(name, *lines):
    result = children.python("-c", HALF_IMPORTED + "\n".join(lines), name)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("cudadbg.check_targets([1, 2], 3)", "[1, 2]"),
        ("cudadbg.to_host([range(2), Exception()])", "[range(0, 2), Exception()]"),
        ("cudadbg.isolated(str, range(2))", "range(0, 2)"),
    ],
)
def test_numpy(call, expected):
    assert output_of("numpy", f"print({call})") == expected


def test_threads_whose_first_checks_all_import_numpy():
    code = """
from concurrent.futures import ThreadPoolExecutor
import cudadbg
print(*ThreadPoolExecutor(8).map(cudadbg.check_finite, range(8)))
"""
    result = children.python("-c", code)
    assert (result.stdout, result.stderr) == ("0 1 2 3 4 5 6 7\n", "")


def test_watch_waits_for_pytorch_and_then_hooks_it():
    hooked = output_of(
        "torch",
        "cudadbg.watch(checks=False)",
        "import torch",
        "watched = torch.autograd._engine_run_backward",
        "cudadbg.unwatch()",
        "print(watched is not torch.autograd._engine_run_backward)",
    )
    assert hooked == "True"
