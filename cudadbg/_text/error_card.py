"""An error's message as a notebook card."""

import html
import itertools

from . import html as cards
from .layout import Code, Message

_CODE_STYLE = (
    "margin:6px 0 0;padding:6px 10px;border-radius:4px;background:rgba(128,128,128,.12);"
    "color:inherit;font:13px/1.45 ui-monospace,monospace;white-space:pre-wrap;"
    "overflow-wrap:anywhere;word-break:normal"
)


def card(kind: str, message: Message, *, is_fatal: bool) -> str:
    body = ""
    for is_code, parts in itertools.groupby(message.parts, lambda part: isinstance(part, Code)):
        text = "\n".join(part if isinstance(part, str) else part.text for part in parts)
        if is_code:
            body += f'<pre style="{_CODE_STYLE}">{html.escape(text)}</pre>'
        else:
            body += "".join(map(cards.paragraph, filter(None, map(str.strip, text.split("\n")))))
    return cards.card(cards.BAD if is_fatal else cards.WARNING, kind, message.headline, body)


def reminder(text: str) -> str:
    style = f"border-left:4px solid {cards.BAD};padding:2px 10px;font:13px/1.5 system-ui,sans-serif"
    return f'<div style="{style};max-width:900px;margin-top:6px">{cards.prose(text)}</div>'
