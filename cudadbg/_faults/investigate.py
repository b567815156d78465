"""BadValue a dead context, and turning what is known of it into DeviceFault."""

import copy
import dataclasses
import math
import os
import threading
import time

from .. import _origin
from .._bad_values import message as bad_value_message
from .._catalog import error_codes
from .._errors import latest
from .._errors.types import CheckError, DeviceFault, Error, GpuUnavailable
from .._gpu import xid
from .._native import core
from .._process import identity, threads
from .._reports import switch as reports
from .._text import layout
from .._torch import state as torch_state
from . import guilty_gpu, message

LEGACY_STREAM = 1

# An exception that is already on its way out is not held up for long by a stuck GPU.
_SECONDS_TO_WAIT_AFTER_AN_ERROR = 10.0


@dataclasses.dataclass(frozen=True)
class _Account:
    """What was known of a dead context when it was first noticed. Nothing later changes it."""

    device: int
    code: int
    certainty: str
    origin: _origin.Origin | None
    candidates: tuple[_origin.Origin, ...]
    noticed_at: _origin.Origin | None
    lines: list[str | None]
    check: CheckError | None = None
    rivals: tuple[int, ...] = ()  # other GPUs that it may have come from


_first: _Account | None = None
_investigating = threading.RLock()


def forget() -> None:
    global _first, _investigating
    _first, _investigating = None, threading.RLock()
    core.forget_fault()


os.register_at_fork(after_in_child=forget)


def devices_in_use() -> list[int]:
    return [device for device in range(identity.device_count()) if core.has_context(device)]


def sticky_code(device: int) -> int | None:
    """The error that has killed this device's context, if the driver knows of one yet."""
    codes = []
    for _ in range(2):
        try:
            core.probe(device)
        except core.DriverError as error:
            codes.append(error.args[1])
        if not codes or codes[-1] in error_codes.STICKY:
            return codes[-1] if codes else None
    # An unlisted code counts only if it repeats, and is not one that comes and goes.
    passing = (error_codes.OUT_OF_MEMORY, error_codes.NOT_INITIALIZED, 4, 201, 500)
    return codes[0] if codes == codes[:1] * 2 and codes[0] not in passing else None


def find_dead() -> tuple[int, int] | None:
    """(device, code) of a dead context. It does not wait, and is safe during a capture."""
    try:
        devices = devices_in_use()
    except core.DriverError as error:
        _, code, device = error.args
        return (device, code) if code in error_codes.STICKY else None
    return next(((device, code) for device in devices if (code := sticky_code(device))), None)


def _other_deaths(noticed_on: int) -> dict[int, int]:
    """The sticky error of each other GPU that has one."""
    try:
        others = [device for device in devices_in_use() if device != noticed_on]
    except core.DriverError:
        return {}
    return {device: code for device in others if (code := sticky_code(device))}


def possibly_guilty(dead: list[int]) -> list[int]:
    """The GPUs, of those that are dead, that the fault may have come from. The likeliest leads."""
    if _first and _first.device in dead:
        return [_first.device, *(device for device in _first.rivals if device in dead)]
    choice = guilty_gpu.choose(dead)
    return [choice.device, *choice.rivals]


def _investigate(noticed_on: int, code: int, error: BaseException | None) -> _Account:
    dead = {noticed_on: code, **_other_deaths(noticed_on)}
    device, evidence, rivals = guilty_gpu.choose(list(dead))
    code = dead[device]
    alive_at = _origin.from_stack(core.last_seen_alive(device))
    refused = evidence.first_refused.origins() if evidence.first_refused else []
    noticed_at = _origin.of_exception(error) or next(iter(refused), None) or _origin.here()
    known = error_codes.sticky(code)
    events = {gpu: event for gpu in (device, *dead) if (event := xid.hardware_event(gpu))}
    # Only a program asserts, whatever else has happened to the GPU.
    for gpu, fatal in events.items():
        if fatal.stops_the_gpu and code != error_codes.ASSERT:
            lines: list[str | None] = [fatal.text, error_codes.HARDWARE_ADVICE]
            return _Account(gpu, dead[gpu], "unknown", None, (), noticed_at, lines)
    event, doubt = events.get(device), guilty_gpu.doubt(rivals)
    if known.hardware:
        lines = [event.text if event else known.meaning, doubt, error_codes.HARDWARE_ADVICE]
        return _Account(device, code, "unknown", None, (), noticed_at, lines, rivals=rivals)
    certainty = "window" if evidence.certainty == "unknown" and alive_at else evidence.certainty
    origin = next(iter(evidence.culprit.origins()), None) if evidence.culprit else None
    lines_on_cause = message.cause(code, evidence, alive_at)
    lines_on_cause.insert(-1, doubt)
    if event:
        lines_on_cause.insert(-1, f"{event.text} That may have nothing to do with this fault.")
    failed = latest.take(lambda bad_value: guilty_gpu.is_cause(bad_value, device))
    check = bad_value_message.describe(failed[0], late=True) if failed else None
    if check:
        lines_on_cause[:0] = [
            *message.failed_check(check),
            *bad_value_message.also_failed(failed[1:]),
        ]
    candidates = evidence.candidates()
    return _Account(
        device, code, certainty, origin, candidates, noticed_at, lines_on_cause, check, rivals
    )


