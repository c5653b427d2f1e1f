"""Writing the operators that read, write or mark elements by their coordinates or values."""

from __future__ import annotations

import math
from functools import reduce

from gir import dtypes, sizes
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format.tensors import OUTPUT_DTYPES
from gir.dialects.tflite.ops.indexing import SEGMENTS
from gir.dialects.tflite.ops.shapes import as_indices, int32, scalar
from gir.errors import known, require
from gir.ir.node import Value
from gir.ir.types import normalize_axis
from gir.ops import scatter, vectors
from gir.ops.elementwise import Add, Greater, Maximum, Minimum, Mul, NotEqual, Where
from gir.ops.indexing import Concat, Gather, Unstack, with_size
from gir.ops.reduction import ReduceSum
from gir.ops.selection import NonZero, OneHot, ReverseSequence, Unique
from gir.ops.sequences import moved_axis
from gir.ops.shapes import Range, Unsqueeze
from gir.rewrite.builder import Builder

_MAX_KEYS = 64  # The elements of one entry that `Unique` compares in turn.

tflite.maps(NonZero, "WHERE")


@tflite.emits(scatter.GatherND)
def _emit_gather_nd(b: Builder, op: scatter.GatherND, x: Value, indices: Value) -> Value:
    require(not op.batch_dims and (not op.wraps or vectors.is_nonnegative(indices)), "TFLite's GATHER_ND is plainer")
    return b.native("GATHER_ND", x, as_indices(b, indices))


@tflite.emits(scatter.GatherElements)
def _emit_gather_elements(b: Builder, op: scatter.GatherElements, x: Value, indices: Value) -> Value:
    last = x.rank - 1
    require(normalize_axis(op.axis, x.rank) == last and x.dims[:-1] == indices.dims[:-1], "it is no batch of gathers")
    return b(Gather(last, wraps=True, batch_dims=last), x, indices)


@tflite.emits(scatter.ScatterIntoZeros)
def _emit_scatter_into_zeros(b: Builder, op: object, indices: Value, updates: Value, shape: Value) -> Value:
    if indices.rank == 1:
        require(b.lowering, "TFLite's SCATTER_ND needs rows of indices")
        indices, updates = (b(Unsqueeze((0,)), value) for value in (indices, updates))
    return b.native("SCATTER_ND", int32(b, indices), updates, int32(b, shape))


@tflite.emits(scatter.SegmentReduce)
def _emit_segments(b: Builder, op: scatter.SegmentReduce, x: Value, ids: Value, count: Value) -> Value:
    require(ids.rank and x.dtype is not dtypes.int64, "TFLite's segments are of 32-bit rows")
    return b.native(SEGMENTS[op.reduction], x, int32(b, ids), scalar(b, int32(b, count)))


@tflite.emits(scatter.ScatterND)
def _emit_scatter(b: Builder, op: scatter.ScatterND, x: Value, indices: Value, updates: Value) -> Value:
    require(b.lowering, "TFLite scatters only into zeros")
    require(not op.wraps or vectors.is_nonnegative(indices), "an index may be negative")
    shape = vectors.shape_of(b, x)
    if op.reduction == "add":
        return b(Add, x, b(scatter.ScatterIntoZeros, indices, updates, shape))
    require(op.reduction in ("none", *SEGMENTS), f"TFLite does not scatter with {op.reduction}")
    depth = indices.dims[-1]
    require(isinstance(depth, int) and depth, "the length of an index is not known")
    outer, inner = range(depth), vectors.sizes_of(b, x, range(depth, x.rank))  # type: ignore[arg-type]
    count, given = vectors.count(b, x, outer), vectors.count(b, indices, range(indices.rank - 1))
    strides = int32(b, vectors.vector(b, *(vectors.count(b, x, outer[axis + 1 :]) for axis in outer)))
    places = int32(b, indices) if depth == 1 else b(ReduceSum((indices.rank - 1,)), b(Mul, int32(b, indices), strides))
    places, rows = vectors.reshape(b, places, -1), vectors.reshape(b, x, count, inner)
    updates = vectors.reshape(b, updates, given, inner)
    if op.reduction == "none":
        result = _replaced(b, rows, places, updates, int32(b, count), int32(b, given))
    else:
        result = _combined(b, op.reduction, rows, places, updates, count)
    return vectors.reshape(b, result, shape)


