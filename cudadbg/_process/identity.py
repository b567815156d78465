"""What this process is: its rank in a job, and whether a fork has cut it off from CUDA."""

import os

from .._catalog import error_codes
from .._native import core
from .._torch import state as torch_state

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")

is_isolated = False  # started by isolated()
_parent_had_cuda = False
_cut_off = False


def rank() -> int | None:
    for variable in _RANK_VARIABLES:
        if os.environ.get(variable, "").isdecimal():
            return int(os.environ[variable])
    return torch_state.distributed_rank()


def after_a_fault() -> tuple[str, ...]:
    """What a dead context means for this process, and what to do."""
    if is_isolated:
        return (error_codes.ISOLATED_CONTEXT_IS_LOST,)
    return error_codes.CONTEXT_IS_LOST, error_codes.HOW_TO_RESTART


def is_bad_fork() -> bool:
    # PyTorch also knows of a fork that came before cudadbg was imported.
    return _cut_off or torch_state.is_bad_fork()


def device_count() -> int:
    """How many GPUs the driver shows, if the program has started it. Starts nothing."""
    state = None if is_bad_fork() else core.driver_state(False)
    code, count, _ = state or (0, 0, 0)
    # Any other code means that the driver never started, and so that there is no context.
    if code in error_codes.STICKY or code == error_codes.OUT_OF_MEMORY:
        raise core.DriverError("cuDeviceGetCount", code, 0)
    return 0 if code else count


def _before_fork() -> None:
    global _parent_had_cuda
    try:
        _parent_had_cuda = _cut_off or device_count() > 0
    except core.DriverError:
        _parent_had_cuda = True


def _in_child() -> None:
    global _cut_off
    _cut_off = _parent_had_cuda


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
