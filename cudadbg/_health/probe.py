"""Gathering the facts of a health report, on a thread that may never come back."""

import copy
import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import _origin
from .._catalog import error_codes
from .._gpu import contexts, nvml, streams
from .._native import core
from .._process import threads
from .._torch import state as torch_state
from . import torch_build
from .result import DeviceHealth

# The share of the timeout that the survey may use. The rest is for it to report back.
_SURVEY_SHARE = 0.9
# One early return proves that launches do not block. A late one may be a slow moment on the host.
_LAUNCH_TRIALS = 3

_CHILD = (
    "import sys; sys.path.insert(0, sys.argv[1]);"
    "from cudadbg._health import probe; probe.answer_parent()"
)


class _Driver(NamedTuple):
    code: int
    error_name: str | None
    cuda_version: int
    gpus: list[core.DeviceIdentity]


def _ask_driver(start: bool) -> _Driver | None:
    if (state := core.driver_state(start)) is None:
        return None
    try:
        code, gpus = state.code, list(map(core.identity, range(state.device_count)))
    except core.DriverError as error:
        code, gpus = error.code, []
    return _Driver(code, core.error_name(code), state.cuda_version, gpus)


def answer_parent() -> None:
    print(json.dumps(_ask_driver(start=True)))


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
    pytorch: torch_build.Build | None = None
    devices: list[DeviceHealth] = field(default_factory=list)

    def run(self, stage: Callable[[], None]) -> None:
        """Runs a stage, and sets `finished` unless time runs out."""
        try:
            stage()
        except (TimeoutError, subprocess.TimeoutExpired):
            return
        except core.DriverError as error:
            self.error_code = error.code
            self.error = f"{error.call} returned {core.error_name(self.error_code) or 'an error'}"
        except Exception as error:  # health() never raises
            self.error = f"the probe failed with {type(error).__name__}: {error}"
        self.finished = True

    def look(self) -> None:
        """Gathers all that needs no wait. It comes first, as a busy GPU may use up the time."""
        self._find_devices()
        for device in self.devices if self.started_here else ():
            self._probe(device)
        self.step = "NVIDIA's management library (NVML) did not answer"
        for device in self.devices:
            for name, value in nvml.read(device.bus_id).items():
                if name != "free_memory" or device.free_memory is None:
                    setattr(device, name, value)

    def read_build(self) -> None:
        self.pytorch = torch_build.installed()

    def _time_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left

    def _find_devices(self) -> None:
        driver = _ask_driver(start=False)
        if driver and driver.code != error_codes.NOT_INITIALIZED:
            self.started_here = True
        elif driver and not torch_state.is_loaded() and core.fork_is_cut_off(self._time_left()):
            self.forked = True  # by a fork that neither cudadbg nor PyTorch saw
            return
        else:
            self.step = "The NVIDIA driver did not start"
            driver = self._ask_a_child()
        if driver is None:
            self.has_driver = False
            return
        self.driver_cuda, self.error_code = driver.cuda_version, driver.code
        if self.error_code:
            self.error = f"it returned {driver.error_name or 'an error'}"
        cuda = f"{self.driver_cuda // 1000}.{self.driver_cuda % 1000 // 10}"
        self.devices = [
            DeviceHealth(index, name, bus_id, memory, (major, minor), driver_cuda=cuda)
            for index, (name, bus_id, memory, (major, minor)) in enumerate(driver.gpus)
        ]

    def _ask_a_child(self) -> _Driver | None:
        """Starts the driver in a child. Here it would fix CUDA's settings, and break any fork."""
        child = subprocess.run(
            [sys.executable, "-S", "-P", "-c", _CHILD, _origin.ABOVE_PACKAGE],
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
        answer = json.loads(child.stdout.splitlines()[-1])
        return _Driver(*answer) if answer else None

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
        """Waits for one live context's streams, and runs a kernel on it."""
        index = device.index
        self.step = f"cuda:{index} did not finish its queued work"
        try:
            if streams.anyone_is_capturing(index, capturable):
                device.context = "capturing"
                return
            device.context = "unresponsive"
            for stream in (streams.LEGACY, *filter(None, current)):
                if not core.wait_stream(index, stream, self._time_left()):
                    raise TimeoutError
            self._measure_launch_blocking(index)
            device.context = "alive"
        except core.DriverError as error:
            self._note_death(device, error)
            dead = contexts.dead()  # one fault ends them all
            for other in (other for other in self.devices if other.index in dead):
                other.context, other.error_code = "dead", other.error_code or dead[other.index]

    def _measure_launch_blocking(self, index: int) -> None:
        try:
            trials = (core.launch_returns_early(index) for _ in range(_LAUNCH_TRIALS))
            self.launch_blocking = not any(trials)
        except core.DriverError as error:
            if core.is_sticky(error.code) or index in contexts.dead():
                raise
            # The program's own kernels may still run, as when only the PTX compiler is off.
            self.launch_error = error.code

    def _note_death(self, device: DeviceHealth, error: core.DriverError) -> None:
        """Marks the GPU as dead, or raises `error` if it lives."""
        device.error_code = (
            error.code if core.is_sticky(error.code) else contexts.dead().get(device.index)
        )
        device.context = "dead" if device.error_code else "alive"
        if not device.error_code:
            raise error


def take_survey(seconds: float) -> Survey:
    """Runs each stage on a thread of its own, and returns within that time."""
    survey = Survey(deadline=time.monotonic() + seconds * _SURVEY_SHARE)
    give_up = survey.deadline + seconds * (1 - _SURVEY_SHARE) / 2
    threads.run_until(give_up, functools.partial(survey.run, survey.look))
    for device in survey.devices:
        if survey.finished and not survey.error and device.context == "alive":
            # PyTorch's current stream belongs to this thread, and asking for it before there is a
            # context would create one.
            current = torch_state.current_streams(device.index)
            capturable = torch_state.capture_streams(device.index)
            stage = functools.partial(survey.exercise, device, current, capturable)
            survey.finished = False
            threads.run_until(give_up, functools.partial(survey.run, stage))
    threads.run_until(give_up, survey.read_build)  # the disk may be slow
    snapshot = copy.deepcopy(survey)  # a stage that is late must not change the answer
    for device in snapshot.devices:
        if device.context == "alive" and snapshot.finished:
            core.note_alive(device.index)
    return snapshot
