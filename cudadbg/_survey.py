"""Gathering the facts of a health report, on a thread that may never come back."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from . import _catalog, _core, _faults, _nvml

# One early return proves that launches do not block. A late one may be a slow moment on the host.
_LAUNCH_TRIALS = 3

_CHILD = (
    "import sys; sys.path.insert(0, sys.argv[1]);"
    "from cudadbg import _survey; _survey.print_driver_facts()"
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
    context: str = "none"  # or "alive", "capturing", "unresponsive", "dead"
    error_code: int | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    remapped_rows: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    lost: bool = False


def _driver_facts(start: bool) -> dict[str, Any] | None:
    state = _core.driver_state(start)
    if state is None:
        return None
    code, count, version = state
    try:
        identities = [_core.identity(device) for device in range(count)]
    except _core.DriverError as error:
        code, identities = error.args[1], []
    return {"code": code, "name": _core.error_name(code), "cuda": version, "gpus": identities}


def print_driver_facts() -> None:
    print(json.dumps(_driver_facts(start=True)))


@dataclass
class Survey:
    """Filled in step by step, so that it says how far it got if time runs out."""

    deadline: float
    # PyTorch's current stream belongs to a thread, so the caller looks these up beforehand.
    current_streams: dict[int, list[int]]
    capture_streams: dict[int, list[int]]

    finished: bool = False
    has_driver: bool = True
    started_here: bool = False
    driver_cuda: int = 0
    error_code: int = 0
    error: str | None = None
    launch_blocking: bool | None = None
    devices: list[DeviceHealth] = field(default_factory=list)

    def run(self) -> None:
        try:
            self._find_devices()
            for device in self.devices:
                vars(device).update(_nvml.read(device.bus_id))
            # Dead contexts first: waiting on a busy GPU may use up all the time.
            in_use = [
                device for device in self.devices if self.started_here and self._probe(device)
            ]
            for device in in_use:
                self._exercise(device)
        except (TimeoutError, subprocess.TimeoutExpired):
            return
        except _core.DriverError as error:
            call, self.error_code, _ = error.args
            self.error = f"{call} returned {_core.error_name(self.error_code) or 'an error'}"
        except Exception as error:  # health() never raises
            self.error = f"the probe failed with {type(error).__name__}: {error}"
        self.finished = True

    def _time_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left

    def _find_devices(self) -> None:
        facts = _driver_facts(start=False)
        if facts and facts["code"] != _catalog.NOT_INITIALIZED:
            self.started_here = True
        else:
            facts = self._ask_a_child()
        if facts is None:
            self.has_driver = False
            return
        self.driver_cuda, self.error_code = facts["cuda"], facts["code"]
        if self.error_code:
            self.error = f"it returned {facts['name'] or 'an error'}"
        self.devices = [
            DeviceHealth(index, name, bus_id, memory, tuple(capability))
            for index, (name, bus_id, memory, capability) in enumerate(facts["gpus"])
        ]

    def _ask_a_child(self) -> Any:
        """Starting the driver here would fix CUDA's settings, and break every later fork."""
        home = os.path.dirname(os.path.dirname(__file__))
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

    def _probe(self, device: DeviceHealth) -> bool:
        """Whether the device has a context that is not known to be dead."""
        try:
            if not _core.has_context(device.index):
                return False
            device.context = "unresponsive"  # until it answers
            device.free_memory = _core.probe(device.index)
        except _core.DriverError as error:
            self._note_death(device, error)
            return False
        device.context = "alive"
        return True

    def _exercise(self, device: DeviceHealth) -> None:
        index = device.index
        try:
            if _faults.is_capturing(index, self.capture_streams.get(index, [])):
                device.context = "capturing"
                return
            device.context = "unresponsive"
            for stream in (
                _faults.LEGACY_STREAM,
                *filter(None, self.current_streams.get(index, [])),
            ):
                if not _core.wait_stream(index, stream, self._time_left()):
                    raise TimeoutError
            trials = (_core.launch_returns_early(index) for _ in range(_LAUNCH_TRIALS))
            self.launch_blocking = not any(trials)
            device.context = "alive"
        except _core.DriverError as error:
            self._note_death(device, error)

    @staticmethod
    def _note_death(device: DeviceHealth, error: _core.DriverError) -> None:
        code = error.args[1]
        device.error_code = code if code in _catalog.STICKY else _faults.sticky_code(device.index)
        if device.error_code is None:
            device.context = "alive"
            raise error
        device.context = "dead"
