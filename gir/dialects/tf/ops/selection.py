"""Operators that read, write or mark elements by their coordinates or values."""

from gir import dtypes, sizes
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import require
from gir.ir.node import Value
from gir.ops import scatter, vectors
from gir.ops.selection import Band, NonZero, OneHot, ReverseSequence, Roll, Triangle, Unique
from gir.rewrite.builder import Builder

_SCATTERS = {"TensorScatterUpdate": "none"} | {f"TensorScatter{n}": n.lower() for n in ("Add", "Sub", "Max", "Min")}
_SEGMENTS = {f"UnsortedSegment{n}": r for n, r in {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}.items()}
_UNIQUE_RESULTS = ("values", "inverse", "counts")

tf.maps(scatter.GatherND, "GatherNd")
tf.maps(scatter.ScatterIntoZeros, "ScatterNd")
tf.maps(scatter.InvertPermutation, "InvertPermutation")
tf.maps(scatter.Stitch, "DynamicStitch")
tf.maps(Band, "MatrixBandPart")
tf.maps(NonZero, "Where")
tf.maps(ReverseSequence, "ReverseSequence", batch_axis="batch_dim", time_axis="seq_dim")
tf.reads(OneHot, "OneHot", axis="axis")
tf.reads(scatter.SparseToDense, "SparseToDense", ignoring="validate_indices")
for _op, _table in ((scatter.ScatterND, _SCATTERS), (scatter.SegmentReduce, _SEGMENTS)):
    for _op_type, _reduction in _table.items():
        tf.reads(_op(_reduction), _op_type)


def _named(table: dict[str, str], reduction: str) -> str:
    names = [name for name, does in table.items() if does == reduction]
    require(names, f"TensorFlow cannot do that with {reduction}")
    return names[0]


@tf.emits(scatter.ScatterND)
def _emit_scatter(b: Builder, op: scatter.ScatterND, x: Value, indices: Value, updates: Value) -> Value:
    require(not op.wraps or vectors.is_nonnegative(indices), "an index may be negative")
    return b.native(_named(_SCATTERS, op.reduction), x, vectors.narrowed(b, indices), updates)


tf.emits(scatter.SegmentReduce)(lambda b, op, *operands: b.native(_named(_SEGMENTS, op.reduction), *operands))


@tf.emits(OneHot)
def _emit_one_hot(b: Builder, op: OneHot, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    axis = op.axis if op.axis >= -1 else op.axis + indices.rank + 1
    return b.native("OneHot", indices, vectors.cast(b, depth, dtypes.int32), on, off, axis=axis)


@tf.emits(Triangle)
def _emit_triangle(b: Builder, op: Triangle, x: Value, k: Value | None = None) -> Value:
    count = (0 if k is None else k.item()) * (-1 if op.upper else 1)
    require(count == 0 or (count > 0 and sizes.at_most(count, x.dims[-1 - op.upper])), "it is not a band")
    return b(Band, x, *(b.constant(n) for n in ((count, -1) if op.upper else (-1, count))))


tf.views("Roll")(lambda n: (Roll(n[2].ints()), n[0], n[1]))


@tf.views("Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2")
def _unique(n: Reading) -> View:
    axes = n[1].ints() if len(n.inputs) > 1 else ()
    return Unique(_UNIQUE_RESULTS[: len(n.node.outputs)], axes[0] if axes else 0, dtype=n["out_idx"]), n[0]


@tf.emits(Unique)
def _emit_unique(b: Builder, op: Unique, x: Value) -> list[Value]:
    require(op.axis is not None and not op.sorted and "first" not in op.results, "TensorFlow's Unique is plainer")
    node = b.native_node("UniqueWithCountsV2", [x, [op.axis]], {"out_idx": op.dtype})
    return [node.outputs[_UNIQUE_RESULTS.index(name)] for name in op.results]
