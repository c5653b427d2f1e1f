"""TensorFlow's lists: indexed from 0, with entries that may be unset and then read as zeros.

A target without them holds a list as one tensor, its entries stacked; that is what `decompose` is given and gives. It
needs all entries to have one shape, which `gir.passes.translate.lists` checks. Other lists are marked `uneven`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.errors import Decline, known, require
from gir.ir.tensor import Array
from gir.ir.types import Kind, Type, unknown_shape
from gir.ops import vectors
from gir.ops.base import Effect, Op, Types
from gir.ops.control import outward, widen
from gir.ops.elementwise import Add, Maximum, Sub
from gir.ops.indexing import Concat, Gather, stacked_type
from gir.ops.padding import Pad
from gir.ops.reduction import ReduceMax
from gir.ops.scatter import ScatterND
from gir.ops.shapes import Fill, Reshape, Shape, Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

_UNEVEN = "the entries of its list may differ in shape"


class Entries:
    """A list as the interpreter holds it."""

    def __init__(self, items: Sequence[Array | None], shape: Array | None = None) -> None:
        self.items = list(items)
        self.shape = shape  # Declared for the entries, with -1 for what is left open.

    def read(self, indices: Sequence[int], dtype: DType, shape: Array) -> list[Array]:
        require(min(indices, default=0) >= 0, "an index is negative")
        items = [self.items[index] for index in indices]
        return [self.blank(dtype, shape) if item is None else item for item in items]

    def blank(self, dtype: DType, shape: Array) -> Array:
        hints = [hint for hint in (self.shape, shape) if hint is not None and hint.ndim]
        hints += [np.array(item.shape, int) for item in self.items if item is not None][:1]
        return np.zeros(np.max(hints, axis=0), dtype.numpy)

    def written(self, indices: Sequence[int], items: Sequence[Array], length: int = 0) -> Entries:
        require(min(indices, default=0) >= 0, "an index is negative")
        result = Entries(self.items + [None] * (length - len(self.items)), self.shape)
        for index, item in zip(indices, items, strict=True):
            result.items[index] = np.asarray(item)
        return result


def list_type(element: Type, length: Dim | None) -> Type:
    return Type(dtypes.variant, (), Kind.VARIANT, outward(element), length)


def _count(value: Value) -> Dim | None:
    if value.shape != ():
        return None
    (count,) = value.entries()
    return count if sizes.at_most(0, count) else None


def _entry_type(dtype: DType, items: Value | None, declared: Value) -> Type:
    """What a list's own type and a declared shape tell together."""
    own = items.type.element.shape if items and items.type.element and items.type.length != 0 else None
    given = declared.as_shape() if declared.shape is not None and len(declared.shape) == 1 else None
    if own is not None and given is not None:
        own = tuple(dim if isinstance(dim, int) else other for dim, other in zip(own, given, strict=True))
    return outward(Type(dtype, given if own is None else own))


def _with_entry(items: Value, entry: Type, length: Dim | None) -> Type:
    held = items.type.element or Type(entry.dtype)
    is_first = items.type.length == 0 or isinstance(items.op, NewList)  # Unset entries take the others' shape.
    return list_type(entry if is_first else widen(held, entry, set()), length)


class ListOp(Op):
    """Unless it makes one, its first operand is a list."""

    foldable = False  # A constant in a list's place is the stacked form, which only `decompose` takes.
    gives_list: ClassVar[bool] = False  # As its first result.


class NewList(ListOp):
    """A list of unset entries. The operands are how many, and their shape: -1 for a size or a rank left open."""

    dtype: DType
    settled: tuple[int | None, ...] | None = None  # The entries' shape, as far as the list's later use shows it.
    uneven: bool = False

    gives_list = True

    def infer(self, length: Value, shape: Value) -> Type:
        return list_type(_entry_type(self.dtype, None, shape), _count(length))

    def evaluate(self, length: Array, shape: Array) -> Entries:
        return Entries([None] * length.item(), shape)

    def decompose(self, b: Builder, length: Value, shape: Value) -> Value:
        require(not self.uneven, _UNEVEN)
        settled = known(self.settled, "the rank of its entries")
        dims = b.constant([size or 0 for size in settled], dtypes.int64)
        if shape.shape == (len(settled),):
            dims = b(Maximum, vectors.cast(b, shape, dtypes.int64), dims)  # An open size is 0 until an entry is set.
        return b(Fill, vectors.vector(b, length, dims), b.constant(0, self.dtype))


class ListOf(ListOp):
    """The rows of a tensor."""

    uneven: bool = False  # Entries of other shapes may be written later.

    gives_list = True

    def infer(self, x: Value) -> Type:
        return list_type(Type(x.dtype, x.shape and x.shape[1:]), x.shape[0] if x.shape else None)

    def evaluate(self, x: Array) -> Entries:
        return Entries([np.asarray(row, x.dtype) for row in x], np.array(x.shape[1:], int))

    def decompose(self, b: Builder, x: Value) -> Value:
        require(not self.uneven, _UNEVEN)
        return x


