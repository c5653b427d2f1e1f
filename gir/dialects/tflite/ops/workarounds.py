"""What a conversion writes in place of a node that LiteRT's kernels refuse."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import chain, groupby

from gir import dtypes
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.ops.integer_formulas import in_int64
from gir.dialects.tflite.ops.shapes import holds_sizes, int32, merged
from gir.dtypes import DType
from gir.errors import Decline, Lacking, require
from gir.ir import inference
from gir.ir.node import Node, Value
from gir.ir.types import pad_rank
from gir.ops import vectors
from gir.ops.base import Op
from gir.ops.elementwise import (
    Add,
    Bitcast,
    Cast,
    Elementwise,
    Equal,
    Mul,
    NotEqual,
    Pow,
    SquaredDifference,
    Sub,
    Where,
    as_dtype,
    holds_all,
)
from gir.ops.linalg import MatMul
from gir.ops.movement import Movement
from gir.ops.reduction import Extreme
from gir.ops.shapes import BroadcastShapes, Expand, Fill, Transpose
from gir.rewrite.builder import Builder
from gir.targets.tflite import DATA_AT, RANKS, TYPES


@tflite.works_around("element_types")
def _in_another_type(b: Builder, node: Node) -> Value:
    inputs = list(filter(None, node.inputs))
    op, own = node.op, inputs[DATA_AT.get(node.op_type, 0)].dtype
    offered = [dtypes.of(name) for name in TYPES[node.op_type]]
    wider = [dtype for dtype in offered if dtype.is_float == own.is_float and holds_all(dtype, own)]
    if own is dtypes.int64 and isinstance(op, Elementwise) and dtypes.int32 in offered:
        if not all(map(holds_sizes, inputs)) or isinstance(op, Pow | SquaredDifference):
            return in_int64(b, op, *inputs)
        return as_dtype(b, b(op, *(int32(b, x) for x in inputs)), own)
    if own is dtypes.uint32 and isinstance(op, Elementwise) and node.op_type != "BITWISE_XOR" and not wider:
        return as_dtype(b, b(op, *(as_dtype(b, x, dtypes.int64) for x in inputs)), own)
    if own in (dtypes.uint64, dtypes.float64) and _ignores_meaning(op, own):
        return _as_int64(b, node, own)
    # The extreme of no integers depends on their type.
    if (
        not wider
        or len(node.outputs) > 1
        or "input_quantization" in node.attrs
        or (isinstance(op, Extreme) and own.is_integer)
    ):
        raise Lacking(op.name, own)
    widened = [x and (as_dtype(b, x, wider[0]) if x.dtype is own else x) for x in node.inputs]
    return as_dtype(b, b.native_node(node.op_type, widened, node.attrs).output, node.output.dtype)


def _ignores_meaning(op: Op, dtype: DType) -> bool:
    """Whether it does the same to any integers with the same bits."""
    if isinstance(op, Cast):
        return dtype.is_integer and not op.dtype.is_float
    return isinstance(op, Movement | Where | Fill) or (
        dtype.is_integer and isinstance(op, Add | Sub | Mul | Equal | NotEqual)
    )


def _as_int64(b: Builder, node: Node, own: DType) -> Value:
    require(len(node.outputs) == 1, f"TFLite cannot split {own}")
    operands = [x and (b(Bitcast(dtypes.int64), x) if x.dtype is own else x) for x in node.inputs]
    result = b.native_node(node.op_type, operands, node.attrs).output
    return b(Bitcast(own), result) if node.output.dtype is own and result.dtype is not own else result


@tflite.works_around("result_of_cast")
def _cast_to_uint64(b: Builder, node: Node) -> Value:
    (x,), wanted = node.operands, node.output.dtype
    require(wanted is dtypes.uint64 and not x.dtype.is_float, f"TFLite cannot cast {x.dtype} to {wanted}")
    return b(Bitcast(wanted), as_dtype(b, x, dtypes.int64))


@tflite.works_around("unlike_operands")
def _make_alike(b: Builder, node: Node) -> Value:
    require(node.op_type == "ATAN2", "its operands differ in type")
    whole, shape = _broadcast_shape(b, node.operands), node.output.shape
    spread = [x if x.shape and x.shape == shape else b(Expand(exact=True), x, whole) for x in node.operands]
    for x in spread:
        inference.assume(x, x.type.with_shape(shape))
    return b.native("ATAN2", *spread)


def _broadcast_shape(b: Builder, operands: Sequence[Value], end: int | None = None) -> Value:
    shapes = (vectors.shape_of(b, x) if end is None else vectors.sizes_of(b, x, range(x.rank)[:end]) for x in operands)
    return reduce(lambda p, q: b(BroadcastShapes, p, q), shapes)


@tflite.works_around("ranks")
def _with_fewer_axes(b: Builder, node: Node) -> Value:
    op, operands = node.op, node.operands
    if isinstance(op, Elementwise):
        return _broadcast_in_runs(b, node)
    if isinstance(op, Transpose):
        return _transpose_in_steps(b, operands[0], op.perm)
    if isinstance(op, MatMul):
        batch = _broadcast_shape(b, operands, -2)
        matrices = [vectors.sizes_of(b, x, (-2, -1)) for x in operands]
        spread = [
            b(Expand(exact=True), x, vectors.vector(b, batch, own)) for x, own in zip(operands, matrices, strict=True)
        ]
        product = b(op, *(merged(b, x, [range(x.rank - 2), [-2], [-1]]) for x in spread))
        return vectors.reshape(b, product, batch, vectors.sizes_of(b, product, (1, 2)))
    raise Decline(f"LiteRT has no kernel for more than {RANKS[node.op_type]} axes")


def _broadcast_in_runs(b: Builder, node: Node) -> Value:
    """Neighbouring axes along which the same operands are repeated become one."""
    operands, rank = list(filter(None, node.inputs)), node.output.rank
    columns = list(zip(*(pad_rank(x.dims, rank) for x in operands), strict=True))

    def pattern(axis: int) -> object:
        return [size == 1 for size in columns[axis]] if len({*columns[axis]} - {1}) < 2 else axis

    whole = _broadcast_shape(b, operands)
    runs = [list(run) for _, run in groupby((axis for axis in range(rank) if {*columns[axis]} != {1}), pattern)]
    if len(runs) > RANKS[node.op_type]:
        flat = [vectors.reshape(b, b(Expand(exact=True), x, whole), -1) for x in operands]
    else:
        flat = [
            merged(b, x, [[axis - rank for axis in run if rank - axis <= x.rank] for run in runs]) for x in operands
        ]
    return vectors.reshape(b, b.native_node(node.op_type, flat, node.attrs).output, whole)


def _transpose_in_steps(b: Builder, x: Value, perm: Sequence[int]) -> Value:
    """Axes that stay together become one. If too many are left, each run in turn goes to the end."""
    moving = [axis for axis in range(x.rank) if x.dims[axis] != 1]
    ordered = enumerate(axis for axis in perm if axis in moving)
    runs = [[axis for _, axis in run] for _, run in groupby(ordered, lambda at: moving.index(at[1]) - at[0])]
    result, present = x, sorted(runs)
    if len(runs) <= RANKS["TRANSPOSE"]:
        result = b(Transpose(tuple(map(present.index, runs))), merged(b, x, present)) if len(runs) > 1 else x
    else:
        for run in runs:
            place = present.index(run)
            parts = [vectors.count(b, x, chain(*part)) for part in (present[:place], [run], present[place + 1 :])]
            result = b(Transpose((0, 2, 1)), vectors.reshape(b, result, *parts))
            present.append(present.pop(place))
    return vectors.reshape(b, result, vectors.sizes_of(b, x, perm))
