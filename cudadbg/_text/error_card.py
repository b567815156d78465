"""An error as a notebook card. The card is laid out from the message, so the two always agree."""

import html
import itertools
import textwrap

from .._errors.types import DeviceFault, Error
from . import html as cards
from . import layout

_CODE_STYLE = (
    "margin:6px 0 0;padding:6px 10px;border-radius:4px;background:rgba(128,128,128,.12);"
    "color:inherit;font:13px/1.45 ui-monospace,monospace;white-space:pre-wrap;"
    "overflow-wrap:anywhere;word-break:normal"
)


def _code(text: str) -> str:
    return f'<pre style="{_CODE_STYLE}">{html.escape(textwrap.dedent(text))}</pre>'


def _call_site(error: Error) -> str | None:
    """A message leaves its place to the traceback, unless it is raised somewhere else."""
    if error.origin is None or isinstance(error, DeviceFault):
        return None
    site = layout.call_site(error.origin)
    return None if site.split("\n")[0].strip() in str(error) else site


def card(error: Error, *advice: str) -> str:
    headline, *lines = str(error).split("\n")
    body = _code(site) if (site := _call_site(error)) else ""
    for is_code, group in itertools.groupby(lines, lambda line: line.startswith("    ")):
        if is_code:
            body += _code("\n".join(group))
        else:
            body += "".join(cards.paragraph(line.strip()) for line in group if line.strip())
    body += "".join(map(cards.paragraph, advice))
    colour = cards.BAD if isinstance(error, RuntimeError) else cards.WARNING
    return cards.card(colour, type(error).__name__, headline, body)


def text(error: Error, *advice: str) -> str:
    return "\n  ".join([f"cudadbg.{type(error).__name__}: {error}", *advice])


def reminder(text: str) -> str:
    style = f"border-left:4px solid {cards.BAD};padding:2px 10px;font:13px/1.5 system-ui,sans-serif"
    return f'<div style="{style};max-width:900px;margin-top:6px">{cards.prose(text)}</div>'
