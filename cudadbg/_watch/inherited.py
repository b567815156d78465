"""What each Python process below `cudadbg run` does as it starts."""

import json
import os

from .._reports import switch as reports
from .api import asked_of_the_command, watch

SETTINGS = "CUDADBG_RUN"


def watch_as_told() -> None:
    if SETTINGS in os.environ:
        settings = json.loads(os.environ[SETTINGS])
        reports.state.default_folder = settings.pop("report_dir", None)
        asked_of_the_command.update({x: True for x in ("trace_nan", "rescue") if settings.get(x)})
        watch(**settings)
