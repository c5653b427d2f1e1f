"""Bytes that stay where they are until they are written: ranges of files, results not yet computed, and joins."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from gir.errors import GirError

Buffer: TypeAlias = bytes | memoryview | mmap.mmap

SMALL = 4096  # Shorter ranges are cheaper to copy than to track.


class File:
    """An open input file. It stays readable when its name is replaced, as when a model is saved over itself."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        weakref.finalize(self, os.close, self.descriptor)
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise GirError(f"{self.path} changed on disk after it was opened; load it again")

    def map(self, start: int, size: int) -> memoryview:
        """Map a range. Its pages stop counting as memory once the last view of it is dropped."""
        self.check_unchanged()
        if size == 0:
            return memoryview(b"")
        slack = start % mmap.ALLOCATIONGRANULARITY
        mapping = mmap.mmap(self.descriptor, size + slack, offset=start - slack, access=mmap.ACCESS_READ)
        # A mapping holds a descriptor, of which there are too few for every small tensor to keep one.
        return memoryview(mapping[slack:]) if size < SMALL else memoryview(mapping)[slack:]

    def whole(self) -> Span:
        return Span(self, 0, self.size)


class Span:
    """A range of a file, or of bytes in memory."""

    __slots__ = ("source", "start", "size")

    def __init__(self, source: File | bytes, start: int, size: int) -> None:
        self.source, self.start, self.size = source, start, size

    def __len__(self) -> int:
        return self.size

    def slice(self, start: int, end: int) -> Span:
        return Span(self.source, self.start + start, end - start)

    def view(self) -> memoryview:
        if isinstance(self.source, File):
            return self.source.map(self.start, self.size)
        return memoryview(self.source)[self.start : self.start + self.size]


class Deferred:
    """Bytes of a known size that are computed when they are written."""

    __slots__ = ("size", "view")

    def __init__(self, size: int, view: Callable[[], Buffer]) -> None:
        self.size, self.view = size, view

    def __len__(self) -> int:
        return self.size


class Rope:
    __slots__ = ("parts", "size")

    def __init__(self, parts: list[Piece]) -> None:
        self.parts = parts
        self.size = sum(map(len, parts))

    def __len__(self) -> int:
        return self.size

    def view(self) -> bytes:
        return b"".join(map(view, leaves(self)))


Stored: TypeAlias = bytes | Span
Piece: TypeAlias = bytes | Span | Deferred | Rope


def view(piece: Piece) -> Buffer:
    return piece if isinstance(piece, bytes) else piece.view()


def read(piece: Piece) -> bytes:
    return piece if isinstance(piece, bytes) else bytes(piece.view())


def join(pieces: Iterable[Piece]) -> Piece:
    parts: list[Piece] = []
    run: list[bytes] = []
    for piece in pieces:
        if isinstance(piece, bytes):
            run.append(piece)
        else:
            parts += [b"".join(run), piece]
            run.clear()
    return Rope([*parts, b"".join(run)]) if parts else b"".join(run)


def leaves(piece: Piece) -> Iterator[bytes | Span | Deferred]:
    pending = [piece]
    while pending:
        piece = pending.pop()
        if isinstance(piece, Rope):
            pending += reversed(piece.parts)
        elif len(piece):
            yield piece
