"""Prevent and explain CUDA device-side asserts and illegal memory accesses."""

from ._checks.api import (
    check_finite,
    check_indices,
    check_range,
    check_targets,
    ensure_healthy,
    flush,
    safe_indices,
    safe_targets,
)
from ._errors.types import CheckError, DeviceFault, Error, GpuUnavailable
from ._explain.api import explain
from ._explain.result import Explanation
from ._faults.api import last_error
from ._health.api import health
from ._health.result import DeviceHealth, Health
from ._isolate.api import isolated
from ._origin import Origin
from ._scan.api import scan_targets
from ._scan.result import ScanReport
from ._transfer.api import to_device, to_host, to_numpy
from ._watch.api import Watch, unwatch, watch
from ._watch.api import load_ipython_extension as load_ipython_extension
from ._watch.api import unload_ipython_extension as unload_ipython_extension

__all__ = [
    "CheckError",
    "DeviceFault",
    "DeviceHealth",
    "Error",
    "Explanation",
    "GpuUnavailable",
    "Health",
    "Origin",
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
