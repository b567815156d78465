"""Which sample holds a bad value, or at least which batch was in use."""

from ..._bad_values.causes import Failure, Finding


def find(failure: Failure) -> Finding | None:
    return None


def find_non_finite(failure: Failure, tensor: object) -> Finding | None:
    """Names the samples behind the NaN or infinity in `tensor`, if it is a DataLoader's data."""
    return None
