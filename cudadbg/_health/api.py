"""health()."""

from .._catalog import error_codes
from .._process import identity
from .result import Health


def health(*, timeout: float = 2.0) -> Health:
    """Report whether the GPU can be used, within `timeout` seconds.

    No state of the GPU makes it raise. It never creates a context or starts the driver here.
    """
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r:.60}.")
    if not timeout > 0:
        raise ValueError(f"timeout must be more than 0 seconds, but it is {timeout}.")
    from . import probe, verdict

    if identity.is_bad_fork() or (survey := probe.take_survey(min(timeout, 1e6))).forked:
        return Health("forked", advice=error_codes.FORK_ADVICE)
    return verdict.judge(survey, timeout)
