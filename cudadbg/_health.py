"""health(): one status, and advice that works."""

import copy
import dataclasses
import os
import threading
import time
from typing import Any

from . import _catalog, _core, _health_view, _launch_blocking, _process, _torch
from ._survey import DeviceHealth, Survey

# The share of the timeout that the survey may use. The rest is for it to report back.
_SURVEY_SHARE = 0.9

_GET_A_GPU = (
    "Colab: Runtime > Change runtime type > a GPU. Kaggle: Settings > Accelerator. Docker: start "
    "the container with --gpus all."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Health:
    """The state of the CUDA runtime in this process. `launch_blocking` is None if not measured."""

    __module__ = "cudadbg"

    status: str
    devices: tuple[DeviceHealth, ...] = ()
    launch_blocking: bool | None = None
    advice: str = ""

    @property
    def ok(self) -> bool:
        return self.status in ("healthy", "unused")

    def to_dict(self) -> dict[str, Any]:
        devices = [
            {**vars(device), "compute_capability": list(device.compute_capability)}
            for device in self.devices
        ]
        return {**vars(self), "ok": self.ok, "devices": devices}

    def __repr__(self) -> str:
        return _health_view.text(self)

    def _repr_html_(self) -> str:
        return _health_view.html(self)


def health(*, timeout: float = 2.0) -> Health:
    """Report whether the GPU can be used, within `timeout` seconds.

    No state of the GPU makes it raise. It never creates a context or starts the driver here.
    """
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r:.60}.")
    if not timeout > 0:
        raise ValueError(f"timeout must be more than 0 seconds, but it is {timeout}.")
    if _process.is_bad_fork():
        return Health("forked", advice=_catalog.FORK_ADVICE)

    survey = _survey_within(min(timeout, 1e6))
    status, advice = _judge(survey, timeout)
    notes = [advice, *_other_advice(survey), _launch_blocking.mistake(survey.launch_blocking)]
    return Health(
        status, tuple(survey.devices), survey.launch_blocking, "\n".join(filter(None, notes))
    )


def _survey_within(timeout: float) -> Survey:
    started = time.monotonic()
    devices = range(_torch.device_count())
    survey = Survey(
        started + timeout * _SURVEY_SHARE,
        {device: _torch.current_streams(device) for device in devices},
        {device: _torch.capture_streams(device) for device in devices},
    )
    # Any driver call can block for good on a hung GPU.
    thread = threading.Thread(target=survey.run, name="cudadbg-health", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # no new threads while the interpreter exits
        survey.run()
    give_up = started + timeout * (1 + _SURVEY_SHARE) / 2
    while thread.is_alive() and time.monotonic() < give_up:
        thread.join(min(0.05, give_up - time.monotonic()))
    snapshot = copy.copy(survey)
    snapshot.devices = [copy.copy(device) for device in snapshot.devices]
    for device in snapshot.devices:
        if device.context == "alive" and snapshot.finished:
            _core.note_alive(device.index)
    return snapshot


def _hardware_trouble(device: DeviceHealth) -> str | None:
    if device.error_code and _catalog.sticky(device.error_code).hardware:
        return f"stopped with an error: {_catalog.sticky(device.error_code).title}"
    if device.lost:
        return "has fallen off the bus"
    if device.ecc_uncorrected:
        return f"has had {device.ecc_uncorrected} uncorrectable memory (ECC) error(s)"
    return "has bad memory that it could not remap" if device.remap_failed else None


def _judge(survey: Survey, timeout: float) -> tuple[str, str | None]:
    dead = next((device for device in survey.devices if device.error_code), None)
    restart = f"{_catalog.CONTEXT_IS_LOST}\n{_catalog.HOW_TO_RESTART}"
    for device in survey.devices:
        if trouble := _hardware_trouble(device):
            advice = f"cuda:{device.index} {trouble}. {_catalog.HARDWARE_ADVICE}"
            return "hardware_error", f"{advice}\n{restart}" if dead else advice
    if dead and dead.error_code:
        known = _catalog.sticky(dead.error_code)
        what = f"cuda:{dead.index} stopped with: {known.title} (CUDA error {dead.error_code})."
        return "poisoned", f"{what} {known.meaning}\n{restart}"
    if not survey.finished:
        return "unresponsive", (
            f"The GPU did not answer within {timeout:g} s. If it may just be busy or slow to "
            "start, ask again with a longer timeout. If not, a kernel or a collective is stuck, "
            f"and cannot be cancelled.\n{_catalog.HOW_TO_RESTART}"
        )
    if not survey.has_driver:
        return "no_driver", (
            f"No NVIDIA driver (libcuda.so.1) was found. {_GET_A_GPU} Your own machine: install "
            "the NVIDIA driver (for WSL2, on the Windows side)."
        )
    if survey.error and survey.error_code != _catalog.NO_DEVICE:
        advice = _catalog.DRIVER_ADVICE.get(survey.error_code, "Check that `nvidia-smi` works.")
        code = f" ({survey.error_code})" if survey.error_code else ""
        return "driver_error", f"The NVIDIA driver does not work: {survey.error}{code}. {advice}"
    if not survey.devices:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        if hidden is None:
            return "no_device", f"The driver sees no GPU. {_GET_A_GPU}"
        return "no_device", (
            f"The driver sees no GPU, and CUDA_VISIBLE_DEVICES is {hidden!r}. Unset it, or set it "
            "to a number that `nvidia-smi` lists, then restart Python."
        )
    in_use = any(device.context != "none" for device in survey.devices)
    return "healthy" if in_use else "unused", None


def _other_advice(survey: Survey) -> list[str | None]:
    from ._torch import build

    notes: list[str | None] = []
    pytorch = build.installed() if survey.devices else None
    for device in survey.devices:
        if pytorch:
            capability = device.compute_capability
            notes.append(build.problem(pytorch, device.name, capability, survey.driver_cuda))
        if device.remap_pending:
            notes.append(f"cuda:{device.index} has bad memory that a reboot will take out of use.")
    return list(dict.fromkeys(notes))
