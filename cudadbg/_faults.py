"""Finding a dead context, and turning what is known of it into DeviceFault."""

import threading

from . import _catalog, _core, _origin, _process, _render, _torch
from ._errors import DeviceFault, Error, GpuUnavailable

LEGACY_STREAM = 1


def devices_in_use() -> list[int]:
    return [device for device in range(_process.device_count()) if _core.has_context(device)]


def sticky_code(device: int) -> int | None:
    """The error that has killed this device's context, if the driver knows of one yet."""
    codes = []
    for _ in range(2):
        try:
            _core.probe(device)
        except _core.DriverError as error:
            codes.append(error.args[1])
        if not codes or codes[-1] in _catalog.STICKY:
            return codes[-1] if codes else None
    # An unlisted code counts only if it repeats, and is not one that comes and goes.
    passing = (_catalog.OUT_OF_MEMORY, _catalog.NOT_INITIALIZED, 4, 201, 500)
    return codes[0] if codes == codes[:1] * 2 and codes[0] not in passing else None


def find_dead() -> tuple[int, int] | None:
    """(device, code) of a dead context. It does not wait, and is safe during a capture."""
    try:
        devices = devices_in_use()
    except _core.DriverError as error:
        _, code, device = error.args
        return (device, code) if code in _catalog.STICKY else None
    return next(((device, code) for device in devices if (code := sticky_code(device))), None)


def build(device: int, code: int, noticer: str) -> DeviceFault:
    """`noticer` names the cudadbg call that met the fault, such as "transfer"."""
    known = _catalog.sticky(code)
    noticed_at = _origin.here()
    alive_at = _origin.from_stack(_core.last_seen_alive(device))
    noticed = f" at {_render.place_and_source(noticed_at)}" if noticed_at else ""
    if known.hardware:
        window = None
    elif alive_at:
        window = (
            f"It happened after {_render.place_and_source(alive_at)}, where the GPU still worked."
        )
    else:
        window = "It happened at some point since this process started using the GPU."
    text = _render.message(
        f"{known.title} on cuda:{device} (CUDA error {code})",
        f"This {noticer}{noticed} only noticed the fault, which came from earlier GPU work.",
        window,
        known.meaning,
        _catalog.HARDWARE_ADVICE if known.hardware else None,
        _catalog.CONTEXT_IS_LOST,
        _catalog.HOW_TO_RESTART,
    )
    return DeviceFault(
        text,
        code=code,
        device=device,
        certainty="window" if alive_at and not known.hardware else "unknown",
        noticed_at=noticed_at,
    )


def from_driver_error(call: str, code: int, device: int, noticer: str) -> Error:
    if _process.is_bad_fork():
        return GpuUnavailable(_catalog.FORK_ADVICE)
    if dead := (device, code) if code in _catalog.STICKY else find_dead():
        return build(*dead, noticer)
    if call == "dlopen":
        return GpuUnavailable(
            "This array says that it is on a GPU, but no NVIDIA driver (libcuda.so.1) was found."
        )
    advice = _catalog.DRIVER_ADVICE.get(code, _catalog.UNKNOWN_DRIVER_ADVICE)
    if code == _catalog.NOT_INITIALIZED:
        advice = (
            "CUDA has not been started in this process. If it was forked from one that used the "
            "GPU, start it with multiprocessing's 'spawn' method instead."
        )
    name = _core.error_name(code) or "an error"
    headline = f"The {noticer} could not use cuda:{device}: {call} returned {name} ({code})"
    return GpuUnavailable(_render.message(headline, advice), origin=_origin.here())


def is_capturing(device: int, streams: list[int]) -> bool:
    return any(_core.is_capturing(device, stream) for stream in (LEGACY_STREAM, *streams))


def _synchronize(device: int) -> None:
    """On another thread, since the driver's own wait is deaf to Ctrl-C."""
    failures: list[tuple[object, ...]] = []

    def wait() -> None:
        try:
            _core.synchronize(device)
        except _core.DriverError as error:
            failures.append(error.args)

    thread = threading.Thread(target=wait, name="cudadbg-wait", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # no new threads while the interpreter exits
        wait()
    while thread.is_alive():
        thread.join(0.05)  # a signal may be handed to the other thread, and would not end a join
    if failures:
        raise _core.DriverError(*failures[0])


def wait_for_device(device: int) -> None:
    """Waits for all queued work, except during a capture, which a wait would spoil."""
    if is_capturing(device, _torch.capture_streams(device)):
        _core.probe(device)
    else:
        _synchronize(device)
        _core.note_alive(device)


def ensure_healthy() -> None:
    """Wait for all queued GPU work, and raise DeviceFault if a context is dead.

    It does nothing in a process that has not used a GPU. During a graph capture it does not wait.
    """
    try:
        for device in devices_in_use():
            wait_for_device(device)
        return
    except _core.DriverError as error:
        call, code, device = error.args
    raise from_driver_error(call, code, device, "health check")
