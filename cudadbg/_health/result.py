"""Health and DeviceHealth, as text and as a notebook card."""

import dataclasses
from typing import Any, Literal

from .._text import html as cards
from .._text import layout
from . import launch_blocking

Status = Literal[
    "healthy",
    "unused",
    "no_driver",
    "no_device",
    "driver_error",
    "forked",
    "unresponsive",
    "poisoned",
    "hardware_error",
]

_HEADLINES = {
    "healthy": "The GPU works.",
    "unused": "A GPU is there, and this process has not used it yet.",
    "no_driver": "There is no NVIDIA driver.",
    "no_device": "There is no GPU.",
    "driver_error": "The NVIDIA driver does not work.",
    "forked": "This forked process cannot use the GPU.",
    "unresponsive": "The GPU is not answering.",
    "poisoned": "A CUDA error has ended this process's use of the GPU.",
    "hardware_error": "A GPU has a hardware fault.",
}
_COLUMNS = ["GPU", "Memory", "Capability", "Driver", "Context", "ECC errors", "Remapped rows"]


@dataclasses.dataclass
class DeviceHealth:
    """One GPU. None means that it is not known, or that this GPU keeps no such count."""

    __module__ = "cudadbg"

    index: int
    name: str
    bus_id: str
    total_memory: int
    compute_capability: tuple[int, int]
    free_memory: int | None = None
    driver: str | None = None
    driver_cuda: str | None = None  # the newest CUDA that the driver supports
    context: Literal["none", "alive", "capturing", "unresponsive", "dead"] = "none"
    error_code: int | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    remapped_rows: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    lost: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class Health:
    """The state of the CUDA runtime in this process. `launch_blocking` is None if not measured."""

    __module__ = "cudadbg"

    status: Status
    devices: tuple[DeviceHealth, ...] = ()
    launch_blocking: bool | None = None
    advice: str = ""
    launch_blocking_variable: str | None = None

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
        return _text(self)

    def _repr_html_(self) -> str:
        return _html(self)


def _cells(device: DeviceHealth) -> list[str]:
    """Gives its row. A newline is where the card breaks a cell, and a space in plain text."""
    memory = layout.size(device.total_memory)
    if device.free_memory is not None:
        memory = f"{layout.size(device.free_memory)} free\nof {memory}"
    ecc = f"{device.ecc_corrected} corrected,\n{device.ecc_uncorrected} uncorrected"
    return [
        f"cuda:{device.index}\n{device.name}",
        memory,
        "{}.{}".format(*device.compute_capability),
        f"{device.driver or 'n/a'}\n(CUDA {device.driver_cuda})",
        device.context + (f"\n(error {device.error_code})" if device.error_code else ""),
        "n/a" if None in (device.ecc_corrected, device.ecc_uncorrected) else ecc,
        "n/a" if device.remapped_rows is None else str(device.remapped_rows),
    ]


def _footnote(health: Health) -> str | None:
    """Describes launch blocking, unless the GPU cannot be used anyway."""
    state = launch_blocking.describe(health.launch_blocking, health.launch_blocking_variable)
    return f"{launch_blocking.NAME}: {state}." if health.ok else None


def _text(health: Health) -> str:
    lines = []
    for device in health.devices:
        gpu, memory, capability, driver, context, ecc, rows = (
            cell.replace("\n", " ") for cell in _cells(device)
        )
        lines.append(f"{gpu}: {memory}, compute capability {capability}, driver {driver}")
        lines.append(f"  context: {context}; ECC errors: {ecc}; remapped rows: {rows}")
    headline = f"{health.status}: {_HEADLINES.get(health.status, '')}"
    return layout.text(headline, *lines, health.advice, _footnote(health))


def _html(health: Health) -> str:
    body = "".join(map(cards.paragraph, health.advice.splitlines()))
    if health.devices:
        body += cards.table(_COLUMNS, [_cells(device) for device in health.devices])
    if footnote := _footnote(health):
        body += cards.footnote(footnote)
    colour = (cards.WARNING if health.advice else cards.GOOD) if health.ok else cards.BAD
    return cards.card(colour, health.status, _HEADLINES.get(health.status, ""), body)
