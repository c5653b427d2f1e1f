"""Bytes that stay where they are until they are written: ranges of files, results not yet computed, and joins."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from gir.errors import GirError

Buffer: TypeAlias = bytes | memoryview | mmap.mmap
Stamp: TypeAlias = tuple[int, int, int, int]

SMALL = 4096  # Shorter ranges are cheaper to copy than to track.
_MAX_MAPPINGS = 96  # Each holds a descriptor, of which a process may have only 256.
_MAX_READ = 1 << 30  # In one call.
_MAX_PICKLED = 16 << 20  # A pickle holds a file up to this size, and refers to a larger one.

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class File:
    """An input file. If it is held open, it stays readable when its name is replaced or removed."""

    def __init__(self, path: Path, hold: bool = True) -> None:
        self.path = path.absolute()
        self._descriptor = self._open() if hold else None
        if self._descriptor is not None:
            weakref.finalize(self, os.close, self._descriptor)
        status = os.stat(path if self._descriptor is None else self._descriptor)
        self._stamp = stamp(status)
        self.size = status.st_size
        self._problem = ""  # Why an unpickled one cannot be read.

    def _open(self) -> int:
        return os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """Its descriptor, if it is still as it was."""
        if self._problem:
            raise GirError(self._problem)
        try:
            descriptor = self._open() if self._descriptor is None else self._descriptor
        except OSError as error:
            raise GirError(f"cannot read {self.path}: {error.strerror}") from None
        try:
            if stamp(os.fstat(descriptor)) != self._stamp:
                raise GirError(f"{self.path} changed on disk after it was opened; load it again")
            yield descriptor
        finally:
            if self._descriptor is None:
                os.close(descriptor)

    def check_unchanged(self) -> None:
        with self.opened():
            pass

    def is_at(self, path: Path) -> bool:
        """Whether the path leads to this file, as it was."""
        return not self._problem and os.path.isfile(path) and stamp(os.stat(path)) == self._stamp

    def map(self, start: int, size: int) -> memoryview:
        """Map a range. Its pages stop counting as memory once the last view of it is dropped."""
        if size == 0:
            return memoryview(b"")
        slack = start % mmap.ALLOCATIONGRANULARITY
        with self.opened() as descriptor:
            try:
                mapping = mmap.mmap(descriptor, size + slack, offset=start - slack, access=mmap.ACCESS_READ)
            except OSError as error:
                if error.errno == errno.ENOMEM:
                    raise MemoryError from None
                raise
        if size < SMALL or len(_mappings) >= _MAX_MAPPINGS:
            return memoryview(mapping[slack:])
        _mappings.add(mapping)
        return memoryview(mapping)[slack:]

    def read(self, start: int, size: int) -> bytes:
        """A copy of a range, which is quicker to read than to map."""
        if hasattr(os, "pread") and size < _MAX_READ:
            with self.opened() as descriptor:
                if len(data := os.pread(descriptor, size, start)) == size:
                    return data
        return bytes(self.map(start, size))

    def whole(self) -> Span:
        return Span(self, 0, self.size)

    def __reduce__(self) -> tuple[Any, ...]:
        """Its bytes or, if they are many and still have its name, a reference to them as they are now."""
        if self.size <= _MAX_PICKLED or not self.is_at(self.path):
            return bytes, (read(self.whole()),)
        return File._reopen, (self.path, self._descriptor is not None, self._stamp, self._changed_at())

    @staticmethod
    def _reopen(path: Path, hold: bool, old_stamp: Stamp, changed_at: int) -> File:
        with contextlib.suppress(OSError, GirError):
            file = File(path, hold)
            if file._stamp == old_stamp and file._changed_at() == changed_at:
                return file
        # It fails only when it is read, since a `multiprocessing.Pool` hangs on a task that cannot be unpickled.
        file = object.__new__(File)
        file.path, file.size, file._stamp, file._descriptor = path, old_stamp[2], old_stamp, None
        file._problem = f"{path} was changed or removed after a model that reads it was pickled; load the model again"
        return file

    def _changed_at(self) -> int:
        """Unlike the time of modification, `cp -p` and `tar` cannot give this to another file."""
        with self.opened() as descriptor:
            return os.fstat(descriptor).st_ctime_ns

    def __deepcopy__(self, memo: dict[int, Any]) -> File:
        return self


def stamp(status: os.stat_result) -> Stamp:
    """Tells a file from its later states, and from a later file that is given its number."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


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
    if isinstance(piece, bytes):
        return piece
    if isinstance(piece, Span) and isinstance(piece.source, File):
        return piece.source.read(piece.start, piece.size)
    return bytes(piece.view())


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
