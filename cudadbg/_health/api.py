"""health(): one status, and advice that works."""

import copy
import functools
import os
import time

from .._catalog import error_codes
from .._faults import investigate
from .._native import core
from .._process import identity, threads
from .._torch import state as torch_state
from . import launch_blocking, torch_build
from .probe import Survey
from .result import DeviceHealth, Health, Status

# The share of the timeout that the survey may use. The rest is for it to report back.
_SURVEY_SHARE = 0.9

_GET_A_GPU = (
    "Colab: Runtime > Change runtime type > a GPU. Kaggle: Settings > Accelerator. Docker: start "
    "the container with --gpus all."
)


_FORKED = Health("forked", advice=error_codes.FORK_ADVICE)


def health(*, timeout: float = 2.0) -> Health:
    """Report whether the GPU can be used, within `timeout` seconds.

    No state of the GPU makes it raise. It never creates a context or starts the driver here.
    """
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r:.60}.")
    if not timeout > 0:
        raise ValueError(f"timeout must be more than 0 seconds, but it is {timeout}.")
    if identity.is_bad_fork():
        return _FORKED

    started, seconds = time.monotonic(), min(timeout, 1e6)
    give_up = started + seconds * (1 + _SURVEY_SHARE) / 2
    survey = _survey_by(started + seconds * _SURVEY_SHARE, give_up)
    if survey.forked:
        return _FORKED
    builds: list[torch_build.Build | None] = []
    threads.run_until(
        give_up, lambda: builds.append(torch_build.installed())
    )  # the disk may be slow
    status, advice = _judge(survey, timeout)
    others = _other_advice(survey, status, builds[0] if builds else None)
    variable = os.environ.get(launch_blocking.NAME)
    notes = [advice, *others, launch_blocking.mistake(survey.launch_blocking, variable)]
    text = "\n".join(filter(None, notes))
    return Health(status, tuple(survey.devices), survey.launch_blocking, text, variable)


def _survey_by(deadline: float, give_up: float) -> Survey:
    survey = Survey(deadline)
    threads.run_until(give_up, functools.partial(survey.run, survey.look))
    for device in survey.devices:
        if survey.finished and not survey.error and device.context == "alive":
            # PyTorch's current stream belongs to this thread, and asking for it before there is a
            # context would create one.
            streams = (
                torch_state.current_streams(device.index),
                torch_state.capture_streams(device.index),
            )
            stage = functools.partial(survey.exercise, device, *streams)
            survey.finished = False
            threads.run_until(give_up, functools.partial(survey.run, stage))
    snapshot = copy.copy(survey)
    snapshot.devices = [copy.copy(device) for device in snapshot.devices]
    for device in snapshot.devices:
        if device.context == "alive" and snapshot.finished:
            core.note_alive(device.index)
    return snapshot


def _hardware_trouble(device: DeviceHealth) -> str | None:
    if device.lost:
        return "has fallen off the bus"
    if device.ecc_uncorrected:
        return f"has had {device.ecc_uncorrected} uncorrectable memory (ECC) error(s)"
    return "has bad memory that it could not remap" if device.remap_failed else None


def _hardware_advice(devices: list[DeviceHealth]) -> str | None:
    troubles = [f"cuda:{d.index} {bad}." for d in devices if (bad := _hardware_trouble(d))]
    return " ".join([*troubles, error_codes.HARDWARE_ADVICE]) if troubles else None


def _judge_death(devices: list[DeviceHealth], codes: dict[int, int]) -> tuple[Status, str]:
    """Gives the status and its cause. `codes` has the sticky error of each dead GPU."""
    first, *rivals = investigate.guilty_devices(list(codes))
    code, doubt = codes[first], error_codes.other_gpus(rivals)
    known = error_codes.fatal(code)
    # No bad memory explains an assert, or a program's fault on another GPU.
    suspects = [d for d in devices if known.hardware or d.index in (first, *rivals)]
    broken = _hardware_advice(suspects) if code != error_codes.ASSERT else None
    if known.hardware:
        # A memory error that stops a context is counted, so a lone count shows where it was.
        counted = [d.index for d in devices if d.index in codes and d.ecc_uncorrected]
        if code == error_codes.ECC_UNCORRECTABLE and len(counted) == 1:
            first, doubt = counted[0], None
        stopped = f"cuda:{first} stopped with an error: {known.title}."
        sentences = [stopped, doubt, broken or error_codes.HARDWARE_ADVICE]
        return "hardware_error", " ".join(filter(None, sentences))
    if broken:
        return "hardware_error", broken
    stopped = f"cuda:{first} stopped: {known.title} (CUDA error {code})."
    return "poisoned", " ".join(filter(None, [stopped, doubt, known.meaning]))


def _judge(survey: Survey, timeout: float) -> tuple[Status, str | None]:
    restart = "\n".join(identity.after_a_fault())
    if codes := {d.index: d.error_code for d in survey.devices if d.error_code}:
        status, what = _judge_death(survey.devices, codes)
        return status, f"{what}\n{restart}"
    if broken := _hardware_advice(survey.devices):
        return "hardware_error", broken
    if core.is_sticky(survey.error_code):  # met before any one device was asked
        known = error_codes.fatal(survey.error_code)
        what = f"A GPU stopped: {known.title} (CUDA error {survey.error_code}). {known.meaning}"
        return "hardware_error" if known.hardware else "poisoned", f"{what}\n{restart}"
    if not survey.finished:
        late = (
            f"{survey.step} within {timeout:g} s. It may just be busy or slow: ask again with a "
            "longer timeout."
        )
        if all(device.context == "none" for device in survey.devices):
            return "unresponsive", f"{late}\nIf `nvidia-smi` hangs too, reboot the machine."
        return "unresponsive", (
            f"{late}\nIf it never answers, a kernel or a collective is stuck, and cannot be "
            f"cancelled. {error_codes.HOW_TO_RESTART}"
        )
    if not survey.has_driver:
        return "no_driver", (
            f"No NVIDIA driver (libcuda.so.1) was found. {_GET_A_GPU} Your own machine: install "
            "the NVIDIA driver (for WSL2, on the Windows side)."
        )
    if survey.error and survey.error_code != error_codes.NO_DEVICE:
        advice = error_codes.DRIVER_ADVICE.get(survey.error_code, "Check that `nvidia-smi` works.")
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


def _other_advice(
    survey: Survey, status: Status, pytorch: torch_build.Build | None
) -> list[str | None]:
    notes = [torch_build.lacks_cuda(pytorch)] if pytorch else []
    for device in survey.devices:
        if pytorch:
            capability = device.compute_capability
            notes.append(torch_build.mismatch(pytorch, device.name, capability, survey.driver_cuda))
        if status == "poisoned" and (trouble := _hardware_trouble(device)):
            notes.append(f"Apart from that, cuda:{device.index} {trouble}.")
        if device.remap_pending:
            notes.append(f"cuda:{device.index} has bad memory that a reboot will take out of use.")
    if code := survey.launch_error:
        advice = error_codes.DRIVER_ADVICE.get(code, "")
        notes.append(f"cudadbg could not run its own kernel (CUDA error {code}). {advice}".strip())
    return list(dict.fromkeys(notes))