class ListSplit(ListOp):
    """The parts of a tensor that have these lengths along its first axis."""

    gives_list = True

    def infer(self, x: Value, lengths: Value) -> Type:
        entry = Type(x.dtype, x.shape and (sizes.unknown(), *x.shape[1:]))
        return list_type(entry, lengths.shape[0] if lengths.shape else None)

    def evaluate(self, x: Array, lengths: Array) -> Entries:
        require(lengths.sum() == len(x) and lengths.min(initial=0) >= 0, "the lengths do not fit")
        return Entries(np.split(x, np.cumsum(lengths))[:-1], np.array([-1, *x.shape[1:]]))

    def decompose(self, b: Builder, x: Value, lengths: Value) -> Value:
        raise Decline(_UNEVEN)


class ListLength(ListOp):
    def infer(self, items: Value) -> Type:
        return Type(dtypes.int32, ())

    def contents(self, items: Value) -> Dim | None:
        return items.type.length

    def evaluate(self, items: Entries) -> int:
        return len(items.items)

    def decompose(self, b: Builder, items: Value) -> Value:
        return vectors.cast(b, vectors.size_of(b, items, 0), dtypes.int32)


class ListRead(ListOp):
    """Its last operand is the shape of an unset entry, as for `NewList`."""

    dtype: DType


class ListGet(ListRead):
    def infer(self, items: Value, index: Value, shape: Value) -> Type:
        return _entry_type(self.dtype, items, shape)

    def evaluate(self, items: Entries, index: Array, shape: Array) -> Array:
        return items.read([index.item()], self.dtype, shape)[0]

    def decompose(self, b: Builder, items: Value, index: Value, shape: Value) -> Value:
        return b(Gather(0), items, scalar(b, index))


class ListGather(ListRead):
    def infer(self, items: Value, indices: Value, shape: Value) -> Type:
        return stacked_type(_entry_type(self.dtype, items, shape), indices.shape[0] if indices.shape else None)

    def evaluate(self, items: Entries, indices: Array, shape: Array) -> Array:
        found = items.read(indices.tolist(), self.dtype, shape)
        return np.stack(found) if found else items.blank(self.dtype, shape)[None][:0]

    def decompose(self, b: Builder, items: Value, indices: Value, shape: Value) -> Value:
        return b(Gather(0), items, indices)


class ListStack(ListRead):
    def infer(self, items: Value, shape: Value) -> Type:
        return stacked_type(_entry_type(self.dtype, items, shape), items.type.length)

    def evaluate(self, items: Entries, shape: Array) -> Array:
        return ListGather(self.dtype).evaluate(items, np.arange(len(items.items)), shape)

    def decompose(self, b: Builder, items: Value, shape: Value) -> Value:
        if shape.tensor is not None or not shape.shape:
            return items
        # An empty list has no entry to take its open sizes from.
        return b(Reshape, items, b(Maximum, vectors.shape_of(b, items), vectors.vector(b, 0, shape)))


class ListConcat(ListRead):
    """The entries joined along their first axis, and each one's size there."""

    def infer(self, items: Value, shape: Value) -> Types:
        entry = _entry_type(self.dtype, items, shape).shape
        return Type(self.dtype, entry and (sizes.unknown(), *entry[1:])), Type(dtypes.int64, unknown_shape(1))

    def evaluate(self, items: Entries, shape: Array) -> tuple[Array, list[int]]:
        found = items.read(range(len(items.items)), self.dtype, shape)
        return np.concatenate(found), [len(item) for item in found]

    def decompose(self, b: Builder, items: Value, shape: Value) -> list[Value]:
        rest = vectors.sizes_of(b, items, range(2, items.rank))
        lengths = b(Fill, vectors.sizes_of(b, items, [0]), vectors.size_of(b, items, 1))
        return [vectors.reshape(b, items, vectors.count(b, items, [0, 1]), rest), lengths]


class ListPop(ListRead):
    """The list without its last entry, and that entry."""

    gives_list = True

    def infer(self, items: Value, shape: Value) -> Types:
        entry = _entry_type(self.dtype, items, shape)
        return list_type(entry, None if items.type.length is None else items.type.length - 1), entry

    def evaluate(self, items: Entries, shape: Array) -> tuple[Entries, Array]:
        return Entries(items.items[:-1], items.shape), items.read([len(items.items) - 1], self.dtype, shape)[0]

    def decompose(self, b: Builder, items: Value, shape: Value) -> list[Value]:
        return [vectors.take(b, items, 0, 0, -1), b(Gather(0, wraps=True), items, b.constant(-1))]


class ListWrite(ListOp):
    """Its last operand is what is written."""

    gives_list = True

    def entry(self, written: Value) -> Type:
        return written.type


