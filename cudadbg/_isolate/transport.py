"""Sending Python objects between isolated()'s two processes.

Objects are pickled straight into the connection and rebuilt straight out of it, so that the only
new copy of a large array is the receiver's. An object is a run of messages: pieces of its pickle,
and before the piece that refers to each, the memory of its arrays and tensors.
"""

import enum
import functools
import io
import marshal
import pickle
import struct
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import cloudpickle
from tblib import pickling_support

from .._arrays import adapt
from .._torch import state as torch_state
from .._transfer import api as transfer
from . import tracebacks

_HEADER = struct.Struct("<BQ")
_CHUNK = 1 << 20
_SMALL_ARRAY = 1 << 16
_CACHED_FUNCTION = type(functools.cache(len))


class _Kind(enum.IntEnum):
    PICKLE = enum.auto()
    ARRAY = enum.auto()
    STORAGE = enum.auto()
    END = enum.auto()
    WITHDRAWN = enum.auto()


class Hangup(BaseException):
    """The other process has gone. No Exception, so that nothing takes it for a pickling error."""


class Withdrawn(Exception):
    """The sender could not finish pickling this object."""


class Unsendable(Exception):
    """Its text is the reason, worded for the user."""


class Link(Protocol):
    def sendall(self, data: bytes | memoryview, /) -> None: ...
    def recv_into(self, buffer: memoryview, /) -> int: ...


def _reference(table: str, index: int) -> object:
    """Stands in a pickle for something that the receiver has. _Unpickler gives it its meaning."""
    raise pickle.UnpicklingError("this pickle is for isolated() alone")


