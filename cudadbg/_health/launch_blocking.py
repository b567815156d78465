"""The usual mistakes in setting CUDA_LAUNCH_BLOCKING."""

import re
import sys

NAME = "CUDA_LAUNCH_BLOCKING"

_HOW = (
    f"Restart, and put `import os; os.environ['{NAME}'] = '1'` before `import torch`, or start a "
    f"script with `{NAME}=1 python train.py`."
)
# As IPython's history has `!export ...` and `%%bash`. `!NAME=1 python train.py` is no mistake.
_IN_A_SUBSHELL = re.compile(
    rf"""system\(['"]\s*(export\s+)?{NAME}=\S*\s*['"]\)"""
    rf"""|run_cell_magic\('(ba)?sh(ell)?', '', '(export )?{NAME}=[^\s\\]*(\\n)*'\)"""
)


def describe(measured: bool | None, value: str | None) -> str:
    if measured:
        return "in effect (measured), so GPU work is slower"
    if value is None:
        state = "not set" if measured is None else "not in effect (measured)"
        return f"{state}. If you set it in a shell, it was not exported"
    if measured is None:
        return f"set to {value!r}; not measured, which needs a live, idle context"
    return "not in effect (measured)"


def mistake(measured: bool | None, value: str | None) -> str | None:
    if measured:
        return None
    if value == "1":
        return None if measured is None else f"{NAME} was set too late: CUDA had started. {_HOW}"
    if value not in (None, "", "0"):
        return f"{NAME} is {value!r}, but CUDA defines only the value 1. {_HOW}"
    variables = getattr(sys.modules.get("__main__"), "__dict__", {})
    if NAME in variables:
        return f"{NAME} was set as a Python variable, which CUDA cannot see. {_HOW}"
    cells = variables.get("_ih")  # IPython's input history
    if isinstance(cells, list) and any(_IN_A_SUBSHELL.search(str(cell)) for cell in cells):
        return f"{NAME} was set in a shell that then exited, so Python never saw it. {_HOW}"
    return None