class ListPush(ListWrite):
    def infer(self, items: Value, item: Value) -> Type:
        return _with_entry(items, item.type, None if items.type.length is None else items.type.length + 1)

    def evaluate(self, items: Entries, item: Array) -> Entries:
        return Entries([*items.items, item], items.shape)

    def decompose(self, b: Builder, items: Value, item: Value) -> Value:
        row = b(Unsqueeze((0,)), item)
        return b(Concat(0), _fitted(b, items, row), row)


class ListSet(ListWrite):
    grows: bool = False  # Whether an index beyond the end lengthens the list.

    def infer(self, items: Value, index: Value, item: Value) -> Type:
        return _with_entry(items, item.type, None if self.grows else items.type.length)

    def evaluate(self, items: Entries, index: Array, item: Array) -> Entries:
        return items.written([index.item()], [item], self.grows * (index.item() + 1))

    def decompose(self, b: Builder, items: Value, index: Value, item: Value) -> Value:
        index = vectors.cast(b, scalar(b, index), dtypes.int64)
        row = b(Unsqueeze((0,)), item)
        if items.shape and items.shape[0] == 1 and not self.grows:
            return row
        items = _fitted(b, items, row, b(Add, index, 1) if self.grows else None)
        return b(ScatterND, items, b(Reshape, index, [1, 1]), row)


class ListScatter(ListWrite):
    """Sets the entries at some indices to the rows of a tensor, lengthening the list if need be."""

    def entry(self, written: Value) -> Type:
        return Type(written.dtype, written.shape and written.shape[1:])

    def infer(self, items: Value, indices: Value, rows: Value) -> Type:
        held = items.type.element or Type(rows.dtype)
        return list_type(widen(held, self.entry(rows), set()), None)

    def evaluate(self, items: Entries, indices: Array, rows: Array) -> Entries:
        return items.written(indices.tolist(), list(rows), indices.max(initial=-1) + 1)

    def decompose(self, b: Builder, items: Value, indices: Value, rows: Value) -> Value:
        indices = vectors.cast(b, indices, dtypes.int64)
        length = b(Add, b(ReduceMax((0,), False), vectors.vector(b, indices, -1)), 1)
        return b(ScatterND, _fitted(b, items, rows, length), b(Unsqueeze((1,)), indices), rows)


class ListResize(ListOp):
    gives_list = True

    def infer(self, items: Value, length: Value) -> Type:
        return list_type(Type(known(items.type.element, "the element type").dtype), _count(length))

    def evaluate(self, items: Entries, length: Array) -> Entries:
        return Entries(items.written([], [], length.item()).items[: length.item()], items.shape)

    def decompose(self, b: Builder, items: Value, length: Value) -> Value:
        return _fitted(b, vectors.take(b, items, 0, 0, length), items, length)


def scalar(b: Builder, x: Value) -> Value:
    """A tensor of one element, with no axes."""
    return x if x.shape == () else b(Reshape, x, [])


def padded_to(b: Builder, x: Value, shape: Value) -> Value:
    """Zeros appended along each axis that is shorter than in the shape."""
    after = b(Maximum, b(Sub, shape, b(Shape, x)), 0)
    return b(Pad, x, b(Concat(1), np.zeros((x.rank, 1), np.int64), b(Unsqueeze((1,)), after)), None)


def _fitted(b: Builder, items: Value, rows: Value, length: Value | None = None) -> Value:
    """Stacked entries with the sizes that were left open filled in from these rows, and at least this long."""
    if items.dims[1:] == rows.dims[1:] and length is None:
        return items
    return padded_to(b, items, vectors.vector(b, length or 0, vectors.sizes_of(b, rows, range(1, rows.rank))))


class ArrayAccess(Op):
    """A list operator on a TF1 TensorArray, which is a list behind a handle.

    The operands are the handle and the "flow", a number that only orders accesses, then those of `action` but its list.
    """

    action: ListOp

    def effects(self) -> Effect:
        return Effect.WRITES

    def infer(self, handle: Value, flow: Value, *operands: Value) -> Types:
        return Type(dtypes.float32, ()) if self.action.gives_list else self.action.infer(handle, *operands)

    def evaluate(self, handle: list[Entries], flow: Array, *arrays: Array) -> Any:
        action = ListSet(grows=True) if isinstance(self.action, ListSet) else self.action
        result = action.evaluate(handle[0], *arrays)
        if action.gives_list:
            handle[0], result = result, flow
        return result


class NewArray(Op):
    """A TensorArray's handle and first flow, from the operands of `NewList`."""

    dtype: DType
    grows: bool = False

    effect = Effect.WRITES

    def infer(self, length: Value, shape: Value) -> Types:
        handle = Type(dtypes.resource, (2,), Kind.RESOURCE, _entry_type(self.dtype, None, shape))
        return handle, Type(dtypes.float32, ())

    def evaluate(self, length: Array, shape: Array) -> tuple[list[Entries], float]:
        return [NewList(self.dtype).evaluate(length, shape)], 0.0