class _Block(int):
    """The number of some memory that has been sent ahead."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _reference, ("blocks", int(self))


def _same(value: object) -> object:
    return value


def _cached(function: Callable[..., object], settings: dict[str, Any]) -> object:
    return functools.lru_cache(**settings)(function)


def _chunks(array: Any, order: str) -> Iterator[bytes]:
    """Yields its bytes in pieces, since making a strided array contiguous would copy all of it."""
    flags = ["external_loop", "buffered"]
    size = max(_CHUNK // array.itemsize, 1)
    for piece in sys.modules["numpy"].nditer(array, flags, buffersize=size, order=order):
        yield piece.tobytes()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """With no `wire` it is a rehearsal, which copies no memory and only finds what would fail."""

    def __init__(self, wire: "Wire | None", received: Sequence[Any] | None = None) -> None:
        # `received` is given for a reply: it is the definitions that came with the call.
        super().__init__(types.SimpleNamespace(write=self._write), pickle.HIGHEST_PROTOCOL)
        self._wire = wire
        self._is_reply = received is not None
        self._received = {id(item): index for index, item in enumerate(received or ())}
        self._blocks = 0
        self.definitions: list[Any] = []  # the functions and classes that were sent by value

    def _write(self, data: Any) -> None:
        if self._wire:
            view = pickle.PickleBuffer(data).raw()
            self._wire.write(_Kind.PICKLE, view.nbytes, [view])

    def _send_ahead(self, kind: _Kind, size: int, pieces: Iterable[bytes | memoryview]) -> _Block:
        if self._wire:
            self._wire.write(kind, size, pieces)
        self._blocks += 1
        return _Block(self._blocks - 1)

    def reducer_override(self, item: Any) -> Any:
        # Sent back by value, a class would overwrite the caller's own with a copy of itself.
        if id(item) in self._received:
            return _reference, ("definitions", self._received[id(item)])
        kind = type(item)
        if issubclass(kind, type | types.FunctionType):
            if (reduced := super().reducer_override(item)) is not NotImplemented:
                self.definitions.append(item)
            return reduced
        if kind is types.CodeType:  # cloudpickle drops the filename, which every report needs
            return marshal.loads, (marshal.dumps(item),)
        if kind is _CACHED_FUNCTION and item.__module__ == "__main__":
            return _cached, (item.__wrapped__, item.cache_parameters())
        if issubclass(kind, BaseException):
            return pickling_support.pickle_exception(item)
        if kind is types.TracebackType:
            return tracebacks.reduce(item)
        numpy: Any = sys.modules.get("numpy")
        if adapt.is_ndarray(item) and kind in (numpy.ndarray, numpy.memmap):
            return self._reduce_array(item)
        if torch_state.is_storage(item):
            return self._reduce_storage(item)
        if torch_state.is_tensor(item):
            from . import torch_storages

            if reason := torch_storages.why_unreadable(item.device):
                raise Unsendable(reason)
        elif self._is_reply and hasattr(kind, "__cuda_array_interface__"):
            moved = transfer.to_host(item)
            return NotImplemented if moved is item else (_same, (moved,))
        return NotImplemented

    def _reduce_array(self, array: Any) -> Any:
        if array.nbytes < _SMALL_ARRAY or array.dtype.hasobject:
            return NotImplemented
        order = "F" if array.flags.fnc else "C"
        block = self._send_ahead(_Kind.ARRAY, array.nbytes, _chunks(array, order))
        return sys.modules["numpy"].ndarray, (array.shape, array.dtype, block, 0, None, order)

    def _reduce_storage(self, storage: Any) -> Any:
        from . import torch_storages

        if torch_storages.is_typed(storage):
            return torch_storages.reduce_typed(storage)
        if not self._wire:
            return tuple, ()
        on_host = torch_storages.to_host(storage)
        block = self._send_ahead(_Kind.STORAGE, on_host.nbytes(), [torch_storages.memory(on_host)])
        return torch_storages.place, (block, "cpu" if self._is_reply else str(storage.device))


class _Unpickler(pickle.Unpickler):
    def __init__(self, source: "_Incoming", sent: Sequence[Any]) -> None:
        super().__init__(io.BufferedReader(source))
        self._tables = {"blocks": source.blocks, "definitions": sent}

    def find_class(self, module: str, name: str) -> object:
        tables = self._tables  # not self, which the pickle's memo would then keep in a cycle
        if (module, name) == (__name__, _reference.__name__):
            return lambda table, index: tables[table][index]
        return super().find_class(module, name)


class _Incoming(io.RawIOBase):
    """One object's pickle, as a file. Memory that arrives meanwhile is put in `blocks`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._unread = 0  # of the current message
        self._has_ended = False
        self.blocks: list[Any] = []

    def readable(self) -> bool:
        return True

    def _fill(self, view: memoryview) -> None:
        while view.nbytes:
            try:
                count = self._link.recv_into(view)
            except ConnectionError:
                count = 0
            if not count:
                raise Hangup
            view = view[count:]

    def _read_body(self, view: memoryview) -> int:
        view = view[: self._unread]
        self._fill(view)
        self._unread -= view.nbytes
        return view.nbytes

    def _next_message(self) -> _Kind:
        header = bytearray(_HEADER.size)
        self._fill(memoryview(header))
        kind, self._unread = _HEADER.unpack(header)
        self._has_ended = kind in (_Kind.END, _Kind.WITHDRAWN)
        if kind == _Kind.WITHDRAWN:
            raise Withdrawn
        return _Kind(kind)

    def readinto(self, buffer: Any) -> int:
        while not (self._unread or self._has_ended):
            kind = self._next_message()
            if kind == _Kind.ARRAY:
                import numpy

                self.blocks.append(numpy.empty(self._unread, "uint8"))
                self._read_body(self.blocks[-1].data)
            elif kind == _Kind.STORAGE:
                from . import torch_storages

                self.blocks.append(torch_storages.allocate(self._unread))
                self._read_body(torch_storages.memory(self.blocks[-1]))
        return self._read_body(memoryview(buffer))

    def skip_rest(self) -> None:
        scrap = memoryview(bytearray(_CHUNK))
        while not self._has_ended:
            if not self._read_body(scrap):
                self._next_message()


class Wire:
    def __init__(self, link: Link) -> None:
        self._link = link

    def write(self, kind: _Kind, size: int = 0, pieces: Iterable[bytes | memoryview] = ()) -> None:
        try:
            self._link.sendall(_HEADER.pack(kind, size))
            for piece in pieces:
                self._link.sendall(piece)
        except ConnectionError:
            raise Hangup from None

    def send(self, value: object, received: Sequence[Any] | None = None) -> list[Any]:
        """Returns the definitions that went by value. See Pickler for `received`."""
        pickler = Pickler(self, received)
        try:
            # The list has filled by the time that the pickler reaches it.
            pickler.dump((value, pickler.definitions))
        except Exception:
            self.write(_Kind.WITHDRAWN)
            raise
        self.write(_Kind.END)
        return pickler.definitions

    def receive(self, sent: Sequence[Any] = ()) -> tuple[Any, list[Any]]:
        """Returns the value, and the definitions that came with it. `sent` is send()'s result."""
        source = _Incoming(self._link)
        try:
            value, definitions = _Unpickler(source, sent).load()
        except Exception:
            source.skip_rest()
            raise
        finally:
            source.blocks.clear()
        source.skip_rest()
        return value, definitions