def _replaced(b: Builder, rows: Value, places: Value, updates: Value, count: Value, given: Value) -> Value:
    """Each row of the result is the last that has its place, among the old rows and then the updates."""
    latest = b(scatter.SegmentReduce("max"), b(Range, count, b(Add, count, given), 1), places, count)
    return b(Gather(0), b(Concat(0), rows, updates), b(Maximum, latest, b(Range, 0, count, 1)))


def _combined(b: Builder, reduction: str, rows: Value, places: Value, updates: Value, count: Value) -> Value:
    def by_place(reduction: str, x: Value) -> Value:
        return _emit_segments(b, scatter.SegmentReduce(reduction), x, places, count)

    result = b({"mul": Mul, "max": Maximum, "min": Minimum}[reduction], rows, by_place(reduction, updates))
    if reduction == "mul" or not rows.dtype.is_float:
        return result
    # A segment starts from the last finite value, which must not replace an infinity.
    matters = b(NotEqual, updates, -math.inf if reduction == "max" else math.inf)
    return b(Where, b(Greater, by_place("add", vectors.cast(b, matters, dtypes.int32)), 0), result, rows)


@tflite.emits(OneHot)
def _emit_one_hot(b: Builder, op: OneHot, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    axis = op.axis if op.axis >= -1 else op.axis + indices.rank + 1
    return b.native("ONE_HOT", as_indices(b, indices), int32(b, depth), on, off, axis=axis)


@tflite.emits(ReverseSequence)
def _emit_reverse_sequence(b: Builder, op: ReverseSequence, x: Value, lengths: Value) -> Value:
    batch, time = vectors.axes_of(x, (op.batch_axis, op.time_axis))
    return b.native("REVERSE_SEQUENCE", x, as_indices(b, lengths), batch_dim=batch, seq_dim=time)


@tflite.emits(Unique)
def _emit_unique(b: Builder, op: Unique, x: Value) -> list[Value]:
    require(not op.sorted and "first" not in op.results, "TFLite's UNIQUE is plainer")
    axis = normalize_axis(known(op.axis, "its axis"), x.rank)
    require(b.lowering or (x.rank == 1 and "counts" not in op.results), "TFLite's UNIQUE is for vectors")
    values, back = _distinct(b, x, op.dtype) if x.rank == 1 else _distinct_entries(b, x, axis)
    found = {"values": values, "inverse": vectors.cast(b, back, op.dtype)}
    if "counts" in op.results:
        found["counts"] = vectors.cast(b, scatter.tally(b, back, vectors.size_of(b, values, axis)), op.dtype)
    return [found[name] for name in op.results]


def _distinct(b: Builder, x: Value, dtype: dtypes.DType = dtypes.int64) -> list[Value]:
    return b.native_node("UNIQUE", [x], {"idx_out_type": dtype, OUTPUT_DTYPES: (x.dtype, dtype)}, 2).outputs


def _distinct_entries(b: Builder, x: Value, axis: int) -> list[Value]:
    """Entries are numbered by their first element, then by that number and their next element, and so on."""
    width, count = sizes.product(with_size(x.dims, axis)), vectors.size_of(b, x, axis)
    require(isinstance(width, int) and 0 < width <= _MAX_KEYS, "its entries are too large to compare")
    keys = b.results(Unstack(1, width), vectors.reshape(b, moved_axis(b, x, axis, 0), count, width))  # type: ignore[arg-type]
    numbered = (_distinct(b, key) for key in keys)
    kinds, back = reduce(lambda p, q: _distinct(b, b(Add, b(Mul, p[1], count), q[1])), numbered)
    at = int32(b, scatter.positions(b, back, 0))
    return [b(Gather(axis), x, b(scatter.SegmentReduce("min"), at, back, vectors.size_of(b, kinds, 0))), back]
