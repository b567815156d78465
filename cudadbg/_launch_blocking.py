"""The usual mistakes in setting CUDA_LAUNCH_BLOCKING."""

import os
import re
import sys

NAME = "CUDA_LAUNCH_BLOCKING"

_HOW = (
    f"Restart, and put `import os; os.environ['{NAME}'] = '1'` before `import torch`, or start a "
    f"script with `{NAME}=1 python train.py`."
)
_SHELL_ESCAPE = re.compile(rf"system\(['\"]\s*(export\s+)?{NAME}=\S*\s*['\"]\)")


def describe(measured: bool | None) -> str:
    if measured:
        return "in effect (measured), so GPU work is slower"
    if measured is None:
        if NAME in os.environ:
            return f"set to {os.environ[NAME]!r}; not measured, which needs a live, idle context"
        state = "not set"
    elif NAME in os.environ:
        return "not in effect (measured)"
    else:
        state = "not in effect (measured)"
    return f"{state}. If you set it in a shell, it was not exported"


def mistake(measured: bool | None) -> str | None:
    if measured:
        return None
    value = os.environ.get(NAME)
    if value == "1":
        return None if measured is None else f"{NAME} was set too late: CUDA had started. {_HOW}"
    if value not in (None, "", "0"):
        return f"{NAME} is {value!r}, but CUDA defines only the value 1. {_HOW}"
    variables = getattr(sys.modules.get("__main__"), "__dict__", {})
    if NAME in variables:
        return f"{NAME} was set as a Python variable, which CUDA cannot see. {_HOW}"
    cells = variables.get("_ih", ())  # IPython's input history, with `!` lines turned into calls
    if any(_SHELL_ESCAPE.search(str(cell)) for cell in cells):
        return (
            f"{NAME} was set with `!`, in a shell that then exited, so it was not exported. {_HOW}"
        )
    return None
