"""IPython and Jupyter, which never call sys.excepthook."""

import sys
from typing import Any

from . import _faults

_shell: Any = None


def _after_cell(result: Any) -> None:
    if fault := _faults.behind(getattr(result, "error_in_exec", None)):
        print(f"cudadbg.DeviceFault: {fault}", file=sys.stderr)


def start() -> None:
    global _shell
    if _shell is None and "IPython" in sys.modules:
        _shell = sys.modules["IPython"].get_ipython()
        if _shell is not None:
            _shell.events.register("post_run_cell", _after_cell)


def stop() -> None:
    global _shell
    if _shell is not None:
        _shell.events.unregister("post_run_cell", _after_cell)
        _shell = None
