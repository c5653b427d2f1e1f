"""Immutable tensors. A large one holds no array: it is read from its file, or computed, each time it is asked for."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.errors import GirError, require
from gir.io import storage
from gir.io.storage import SMALL, Piece, Span, Stored
from gir.ir.types import Type

Array: TypeAlias = np.ndarray[Any, Any]

_SAMPLE_BYTES = 256
_CHEAP_TO_DERIVE = 16 << 10
_MAX_EXPANSION = 64 << 20  # So that a tiny file cannot ask for gigabytes.
_COMPARE_BYTES = 4 << 20

_shared_type = lru_cache(maxsize=1024)(Type)


class Tensor:
    """Constant values of one element type and shape; `numpy()` gives them."""

    __slots__ = (
        *("dtype", "shape", "size", "nbytes", "stored_bytes"),
        *("problem", "recipe", "depth", "_source", "__weakref__"),
    )

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        source: Array | Stored | Callable[[], Array],
        stored_bytes: int | None = None,
    ) -> None:
        """`source` is an array, its packed little-endian bytes, or a function that computes it."""
        self.dtype = dtype
        self.shape = shape
        self.size = math.prod(shape)
        self.nbytes = dtype.nbytes(self.size)
        self.stored_bytes = self.nbytes if stored_bytes is None else stored_bytes
        self.problem = ""  # Why the values cannot be had. Such a tensor is carried along, never read.
        self.recipe: Hashable = None  # For a derived tensor: equal recipes give equal values.
        self.depth = 0  # How many lazy computations stand between this and stored values.
        self._source = source
        if shape and min(shape) < 0:
            self.problem = f"its shape {list(shape)} has a negative size"
        elif isinstance(source, (bytes, Span)) and len(source) != self.nbytes:
            self.problem = f"it has {len(source)} bytes where {self.type} needs {self.nbytes}"
        elif stored_bytes is not None and self.nbytes > stored_bytes + _MAX_EXPANSION:
            self.problem = f"a {self.type} is stored in a short form, and is too large to spell out"

    @staticmethod
    def of(values: Any, dtype: DType | None = None) -> Tensor:
        """A tensor holding a copy of the values."""
        dtype = dtype or dtypes.from_numpy(np.asarray(values).dtype)
        array = np.array(values, dtype.numpy)
        if dtype is dtypes.string:
            array.flat[:] = list(map(_as_bytes, array.flat))
        return Tensor.owning(array, dtype)

    @staticmethod
    def owning(array: Array, dtype: DType) -> Tensor:
        """A tensor around an array that nobody else will change."""
        array.setflags(write=False)
        return Tensor(dtype, array.shape, array)

    @staticmethod
    def unreadable(dtype: DType, shape: tuple[int, ...], problem: str) -> Tensor:
        tensor = Tensor(dtype, shape, b"")
        tensor.problem = problem
        return tensor

    @property
    def type(self) -> Type:
        return _shared_type(self.dtype, tuple(self.shape))

    def numpy(self) -> Array:
        """The values, read-only."""
        source = self._source
        if isinstance(source, np.ndarray):
            return source
        if self.problem:
            raise GirError(f"a tensor cannot be read: {self.problem}")
        array = source() if callable(source) else _unpack(storage.view(source), self.dtype, self.size)
        array = array.reshape(self.shape)
        array.setflags(write=False)
        if self.nbytes < SMALL:
            self._source = array
        return array

    def payload(self) -> Piece:
        """The packed little-endian bytes of a numeric tensor; a large one is not read or computed here."""
        if isinstance(self._source, (bytes, Span)) and not self.problem:
            return self._source
        if self.nbytes < SMALL:
            return self._small_payload()
        return storage.Deferred(self.nbytes, self._packed)

    def _small_payload(self) -> bytes:
        return self.numpy().tobytes() if self.dtype.bits >= 8 else bytes(self._packed())

    def _packed(self) -> memoryview:
        raw = contiguous(self.numpy()).reshape(-1).view(np.uint8)
        if self.dtype.bits == 4 and not len(raw) % 2:  # Many times faster than the general way.
            raw = np.asarray(raw[::2] & 15 | raw[1::2] << 4, np.uint8)
        elif self.dtype.bits < 8:
            bits = np.unpackbits(raw[:, None], axis=1, count=self.dtype.bits, bitorder="little")
            raw = np.packbits(bits, bitorder="little")
        return raw.data

    def reshape(self, shape: tuple[int, ...]) -> Tensor:
        """The same bytes under another shape."""
        source = self._source
        tensor = Tensor(self.dtype, shape, source.reshape(shape) if isinstance(source, np.ndarray) else source)
        tensor.stored_bytes, tensor.depth, tensor.recipe = self.stored_bytes, self.depth, self.recipe
        return tensor

    def key(self) -> Hashable:
        """Equal tensors have equal keys, but for a large one only `equals` decides. Reads a few bytes at most."""
        source = self._source
        sample: Hashable
        if self.dtype is dtypes.string and not self.problem and self.nbytes < SMALL:
            sample = tuple(self.numpy().flat)
        elif self.problem or self.dtype is dtypes.string:
            sample = id(self)
        elif self.nbytes < SMALL:
            sample = source if isinstance(source, bytes) else self._small_payload()
        elif callable(source) and self.nbytes > (_CHEAP_TO_DERIVE if self.recipe else _COMPARE_BYTES):
            sample = self.recipe or id(self)
        else:
            start = self.nbytes // 2
            payload = self.payload()
            if isinstance(payload, Span):
                sample = storage.read(payload.slice(start, start + _SAMPLE_BYTES))
            else:
                sample = bytes(storage.view(payload)[start : start + _SAMPLE_BYTES])
        return self.dtype, self.shape, sample

    def equals(self, other: Tensor) -> bool:
        """Bit-for-bit equality: zeros of different sign differ, and a NaN equals itself."""
        if self is other:
            return True
        if (self.dtype, self.shape) != (other.dtype, other.shape) or self.problem or other.problem:
            return False
        if self.recipe is not None and self.recipe == other.recipe:
            return True
        if self.dtype is dtypes.string:
            return self.numpy().tolist() == other.numpy().tolist()  # type: ignore[no-any-return]
        return same_bytes(self.payload(), other.payload())

    def __getstate__(self) -> dict[str, Any]:
        """Ranges of files and folded weights stay lazy. Any other function may not pickle, so it is run now."""
        state = {name: getattr(self, name) for name in self.__slots__ if name != "__weakref__"}
        if callable(self._source) and self.recipe is None:
            if self.problem:
                state["_source"] = b""
            elif self.stored_bytes < self.nbytes and self.dtype is not dtypes.string:  # A short form stays short.
                state["_source"] = partial(_inflate, zlib.compress(self._packed(), 1), self.dtype, self.size)
            else:
                state["_source"] = self.numpy()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)
        if isinstance(self._source, np.ndarray):
            self._source.flags.writeable = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self

    def __repr__(self) -> str:
        shown = self.size <= 8 and not self.problem
        return f"{self.type}{' ' + str(self.numpy().tolist()) if shown else ''}"


def same_bytes(first: Piece, second: Piece) -> bool:
    """Compare block by block, so that large ranges of files never count as memory."""
    if len(first) != len(second) or (isinstance(first, bytes) and isinstance(second, bytes)):
        return first == second
    a, b = (piece if isinstance(piece, Span) else Span(storage.read(piece), 0, len(piece)) for piece in (first, second))
    blocks = ((start, min(start + _COMPARE_BYTES, len(a))) for start in range(0, len(a), _COMPARE_BYTES))
    return all(storage.read(a.slice(*block)) == storage.read(b.slice(*block)) for block in blocks)


def contiguous(array: Array) -> Array:
    """The array in row-major order. A transposed weight is copied in strips that fit the cache."""
    if array.flags.c_contiguous:
        return array
    if array.ndim < 2 or array.size < 1 << 14 or abs(array.strides[-1]) <= 64:
        return np.ascontiguousarray(array)
    result = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[-1], 64):
        result[..., start : start + 64] = _staggered(array[..., start : start + 64])
    return result


def _staggered(strip: Array) -> Array:
    """A matrix's columns, copied so as not to lie a power of two apart, where they evict each other from the cache."""
    if strip.ndim != 2 or strip.strides[1] % 1024:
        return strip
    copy = np.empty((strip.shape[1], len(strip) + 16), strip.dtype)[:, :-16].T
    copy[...] = strip
    return copy


def _unpack(raw: storage.Buffer, dtype: DType, count: int) -> Array:
    if dtype.bits >= 8:
        return np.frombuffer(raw, dtype.numpy, count)
    bits = np.unpackbits(np.frombuffer(raw, np.uint8), count=count * dtype.bits, bitorder="little")
    return np.packbits(bits.reshape(count, dtype.bits), axis=1, bitorder="little").view(dtype.numpy)


def _inflate(compressed: bytes, dtype: DType, count: int) -> Array:
    return _unpack(zlib.decompress(compressed), dtype, count)


def _as_bytes(element: Any) -> bytes:
    """An element of a string tensor, whose zero is the empty string."""
    if isinstance(element, str | bytes):
        return element.encode() if isinstance(element, str) else element
    require(element == 0, f"{element!r} is not a string")
    return b""
