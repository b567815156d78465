"""Loads the C core, and explains the usual reason when it is not there."""

import importlib
import os

try:
    core = importlib.import_module("cudadbg._core")
except ModuleNotFoundError as error:
    raise ImportError(
        f"cudadbg was imported from {os.path.dirname(__file__)}, where its C core has not been "
        "built for this Python. If that is a source checkout, it is hiding the installed cudadbg: "
        "run Python from another folder, or build it in place with `pip install -e .`"
    ) from error
