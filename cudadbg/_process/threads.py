"""Running a call that may block for good, as any driver call can, without blocking the caller."""

import os
import threading
import time
from collections.abc import Callable

# A signal may be handed to the other thread, and would then not end a join.
_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.05

_MOST_SECONDS_TO_EXIT = 1.0
_SECONDS_BETWEEN_EXIT_CHECKS = 1e-5


def run_until(deadline: float, work: Callable[[], object]) -> bool:
    """Whether `work` ended by that time.monotonic(). If not, or on Ctrl-C, it is left running."""
    errors: list[Exception] = []

    def run() -> None:
        try:
            work()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="cudadbg-wait", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # no new threads while the interpreter exits
        work()
        return True
    while thread.is_alive() and (left := deadline - time.monotonic()) > 0:
        thread.join(min(_SECONDS_BETWEEN_SIGNAL_CHECKS, left))
    if thread.is_alive():
        return False
    _wait_for_exit(thread, min(deadline, time.monotonic() + _MOST_SECONDS_TO_EXIT))
    if errors:
        raise errors.pop()
    return True


def _wait_for_exit(thread: threading.Thread, deadline: float) -> None:
    """Waits until the thread has gone. Before Python 3.13, its destructors outlast join().

    A fork at that moment copies any lock that they hold, and the child hangs on it.
    """
    task = f"/proc/self/task/{thread.native_id}"
    while os.path.exists(task) and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_EXIT_CHECKS)
