"""What each Python process below `cudadbg run` does as it starts."""

import json
import os

from .._reports import switch as reports
from .api import watch

SETTINGS = "CUDADBG_RUN"


def watch_as_told() -> None:
    if SETTINGS in os.environ:
        settings = json.loads(os.environ[SETTINGS])
        reports.state.default_folder = settings.pop("report_dir", None)
        watch(**settings)
