"""The exception types."""

import math
from typing import Any, ClassVar, Literal

from .._origin import Origin
from .._process import identity
from .._text import call_sites, error_card
from .._text.layout import Message

Certainty = Literal["exact", "likely", "window", "unknown"]


class Error(Exception):
    """Base of cudadbg's errors. Each can be built from a message alone, and pickles."""

    __module__ = "cudadbg"
    _FACTS: ClassVar[tuple[str, ...]] = ("origin", "rank")

    origin: Origin | None = None
    rank: int | None = None

    def __init__(self, message: str | Message = "", **facts: object) -> None:
        super().__init__(message)
        if isinstance(message, Message):
            set_message(self, message)
        if unknown := facts.keys() - self._FACTS:
            raise TypeError(f"{type(self).__name__} has no attribute {min(unknown)!r}")
        self.rank = identity.rank()
        self.__dict__.update(facts)

    def to_dict(self) -> dict[str, Any]:
        """The message and every attribute, as strict JSON can hold them."""
        facts = {name: _plain(getattr(self, name)) for name in self._FACTS}
        return {"type": type(self).__name__, "message": str(self), **facts}

    def _repr_html_(self) -> str:
        return card(self)


class CheckError(Error, ValueError):
    """A value is out of range.

    It does not derive from IndexError: one raised in Dataset.__getitem__ would end a for loop.
    """

    __module__ = "cudadbg"
    _FACTS = (
        *Error._FACTS,
        *("value", "index", "count", "shape", "min", "max", "op", "module"),
        *("samples", "batch", "born_at", "born_in"),
    )

    value: float | None = None
    index: tuple[int, ...] | None = None
    count: int | None = None
    shape: tuple[int, ...] | None = None
    min: float | None = None
    max: float | None = None
    op: str | None = None
    module: str | None = None
    samples: tuple[int, ...] = ()
    batch: tuple[int, ...] = ()
    born_at: Origin | None = None
    born_in: str | None = None


class DeviceFault(Error, RuntimeError):
    """A CUDA context is dead. `certainty` says how sure `origin` is.

    `origin` is the line that launched the work. Where that is backward(), the replay of a graph or
    a compiled call, `sources` has the lines that wrote the work.
    """

    __module__ = "cudadbg"
    _FACTS = (
        *Error._FACTS,
        "code",
        "device",
        "certainty",
        "candidates",
        "noticed_at",
        "check",
        "sources",
    )

    code: int | None = None
    device: int | None = None
    certainty: Certainty = "unknown"
    candidates: tuple[Origin, ...] = ()
    sources: tuple[Origin, ...] = ()
    noticed_at: Origin | None = None
    check: CheckError | None = None


class GpuUnavailable(Error, RuntimeError):
    """The GPU could not be used, though no context has died."""

    __module__ = "cudadbg"
    _FACTS = (*Error._FACTS, "code")

    code: int | None = None


def set_message(error: Error, message: Message) -> None:
    error.args, vars(error)["_message"] = (str(message),), message


def message_of(error: Error) -> Message:
    """Gives its structured message, unless it was made from text or its text has been changed."""
    message: Message | None = vars(error).get("_message")
    return message if message and str(message) == str(error) else Message.from_text(str(error))


def card(error: Error, *advice: str) -> str:
    """Renders it as HTML. Most checks leave their place to the traceback, so the card adds it."""
    message = message_of(error).plus(*advice)
    site = error.origin and call_sites.call_site(error.origin)
    if site and site not in message.parts and not isinstance(error, DeviceFault):
        message = Message(message.headline, (site, *message.parts))
    return error_card.card(type(error).__name__, message, is_fatal=isinstance(error, RuntimeError))


def _plain(value: object) -> object:
    if isinstance(value, Origin | Error):
        return value.to_dict()
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
