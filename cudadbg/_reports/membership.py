"""Who this process is, as far as a report must say: its host, its rank, and which run it is of."""

import os
import time
from typing import Any

from .._process import identity

# Both are inherited, which is how a spawned child learns that it is a child.
_LAUNCH = "CUDADBG_LAUNCH"
_OWNER = "CUDADBG_LAUNCH_OWNER"

_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_JOB_VARIABLES = (
    "SLURM_JOB_ID",
    "PMIX_NAMESPACE",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "MASTER_ADDR",
    "MASTER_PORT",
)

_started = time.time()
_is_worker: bool | None = None
# Remembered, since a `finally` often destroys the process group before the error is reported.
_group: tuple[int, int] | None = None


def fresh_environment() -> dict[str, str]:
    """For a program that is a run of its own."""
    return {name: value for name, value in os.environ.items() if name not in (_LAUNCH, _OWNER)}


def introduce() -> None:
    """A child that has its parent's rank, or like it has none, only works for that parent."""
    global _is_worker
    os.environ.setdefault(_LAUNCH, os.urandom(8).hex())
    if _is_worker is None:
        pid, _, rank = os.environ.get(_OWNER, "").partition(" ")
        _is_worker = rank == str(identity.rank()) and pid != str(os.getpid())
        if not _is_worker:
            os.environ[_OWNER] = f"{os.getpid()} {identity.rank()}"


def joined_group(rank: int, size: int) -> None:
    global _group, _is_worker
    _group, _is_worker = (rank, size), False
    os.environ[_OWNER] = f"{os.getpid()} {identity.rank()}"


def after_fork() -> None:
    global _started, _is_worker
    _started = time.time()
    if _is_worker is not None:
        _is_worker = True


def _launch() -> str:
    # torchrun makes a new folder for each attempt: .../attempt_0/<local rank>/error.json
    attempt = os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", "")))
    return attempt or os.environ.get(_LAUNCH, "")


def describe() -> dict[str, Any]:
    sizes = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    rank, size = _group or (identity.rank(), next((int(n) for n in sizes if n.isdecimal()), None))
    job = " ".join(f"{name}={os.environ[name]}" for name in _JOB_VARIABLES if name in os.environ)
    return {
        "host": os.uname().nodename,
        "pid": os.getpid(),
        "started": _started,
        "launch": _launch(),
        "job": job if rank is not None and (size or 0) > 1 else None,
        "rank": rank,
        "world_size": size,
        "worker": bool(_is_worker),
    }
