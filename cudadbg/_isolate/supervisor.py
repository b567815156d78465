"""isolated(): a small program that stands between the caller and the worker, and clears up.

It forks the worker. When that ends, or on SIGTERM, or when the caller has died, it kills whatever
descends from it. As a subreaper it inherits every orphan, even one in a session of its own. It is
run by path, and imports only the standard library.

Arguments: the caller's pid, the connection, a pipe for the worker's exit code, then sys.path.
"""

import contextlib
import ctypes
import glob
import os
import signal
import sys
import time
import types

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = {signal.SIGCHLD, signal.SIGINT, signal.SIGTERM}
_SECONDS_BETWEEN_LOOKS = 0.2

# These remove shared memory once its users have died, and then exit.
_CLEANERS = (b"resource_tracker import main", b"torch_shm_manager")
_SECONDS_FOR_CLEANERS = 5.0


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:  # the process has gone
        return b""


def _children() -> list[int]:
    me = [str(os.getpid()).encode()]
    pids = filter(str.isdecimal, os.listdir("/proc"))
    return [int(p) for p in pids if _read(f"/proc/{p}/stat").rpartition(b")")[2].split()[1:2] == me]


def _reap(ended: dict[int, int]) -> bool:
    """Notes the exit codes. Returns whether any child is left."""
    try:
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    except ChildProcessError:
        return False
    return True


def _kill_descendants(ended: dict[int, int]) -> None:
    """Kills children until none is left. Only their ids are safe from reuse until reaped."""
    patience = time.monotonic() + _SECONDS_FOR_CLEANERS
    while _reap(ended):
        for pid in _children():
            command = _read(f"/proc/{pid}/cmdline")
            if time.monotonic() > patience or not any(name in command for name in _CLEANERS):
                with contextlib.suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
        signal.sigtimedwait({signal.SIGCHLD}, _SECONDS_BETWEEN_LOOKS)


def _remove_torch_memory(pids: list[int], since: float) -> None:
    """Removes the shared memory that PyTorch had named for a batch when its worker was killed."""
    for pid in pids:
        for path in glob.glob(f"/dev/shm/torch_{pid}_*"):
            with contextlib.suppress(OSError):
                if os.stat(path).st_ctime >= since:
                    os.unlink(path)


def _supervise(worker: int, caller: int) -> int:
    started = time.time()
    ended: dict[int, int] = {}
    while _reap(ended) and worker not in ended and os.getppid() == caller:
        received = signal.sigtimedwait(_SIGNALS, _SECONDS_BETWEEN_LOOKS)
        if received and received.si_signo == signal.SIGTERM:
            break
        if received and received.si_signo == signal.SIGINT:
            os.kill(worker, signal.SIGINT)
    _kill_descendants(ended)
    _remove_torch_memory(list(ended), started)
    return ended[worker]


def _become_worker(connection: int, path: list[str]) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    # If memory runs out, the kernel should kill this process, not the one that holds the data.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    # With no file behind __main__, multiprocessing has nothing to run again.
    sys.modules["__main__"] = types.ModuleType("__main__")
    sys.path[:] = path
    from cudadbg._isolate.worker import main

    main(connection)


def main() -> None:
    caller, connection, status = map(int, sys.argv[1:4])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if not (worker := os.fork()):
        os.close(status)
        return _become_worker(connection, sys.argv[4:])
    os.close(connection)
    code = _supervise(worker, caller)
    with contextlib.suppress(BrokenPipeError):
        os.write(status, str(code).encode())
    os._exit(0)


if __name__ == "__main__":
    main()
