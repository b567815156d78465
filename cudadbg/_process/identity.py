"""What this process is: its rank in a job, and whether a fork has cut it off from CUDA."""

import os
import signal
import time

from .._catalog import error_codes
from .._native import core
from .._torch import state as torch_state
from . import lifecycle

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


class _State(lifecycle.State):
    is_isolated = False  # started by isolated()
    had_cuda_at_fork = False
    is_cut_off = False


state = _State()


def rank() -> int | None:
    for variable in _RANK_VARIABLES:
        if os.environ.get(variable, "").isdecimal():
            return int(os.environ[variable])
    return torch_state.distributed_rank()


def after_a_fault() -> tuple[str, ...]:
    """Says what a dead context means for this process, and what to do."""
    if state.is_isolated:
        return (error_codes.ISOLATED_CONTEXT_IS_LOST,)
    return error_codes.CONTEXT_IS_LOST, error_codes.HOW_TO_RESTART


def is_bad_fork() -> bool:
    # PyTorch also knows of a fork that came before cudadbg was imported.
    return state.is_cut_off or torch_state.is_bad_fork()


def is_unseen_bad_fork(deadline: float) -> bool:
    """Tests for a bad fork that neither cudadbg nor PyTorch saw. Raises TimeoutError.

    The driver answers alike before it has started and after a bad fork. Only starting it tells the
    two apart, so a copy of this process does that.
    """
    if torch_state.is_loaded() or not _may_be_a_fork():
        return False
    if (copy := os.fork()) == 0:
        try:
            driver = core.driver_state(True)
            os._exit(bool(driver and driver.code == error_codes.NOT_INITIALIZED))
        finally:
            os._exit(0)
    while not (ended := os.waitpid(copy, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(copy, signal.SIGKILL)
            os.waitpid(copy, 0)
            raise TimeoutError
        time.sleep(0.005)
    return os.waitstatus_to_exitcode(ended[1]) == 1


def _may_be_a_fork() -> bool:
    try:
        with open("/proc/self/stat", "rb") as stat:
            flags = int(stat.read().rpartition(b")")[2].split()[6])
    except OSError:
        return True
    return not flags or bool(flags & _FORKED_WITHOUT_EXEC)  # some sandboxes show no flags at all


def _before_fork() -> None:
    try:
        state.had_cuda_at_fork = state.is_cut_off or (not is_bad_fork() and core.device_count() > 0)
    except core.DriverError:
        state.had_cuda_at_fork = True


def _in_child() -> None:
    state.is_cut_off = state.had_cuda_at_fork


lifecycle.before_fork.append(_before_fork)
lifecycle.in_forked_child.append(_in_child)
