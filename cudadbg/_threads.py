"""Running a call that may block for good, as any driver call can, without blocking the caller."""

import threading
import time
from collections.abc import Callable

# A signal may be handed to the other thread, and would then not end a join.
_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.05


def run_until(deadline: float, work: Callable[[], object]) -> bool:
    """Whether `work` ended by that time.monotonic(). If not, or on Ctrl-C, it is left running."""
    thread = threading.Thread(target=work, name="cudadbg-wait", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # no new threads while the interpreter exits
        work()
    while thread.is_alive() and (left := deadline - time.monotonic()) > 0:
        thread.join(min(_SECONDS_BETWEEN_SIGNAL_CHECKS, left))
    return not thread.is_alive()
