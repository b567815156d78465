"""A Health as text and as a notebook card."""

from typing import TYPE_CHECKING

from .._text import html as cards
from .._text import layout
from . import launch_blocking
from .probe import DeviceHealth

if TYPE_CHECKING:
    from .api import Health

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


def _cells(device: DeviceHealth) -> list[str]:
    """A newline is where the card breaks a cell, and a space in plain text."""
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


def _footnote(health: "Health") -> str | None:
    """Where the GPU cannot be used anyway, launch blocking is beside the point."""
    state = launch_blocking.describe(health.launch_blocking, health.launch_blocking_variable)
    return f"{launch_blocking.NAME}: {state}." if health.ok else None


def text(health: "Health") -> str:
    lines = []
    for device in health.devices:
        gpu, memory, capability, driver, context, ecc, rows = (
            cell.replace("\n", " ") for cell in _cells(device)
        )
        lines.append(f"{gpu}: {memory}, compute capability {capability}, driver {driver}")
        lines.append(f"  context: {context}; ECC errors: {ecc}; remapped rows: {rows}")
    headline = f"{health.status}: {_HEADLINES.get(health.status, '')}"
    return layout.message(headline, *lines, health.advice, _footnote(health))


def html(health: "Health") -> str:
    body = "".join(map(cards.paragraph, health.advice.splitlines()))
    if health.devices:
        body += cards.table(_COLUMNS, [_cells(device) for device in health.devices])
    if footnote := _footnote(health):
        body += cards.footnote(footnote)
    colour = (cards.WARNING if health.advice else cards.GOOD) if health.ok else cards.BAD
    return cards.card(colour, health.status, _HEADLINES.get(health.status, ""), body)
