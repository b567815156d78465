"""Prevent and explain CUDA device-side asserts and illegal memory accesses."""

from ._checks.api import (
    check_finite,
    check_indices,
    check_range,
    check_targets,
    safe_indices,
    safe_targets,
)
from ._checks.deferred import ensure_healthy, flush
from ._errors.types import CheckError, DeviceFault, Error
from ._explain.api import explain
from ._explain.result import Explanation
from ._faults.investigate import last_error
from ._health.api import Health, health
from ._isolate.api import isolated
from ._scan.api import scan_targets
from ._scan.result import ScanReport
from ._transfer.api import to_device, to_host, to_numpy
from ._watch.api import Watch, unwatch, watch
from ._watch.notebook import (
    load_ipython_extension,  # noqa: F401
    unload_ipython_extension,  # noqa: F401
)

__all__ = [
    "CheckError",
    "DeviceFault",
    "Error",
    "Explanation",
    "Health",
    "ScanReport",
    "Watch",
    "check_finite",
    "check_indices",
    "check_range",
    "check_targets",
    "ensure_healthy",
    "explain",
    "flush",
    "health",
    "isolated",
    "last_error",
    "safe_indices",
    "safe_targets",
    "scan_targets",
    "to_device",
    "to_host",
    "to_numpy",
    "unwatch",
    "watch",
]
