"""Catching the error that a call must raise."""

import pytest


def failure(kind, function, *args, **kwargs):
    with pytest.raises(kind) as caught:
        function(*args, **kwargs)
    return caught.value
