"""Which GPUs this process has a context on, and which of those are dead."""

from .._native import core
from .._process import identity


def dead() -> dict[int, int]:
    """Gives each dead context's error, by GPU. It does not wait, and is safe during a capture."""
    return {} if identity.is_bad_fork() else core.dead_contexts()


def in_use() -> list[int]:
    """Lists the GPUs on which this process has a context. It starts nothing."""
    count = 0 if identity.is_bad_fork() else core.device_count()
    return list(filter(core.has_context, range(count)))
