"""Child processes that hand over each result as they get it, and are stopped at a deadline."""

import contextlib
import ctypes
import fcntl
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import ROOT

DONE, RUNNING, CUT, NOT_REACHED = "done", "running", "cut: out of time", "not reached"
TIMED_OUT = "failed: timed out"
# Stands, among a child's arguments, for the path that record() appends to.
RECORDS = object()

_POLL_SECONDS = 0.01
_EXIT_SECONDS = 3
_LOG_BYTES = 3000
# A user's debugging settings would change the answers, and a dump could fill the disk.
_UNWANTED = ("CUDA_LAUNCH_BLOCKING", "CUDA_ENABLE_COREDUMP_ON_EXCEPTION")
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def record(**facts):
    """In a child: hands one result to the parent. Several processes may call it at once."""
    with open(os.environ["HARDWARE_RECORDS"], "ab", buffering=0) as records:
        records.write(json.dumps(facts).encode() + b"\n")


@contextlib.contextmanager
def alone():
    """In a trial: waits for its turn to measure, since a GPU time-slices its processes."""
    with open(Path(os.environ["HARDWARE_FILES"], "lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def environment(**extra):
    result = {name: value for name, value in os.environ.items() if name not in _UNWANTED}
    paths = [result.get("PYTHONPATH"), ROOT, ROOT / "tests"]
    return result | {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)} | extra


def verdict(statuses):
    """The status of a whole, from those of its parts."""
    statuses = list(statuses)
    if any(status.startswith("failed") for status in statuses):
        return "failed"
    if {CUT, NOT_REACHED} & set(statuses):
        return CUT
    return DONE if DONE in statuses or not statuses else statuses[0]


def _end_with_parent():
    """Or a child would go on faulting after the command had been killed."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


class Child:
    """Python with these arguments. Running for longer than `seconds` is a failure."""

    def __init__(self, *arguments, env=None, seconds=math.inf):
        self.arguments, self.env, self.seconds = arguments, env or environment(), seconds
        self.status, self.records, self.log = NOT_REACHED, [], ""
        self.exit_code = None

    def start(self):
        self._records = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._unfinished_line = b""
        self._limit = time.monotonic() + self.seconds
        path = self._records.name
        self._process = subprocess.Popen(
            [sys.executable, *(path if word is RECORDS else word for word in self.arguments)],
            cwd=ROOT,
            env=self.env | {"HARDWARE_RECORDS": path},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            process_group=0,
            preexec_fn=_end_with_parent,
        )
        self.status = RUNNING

    def poll(self):
        """Returns whether a record has arrived, or the child has ended."""
        self.exit_code = code = self._process.poll()
        if code is not None:
            stop([self], f"failed with status {code}" if code else DONE)
        elif time.monotonic() > self._limit:
            stop([self], TIMED_OUT)
        return self.status != RUNNING or self._read_records()

    def _read_records(self):
        *lines, self._unfinished_line = (self._unfinished_line + self._records.read()).split(b"\n")
        self.records += map(json.loads, lines)
        return bool(lines)

    def _collect(self, status):
        self._read_records()
        self._output.seek(max(os.fstat(self._output.fileno()).st_size - _LOG_BYTES, 0))
        self.status, self.log = status, self._output.read().decode(errors="replace")
        self._records.close()
        self._output.close()


def stop(children, status=CUT):
    """Kills the children and what they started. One that is stuck in the driver is left behind."""
    running = [child for child in children if child.status == RUNNING]
    for child in running:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child._process.pid, signal.SIGKILL)
    patience = time.monotonic() + _EXIT_SECONDS
    for child in running:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child._process.wait(max(patience - time.monotonic(), 0))
        child._collect(status)


def follow(children, deadline, width=1):
    """Runs `width` children at a time, until `deadline` on time.monotonic().

    Yields whenever a record has arrived or a child has ended, and once more at the end.
    """
    waiting, running = list(children), []
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < width:
                running.append(waiting.pop(0))
                running[-1].start()
            time.sleep(_POLL_SECONDS)
            news = [child.poll() for child in running]
            running = [child for child in running if child.status == RUNNING]
            if any(news):
                yield
    finally:
        stop(running)
    yield


def finish(child, deadline):
    for _ in follow([child], deadline):
        pass
    return child
