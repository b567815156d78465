"""Cards for notebooks. They inherit the page's text colour, so they suit light and dark themes."""

import html
import re

GOOD, WARNING, BAD = "#1a7f37", "#9a6700", "#cf222e"
FAINT_LINE = "1px solid rgba(128,128,128,.35)"


def prose(text: str) -> str:
    """Escapes it, and sets `code` as code. Dollars are wrapped, or Jupyter would typeset them."""
    escaped = html.escape(text).replace("$", "<span>$</span>")
    style = "background:rgba(128,128,128,.18);color:inherit;border-radius:4px;padding:1px 4px"
    return re.sub(r"`([^`\n]+)`", rf'<code style="{style}">\1</code>', escaped)


def paragraph(text: str) -> str:
    return f'<div style="margin-top:8px">{prose(text)}</div>'


def footnote(text: str) -> str:
    return f'<div style="margin-top:8px;font-size:12px;opacity:.75">{prose(text)}</div>'


def table(header: list[str], rows: list[list[str]]) -> str:
    def row(cells: list[str], tag: str) -> str:
        style = (
            "text-align:left;vertical-align:top;white-space:pre;padding:3px 16px 3px 0;"
            f"border-bottom:{FAINT_LINE}"
        )
        inner = "".join(f'<{tag} style="{style}">{prose(cell)}</{tag}>' for cell in cells)
        return f'<tr style="background:none">{inner}</tr>'

    body = row(header, "th") + "".join(row(cells, "td") for cells in rows)
    style = (
        "border-collapse:collapse;margin:10px 0 0;color:inherit;font-size:13px;table-layout:auto;"
        "width:100%"
    )
    return f'<div style="overflow-x:auto"><table style="{style}">{body}</table></div>'


def card(colour: str, badge: str, headline: str, body: str) -> str:
    """Frames `body`, which is HTML. The rest is text."""
    frame = (
        f"border:{FAINT_LINE};border-left:4px solid {colour};border-radius:6px;padding:10px 14px;"
        "max-width:900px;font:14px/1.5 system-ui,sans-serif"
    )
    pill = f"background:{colour};color:#fff;border-radius:10px;padding:2px 10px;margin-right:8px"
    title = f'<span style="{pill}">{prose(badge)}</span>{prose(headline)}'
    return f'<div style="{frame}"><div style="font-weight:600">{title}</div>{body}</div>'
