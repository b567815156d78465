"""last_error()."""

from .._errors import latest
from .._errors.types import CheckError, DeviceFault
from . import investigate


def last_error() -> CheckError | DeviceFault | None:
    """The first fault that killed a context, or else the latest failed check. It never waits."""
    if not isinstance(latest.last(), DeviceFault):
        investigate.find()
    if isinstance(error := latest.last(), DeviceFault):
        investigate.claim_report()
    return error
