"""Gathering the facts of a health report, on a thread that may never come back."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._catalog import error_codes
from .._faults import investigate
from .._gpu import nvml
from .._native import core
from .._torch import state as torch_state

# One early return proves that launches do not block. A late one may be a slow moment on the host.
_LAUNCH_TRIALS = 3

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC

_CHILD = (
    "import sys; sys.path.insert(0, sys.argv[1]);"
    "from cudadbg._health import probe; probe.print_driver_facts()"
)


@dataclass
class DeviceHealth:
    """One GPU. None means that it is not known, or that this GPU keeps no such count."""

    index: int
    name: str
    bus_id: str
    total_memory: int
    compute_capability: tuple[int, int]
    free_memory: int | None = None
    driver: str | None = None
    driver_cuda: str | None = None  # the newest CUDA that the driver supports
    context: str = "none"  # or "alive", "capturing", "unresponsive", "dead"
    error_code: int | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    remapped_rows: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    lost: bool = False


def _driver_facts(start: bool) -> dict[str, Any] | None:
    state = core.driver_state(start)
    if state is None:
        return None
    code, count, version = state
    try:
        identities = [core.identity(device) for device in range(count)]
    except core.DriverError as error:
        code, identities = error.args[1], []
    return {"code": code, "name": core.error_name(code), "cuda": version, "gpus": identities}


def print_driver_facts() -> None:
    print(json.dumps(_driver_facts(start=True)))


def _may_be_a_fork() -> bool:
    try:
        with open("/proc/self/stat", "rb") as stat:
            flags = int(stat.read().rpartition(b")")[2].split()[6])
    except OSError:
        return True
    return not flags or bool(flags & _FORKED_WITHOUT_EXEC)  # some sandboxes show no flags at all


@dataclass
class Survey:
    """Filled in step by step, so that it says how far it got if time runs out."""

    deadline: float

    finished: bool = False
    step: str = "The NVIDIA driver did not answer"  # what to say if time runs out now
    forked: bool = False
    has_driver: bool = True
    started_here: bool = False
    driver_cuda: int = 0
    error_code: int = 0
    error: str | None = None
    launch_blocking: bool | None = None
    launch_error: int = 0
    devices: list[DeviceHealth] = field(default_factory=list)

    def run(self, stage: Callable[[], None]) -> None:
        """Sets `finished` unless time runs out."""
        try:
            stage()
        except (TimeoutError, subprocess.TimeoutExpired):
            return
        except core.DriverError as error:
            call, self.error_code, _ = error.args
            self.error = f"{call} returned {core.error_name(self.error_code) or 'an error'}"
        except Exception as error:  # health() never raises
            self.error = f"the probe failed with {type(error).__name__}: {error}"
        self.finished = True

    def look(self) -> None:
        """The first stage: all that needs no wait, since a busy GPU may use up the time."""
        self._find_devices()
        for device in self.devices if self.started_here else ():
            self._probe(device)
        self.step = "NVIDIA's management library (NVML) did not answer"
        for device in self.devices:
            for name, value in nvml.read(device.bus_id).items():
                if name != "free_memory" or device.free_memory is None:
                    setattr(device, name, value)

    def _time_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left

    def _find_devices(self) -> None:
        facts = _driver_facts(start=False)
        if facts and facts["code"] != error_codes.NOT_INITIALIZED:
            self.started_here = True
        elif facts and not torch_state.is_loaded() and _may_be_a_fork() and self._fork_is_cut_off():
            self.forked = True
            return
        else:
            self.step = "The NVIDIA driver did not start"
            facts = self._ask_a_child()
        if facts is None:
            self.has_driver = False
            return
        self.driver_cuda, self.error_code = facts["cuda"], facts["code"]
        if self.error_code:
            self.error = f"it returned {facts['name'] or 'an error'}"
        cuda = f"{self.driver_cuda // 1000}.{self.driver_cuda % 1000 // 10}"
        self.devices = [
            DeviceHealth(index, name, bus_id, memory, tuple(capability), driver_cuda=cuda)
            for index, (name, bus_id, memory, capability) in enumerate(facts["gpus"])
        ]

    def _fork_is_cut_off(self) -> bool:
        """For a fork that neither cudadbg nor PyTorch saw.

        The driver answers alike before it has started and after a bad fork. Only starting it tells
        the two apart, so a copy of this process does that.
        """
        if (copy := os.fork()) == 0:
            try:
                state = core.driver_state(True)
                os._exit(bool(state and state[0] == error_codes.NOT_INITIALIZED))
            finally:
                os._exit(0)
        try:
            while not (ended := os.waitpid(copy, os.WNOHANG))[0]:
                time.sleep(min(0.005, self._time_left()))
        except TimeoutError:
            os.kill(copy, signal.SIGKILL)
            os.waitpid(copy, 0)
            raise
        return os.waitstatus_to_exitcode(ended[1]) == 1

    def _ask_a_child(self) -> Any:
        """Starting the driver here would fix CUDA's settings, and break every later fork."""
        home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        child = subprocess.run(
            [sys.executable, "-S", "-P", "-c", _CHILD, home],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=self._time_left(),
            check=False,
        )
        if child.returncode:
            reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(
                f"starting the driver ended with status {child.returncode}. {reason}"
            )
        return json.loads(child.stdout.splitlines()[-1])

    def _probe(self, device: DeviceHealth) -> None:
        try:
            if not core.has_context(device.index):
                return
            self.step = f"cuda:{device.index} did not answer"
            device.context = "unresponsive"  # until it answers
            device.free_memory = core.probe(device.index)
        except core.DriverError as error:
            self._note_death(device, error)
        else:
            device.context = "alive"

    def exercise(self, device: DeviceHealth, current: list[int], capturable: list[int]) -> None:
        """The later stages, one for each live context. The lists hold streams."""
        index = device.index
        self.step = f"cuda:{index} did not finish its queued work"
        try:
            if investigate.is_capturing(index, capturable):
                device.context = "capturing"
                return
            device.context = "unresponsive"
            for stream in (investigate.LEGACY_STREAM, *filter(None, current)):
                if not core.wait_stream(index, stream, self._time_left()):
                    raise TimeoutError
            self._measure_launch_blocking(index)
            device.context = "alive"
        except core.DriverError as error:
            self._note_death(device, error)
            for other in self.devices:  # one fault ends them all
                if other.context in ("alive", "capturing"):
                    self._probe_again(other)

    def _probe_again(self, device: DeviceHealth) -> None:
        if code := investigate.sticky_code(device.index):
            device.context, device.error_code = "dead", code

    def _measure_launch_blocking(self, index: int) -> None:
        try:
            trials = (core.launch_returns_early(index) for _ in range(_LAUNCH_TRIALS))
            self.launch_blocking = not any(trials)
        except core.DriverError as error:
            if error.args[1] in error_codes.STICKY or investigate.sticky_code(index):
                raise
            # The program's own kernels may still run, as when only the PTX compiler is off.
            self.launch_error = error.args[1]

    @staticmethod
    def _note_death(device: DeviceHealth, error: core.DriverError) -> None:
        code = error.args[1]
        device.error_code = (
            code if code in error_codes.STICKY else investigate.sticky_code(device.index)
        )
        if device.error_code is None:
            device.context = "alive"
            raise error
        device.context = "dead"
