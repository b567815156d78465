"""A log, however it was saved -> pieces of plain UTF-8 of bounded size."""

import codecs
import contextlib
import io
import itertools
import json
import os
import re
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

PIECE = 2**18
_HEAD = 4096
_LONGEST_ESCAPE = 32

_COMPRESSED = {
    b"\x1f\x8b": "zcat",
    b"\xfd7zXZ": "xzcat",
    b"(\xb5/\xfd": "zstdcat",
    b"PK\3\4": "unzip -p",
}
_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,24}[A-Za-z]")
# What a web page or a JSON logger makes of the punctuation in an assert.
_ESCAPES = {
    b"&": {b"&amp;": b"&", b"&lt;": b"<", b"&gt;": b">", b"&quot;": b'"'},
    b"\\": {b"\\u0026": b"&", b"\\u003c": b"<", b"\\u003e": b">", b"\\u001b": b"\x1b"},
}
# These matter only where they interrupt a wrapped message. None may match a message's own words.
_PREFIX = re.compile(
    rb"""\n(?:[ \t>|:\x80-\xff-]*+(?:
        \[(?: (?:rank|default)\d++\] | \d++,\d++\]<std...> | [\w./]{1,80}+:\d++\]
            | [\d/T -]{0,11}\d\d:\d\d:[\d:.,Z+ -]{2,24}+\] | (?:ERROR|WARNING|INFO)\] )
      | \d(?: \d\d\d[-/]\d\d[-/]\d\d[T ] | \d-\d\d[ ] | \d:\d\d:\d\d[\d:.,Z+-]*+
            | \d*+:[ ] | \d*+\.\d++s\s\d++\s )
      | \([^()\n=]{0,80}+=\d++[^()\n]{0,60}+\)
      | (?:ERROR|WARNING|INFO|DEBUG|CRITICAL)[ :]
      | [a-z][\w.-]{0,60}[-_]\d{1,3}[ ]++\|
    )){1,8}+""",
    re.VERBOSE,
)

_NOTEBOOK = re.compile(
    rb'\s*\{\s*"(?:cells|nbformat)"|\s*\{\s*"metadata".*"(?:cells|nbformat)"', re.S
)
_JSON_MARK = re.compile(rb'["{}]')
# Stops before an escape that the end of the piece has cut short.
_JSON_STRING = re.compile(rb'(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u]|\\u(?=.{4}))*+', re.S)
_JSON_COLON = re.compile(rb"\s{0,16}:")
_OUTPUT_ENDINGS = {b"text": b"", b"text/plain": b"", b"traceback": b"\n", b"evalue": b"\n"}


def pieces(log: object) -> Iterator[bytes]:
    """Without colours, and with every line ending as a newline. Cut at a line's start if it can."""
    head, chunks = _peek(_to_utf8(_read(log)))
    if _NOTEBOOK.match(head):
        chunks = _notebook_outputs(chunks)
    rest = b""
    for chunk in chunks:
        text = rest + chunk
        cut = max(text.rfind(b"\n"), text.rfind(b"\r"))
        if cut < len(text) - _HEAD:
            marks = (text.rfind(mark, -_LONGEST_ESCAPE) for mark in (b"\x1b", b"&", b"\\"))
            cut = next((mark for mark in marks if mark >= 0), len(text))
        cut = max(cut, 0)
        rest = text[cut:]
        yield _plain(text[:cut])
    yield _plain(rest)


def without_prefixes(text: bytes) -> bytes:
    """Drops the rank, time and level that follow each newline."""
    return _PREFIX.sub(b"\n", text)


def _plain(text: bytes) -> bytes:
    for mark, escapes in _ESCAPES.items():
        if mark in text:
            for escape, meaning in escapes.items():
                text = text.replace(escape, meaning)
    if b"\x1b" in text:
        text = _COLOUR.sub(b"", text)
    return text.replace(b"\r", b"\n")


def _read(log: Any) -> Iterator[bytes]:
    if isinstance(log, BaseException):
        log = "".join(traceback.format_exception(log))
    if isinstance(log, os.PathLike):
        with open(log, "rb") as file:
            yield from _read(file)
        return
    if isinstance(log, str | bytes | bytearray | memoryview):
        parts: Iterable[Any] = (log[start : start + PIECE] for start in range(0, len(log), PIECE))
    elif hasattr(log, "read"):
        # An unread text file is taken as bytes, since open() may have had the wrong encoding.
        with contextlib.suppress(OSError):
            if isinstance(log, io.TextIOWrapper) and log.tell() == 0:
                log = log.buffer
        parts = iter(lambda: log.read(PIECE) or None, None)
    else:
        kind = "None" if log is None else f"a {type(log).__name__}"
        raise TypeError(
            f"explain takes a log's text, bytes, a Path, an open file or an exception, not {kind}."
        )
    for part in parts:
        yield part.encode(errors="replace") if isinstance(part, str) else bytes(part)


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    start = b""
    while len(start) < _HEAD and (chunk := next(chunks, None)) is not None:
        start += chunk
    return start[:_HEAD], itertools.chain([start], chunks)


def _to_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    head, chunks = _peek(chunks)
    for magic, tool in _COMPRESSED.items():
        if head.startswith(magic):
            raise ValueError(f"The log is compressed. Try: {tool} FILE | cudadbg explain")
    if encoding := _wide_encoding(head):
        chunks = (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))
    for number, chunk in enumerate(chunks):
        # PowerShell's >> appends UTF-16 to any file. Without its NULs, that reads as ASCII.
        yield (chunk if number else chunk.removeprefix(codecs.BOM_UTF8)).replace(b"\0", b"")


def _wide_encoding(head: bytes) -> str | None:
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) <= len(head) // 4:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _notebook_outputs(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The cells' outputs, without their source. json.load would need the file whole and intact."""
    keys = [b""]  # the current key of each open object
    text, in_string = b"", False
    for chunk in itertools.chain(chunks, [b" " * _HEAD]):
        text += chunk
        at, found = 0, []
        # Stopping short of the end keeps each key, with its colon, in one piece.
        while at < len(text) - _HEAD // 2:
            if not in_string:
                mark = _JSON_MARK.search(text, at, len(text) - _HEAD // 2)
                if mark is None:
                    at = len(text) - _HEAD // 2
                    break
                at = mark.end()
                if mark[0] == b"{" and len(keys) < _HEAD:
                    keys.append(b"")
                elif mark[0] == b"}" and len(keys) > 1:
                    keys.pop()
                    found.append(b"\n" if len(keys) == 2 else b"")
                if mark[0] != b'"':
                    continue
            string = _JSON_STRING.match(text, at)
            assert string
            at = string.end()
            in_string = text[at : at + 1] != b'"'
            at += not in_string
            if not in_string and _JSON_COLON.match(text, at):
                keys[-1] = string[0][:_LONGEST_ESCAPE]
            elif keys[2:3] == [b"outputs"] and keys[-1] in _OUTPUT_ENDINGS:
                found += [_unescape(string[0]), b"" if in_string else _OUTPUT_ENDINGS[keys[-1]]]
        text = text[at:]
        yield b"".join(found)


def _unescape(string: bytes) -> bytes:
    try:
        text: str = json.loads(f'"{string.decode(errors="replace")}"', strict=False)
    except ValueError:
        return string
    return text.encode(errors="replace")
