"""What each Python process below `cudadbg run` does as it starts."""

import json
import os

from . import _watch
from ._reports import switch as reports

SETTINGS = "CUDADBG_RUN"


def watch_as_told() -> None:
    if SETTINGS in os.environ:
        settings = json.loads(os.environ[SETTINGS])
        reports.set_default_folder(settings.pop("report_dir", None))
        _watch.watch(**settings)