def build(
    device: int, code: int, noticer: str | None, error: BaseException | None = None
) -> DeviceFault:
    """`noticer` names the cudadbg call that met the fault, such as "transfer", if one did.

    `error` is the framework's exception, if there is one.
    """
    global _first
    with _investigating:  # once only, as it takes the failed checks that explain the fault
        account = _first = _first or _investigate(device, code, error)
    title = error_codes.sticky(account.code).title
    *blame, meaning = account.lines
    text = layout.message(
        f"{title} on cuda:{account.device} (CUDA error {account.code})",
        *blame,
        *message.noticing(account.noticed_at, account.origin, noticer),
        meaning,
        *identity.after_a_fault(),
    )
    fault = DeviceFault(
        text,
        code=account.code,
        device=account.device,
        certainty=account.certainty,
        origin=account.origin,
        candidates=account.candidates,
        noticed_at=account.noticed_at,
        check=copy.copy(account.check),
    )
    reports.failed(fault)
    return latest.note(fault)


def behind(error: BaseException | None, *, wait: bool = False) -> DeviceFault | None:
    """The fault behind an exception. Its text is not trusted: the contexts are probed."""
    if not isinstance(error, Exception) or isinstance(error, DeviceFault):
        return None
    if wait:
        try:
            for device in devices_in_use():
                wait_for_device(device, _SECONDS_TO_WAIT_AFTER_AN_ERROR)
        except core.DriverError:
            pass  # the probe below tells whether that was a fault
    dead = find_dead()
    return None if dead is None else build(*dead, None, error)


def last_error() -> CheckError | DeviceFault | None:
    """The first fault that killed a context, or else the latest failed check. It never waits."""
    if not isinstance(latest.last(), DeviceFault) and (dead := find_dead()):
        build(*dead, None)
    return latest.last()


def from_driver_error(call: str, code: int, device: int, noticer: str) -> Error:
    if identity.is_bad_fork():
        return GpuUnavailable(error_codes.FORK_ADVICE)
    if dead := (device, code) if code in error_codes.STICKY else find_dead():
        return build(*dead, noticer)
    if call == "dlopen":
        return GpuUnavailable(
            "This array says that it is on a GPU, but no NVIDIA driver (libcuda.so.1) was found."
        )
    advice = error_codes.DRIVER_ADVICE.get(code, error_codes.UNKNOWN_DRIVER_ADVICE)
    if code == error_codes.NOT_INITIALIZED:
        advice = (
            "CUDA has not been started in this process. If it was forked from one that used the "
            "GPU, start it with multiprocessing's 'spawn' method instead."
        )
    name = core.error_name(code) or "an error"
    headline = f"The {noticer} could not use cuda:{device}: {call} returned {name} ({code})"
    return GpuUnavailable(layout.message(headline, advice), origin=_origin.here(), code=code)


def is_capturing(device: int, streams: list[int]) -> bool:
    known = (LEGACY_STREAM, *streams)
    return core.capture_is_open() or any(core.is_capturing(device, stream) for stream in known)


def _synchronize(device: int, seconds: float) -> bool:
    """On another thread, since the driver's own wait is deaf to Ctrl-C."""
    failures: list[tuple[object, ...]] = []

    def wait() -> None:
        try:
            core.synchronize(device)
        except core.DriverError as error:
            failures.append(error.args)

    finished = threads.run_until(time.monotonic() + seconds, wait)
    if failures:
        raise core.DriverError(*failures[0])
    return finished


def wait_for_device(device: int, seconds: float = math.inf) -> None:
    """Waits for all queued work, except during a capture, which a wait would spoil."""
    if is_capturing(device, torch_state.capture_streams(device)):
        core.probe(device)
    elif _synchronize(device, seconds):
        core.note_alive(device)


def wait_for_all(noticer: str) -> None:
    try:
        for device in devices_in_use():
            wait_for_device(device)
        return
    except core.DriverError as error:
        call, code, device = error.args
    raise from_driver_error(call, code, device, noticer)
