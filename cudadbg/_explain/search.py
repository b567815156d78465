"""Finds where each of many phrases first occurs in a log, in one pass.

Only letters and digits are compared. So a phrase is found however it was wrapped, boxed or quoted,
and whatever Markdown ate.
"""

import bisect
import functools
import itertools
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy

from . import decode

_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_NOT_COMPARED = bytes(byte for byte in range(256) if not bytes([byte]).isalnum())
_WILDCARDS = {"<n>": rb"\d{1,20}", "<any>": rb".{0,200}?"}
_REACH = 1024  # of a phrase with its wildcards and look-ahead
_CONTEXT = 16384
_RANK = re.compile(rb"\[rank(\d{1,6})\]|\bRank (\d{1,6})\]")

_WORD = 8
SHORTEST_SIEVED = 2 * _WORD - 1
_HASH_BITS = 18
_HASH_FACTOR = numpy.uint64(0x9E3779B97F4A7C15)


def squash(text: bytes) -> bytes:
    return text.translate(_LOWER, _NOT_COMPARED)


class Phrase(NamedTuple):
    anchor: bytes  # every match contains it
    pattern: bytes


def phrase(text: str, then: bytes = b"") -> Phrase:
    """`text` may hold <n> and <any>. `then` is a pattern for the squashed text that follows."""
    parts = re.split("(<n>|<any>)", text)
    pattern = b"".join(_WILDCARDS.get(part) or squash(part.encode()) for part in parts)
    return Phrase(max((squash(part.encode()) for part in parts[::2]), key=len), pattern + then)


class Hit(NamedTuple):
    """`start` and `end` count compared characters. `context` is the text around, unwrapped."""

    which: int
    start: int
    end: int
    rank: int | None
    context: str


class _Sieve:
    """Rules most phrases out of a piece at once, by hashing its aligned 8-byte words.

    Wherever an anchor of 15 bytes lies, it covers one such word.
    """

    def __init__(self, phrases: Sequence[Phrase]) -> None:
        self.always = {i for i, p in enumerate(phrases) if len(p.anchor) < SHORTEST_SIEVED}
        self.owners: dict[int, set[int]] = {}
        for which, (anchor, _) in enumerate(phrases):
            for start in range(_WORD if which not in self.always else 0):
                word = int.from_bytes(anchor[-SHORTEST_SIEVED:][start : start + _WORD], "little")
                self.owners.setdefault(word, set()).add(which)
        self.table = numpy.zeros(2**_HASH_BITS, bool)
        self.table[self.hash(numpy.array(list(self.owners), "<u8"))] = True

    @staticmethod
    def hash(words: "numpy.typing.NDArray[numpy.uint64]") -> "numpy.typing.NDArray[numpy.int64]":
        return ((words * _HASH_FACTOR) >> numpy.uint64(64 - _HASH_BITS)).view(numpy.int64)

    def candidates(self, squashed: bytes) -> set[int]:
        words = numpy.frombuffer(squashed, "<u8", len(squashed) // _WORD)
        suspects = set(words[self.table.take(self.hash(words))].tolist())
        return self.always.union(*(self.owners.get(word, ()) for word in suspects))


_sieve = functools.cache(_Sieve)


class _Window:
    """The readable side of a piece and of what came just before it. Worked out only for a hit."""

    def __init__(self, text: bytes) -> None:
        self.lines = text.split(b"\n")
        self.bare = decode.without_prefixes(text).split(b"\n")
        self.behind = list(itertools.accumulate(len(squash(line)) for line in self.bare[::-1]))

    def describe(self, from_end: int) -> tuple[int | None, str]:
        later = min(bisect.bisect_left(self.behind, from_end), len(self.lines) - 1)
        line = len(self.lines) - 1 - later
        ranks = {int(a or b) for a, b in _RANK.findall(self.lines[line])}
        text, skipped = self.bare[line], self.behind[later] - from_end
        column = bisect.bisect_left(range(len(text)), skipped, key=lambda n: len(squash(text[:n])))
        before = b"".join([*self.bare[max(line - 50, 0) : line], text[:column]])[-_REACH:]
        after = b"".join([text[column:], *self.bare[line + 1 : line + 50]])[:_REACH]
        context = (before + b"\0" + after).decode("ascii", "ignore")
        return ranks.pop() if len(ranks) == 1 else None, context


def first_hits(pieces: Iterable[bytes], phrases: tuple[Phrase, ...]) -> Iterator[Hit]:
    """In a hit's context, a NUL marks where the phrase starts."""
    sieve = _sieve(phrases)
    wanted = set(range(len(phrases)))
    text, squashed, offset = b"", b"", 0
    for piece in itertools.chain([b"\n"], pieces, [None]):
        text = text[-_CONTEXT:] + (piece or b"")
        squashed += squash(decode.without_prefixes(piece or b""))
        # A phrase that starts near the end may be incomplete, so it waits for the next piece.
        settled = len(squashed) if piece is None else len(squashed) - _REACH
        if settled <= 0:
            continue
        window = None
        candidates = sieve.candidates(squashed) & wanted
        present = {a for a in {phrases[which].anchor for which in candidates} if a in squashed}
        for which in candidates:
            anchor, pattern = phrases[which]
            match = re.search(pattern, squashed) if anchor in present else None
            if match and match.start() < settled:
                wanted.remove(which)
                window = window or _Window(text)
                rank, context = window.describe(len(squashed) - match.start())
                yield Hit(which, offset + match.start(), offset + match.end(), rank, context)
        squashed, offset = squashed[settled:], offset + settled
