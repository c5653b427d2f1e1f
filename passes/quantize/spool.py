"""Arrays that wait in a temporary file, where they do not count as memory."""

from __future__ import annotations

import math
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gir.errors import GirError

_HELD_BYTES = 16 << 20  # A small job needs no disk.


class Spool:
    """The file has no name, and goes with the last array that refers to it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_HELD_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self._size = 0
        weakref.finalize(self, self._file.close)

    def reserve(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Spooled:
        with self._lock:
            start, self._size = self._size, self._size + math.prod(shape) * dtype.itemsize
        return Spooled(self, start, shape, dtype)

    def put(self, array: np.ndarray[Any, Any], over: Spooled | None = None) -> Spooled:
        """Store a copy, perhaps `over` an earlier array of the same size."""
        start = (over or self.reserve(array.shape, array.dtype)).start
        with self._lock:
            try:
                if self._size > _HELD_BYTES:
                    self._file.rollover()
                self._file.seek(start)
                self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
                self._file.flush()
            except OSError as error:
                where = tempfile.gettempdir()
                raise GirError(f"cannot keep working data in {where}: {error.strerror}; set TMPDIR") from None
        return Spooled(self, start, array.shape, array.dtype)

    def keep(self, array: np.ndarray[Any, Any]) -> Callable[[], np.ndarray[Any, Any]]:
        """Like `put`, but strings stay in memory."""
        return (lambda: array) if array.dtype == object else self.put(array).__call__

    def read(self, stored: Spooled) -> np.ndarray[Any, Any]:
        array = np.empty(stored.shape, stored.dtype)
        with self._lock:
            self._file.seek(stored.start)
            self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array


class Spooled(NamedTuple):
    """Call it for the array."""

    spool: Spool
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __call__(self) -> np.ndarray[Any, Any]:
        return self.spool.read(self)

    def rows(self, start: int, stop: int) -> Spooled:
        skipped = start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return self._replace(start=self.start + skipped, shape=(stop - start, *self.shape[1:]))
