"""Where the NaN or the infinity behind a failed check was born."""

from ..._bad_values.causes import Failure, Finding


def find(failure: Failure) -> Finding | None:
    return None
