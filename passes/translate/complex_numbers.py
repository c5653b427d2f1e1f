"""Complex numbers for a target that has none.

An operator is computed on the real and the imaginary parts as separate tensors. A branch, a loop or a list holds the
two as one, stacked along a last axis; where nothing does, that stack is never read and goes.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from gir import dtypes
from gir.errors import Decline, require
from gir.ir import inference
from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.ops import (
    bookkeeping,
    diagonals,
    fourier,
    lists,
    padding,
    reduction,
    runtime_axes,
    scatter,
    selection,
    vectors,
)
from gir.ops import elementwise as ops
from gir.ops.array_syntax import Traced, traced
from gir.ops.base import Op
from gir.ops.complex_numbers import PART_DTYPES, FromParts, Magnitude, OnConjugates
from gir.ops.convolution import BiasAdd
from gir.ops.indexing import Concat, Gather, Stack
from gir.ops.linalg import Einsum, MatMul
from gir.ops.movement import Movement
from gir.ops.patches import Patches
from gir.ops.shapes import Expand, Fill, FillLike, Rank, Shape, Size
from gir.ops.signal import RealSignal, RealSpectrum, Spectrum, Transform
from gir.ops.sources import Constant, Identity
from gir.passes.translate.complex_formulas import FORMULAS, Pair, magnitude, phase, polar, product, squared_magnitude
from gir.rewrite.builder import Builder

# What only moves or adds numbers, or reads their shape, does the same to each part.
_PART_BY_PART = (
    *(Movement, Identity, Fill, Shape, Size, Rank, Patches, padding.BatchBlocks, padding.DepthBlocks),
    *(bookkeeping.IdentityN, bookkeeping.ShapeN, bookkeeping.EnsureShape),
    *(runtime_axes.DynamicTranspose, runtime_axes.DynamicPad, runtime_axes.DynamicSlice),
    *(diagonals.Diagonal, diagonals.DiagonalMatrix, diagonals.WithDiagonal),
    *(selection.OneHot, selection.Triangle, selection.Band, selection.Compress),
    *(selection.ReverseSequence, selection.Roll, ops.Where, ops.WhereRows),
    *(scatter.GatherND, scatter.GatherElements, scatter.ScatterIntoZeros, scatter.SparseToDense),
    *(scatter.Stitch, scatter.SortedSegmentSum),
    *(ops.Add, ops.AddN, ops.Sub, ops.Neg, BiasAdd, reduction.ReduceSum, reduction.ReduceMean, reduction.CumSum),
)


class ComplexLowering:
    """Translates the nodes that take or give complex numbers."""

    def __init__(self) -> None:
        self._pairs: dict[Value, tuple[Value, Value]] = {}  # By their stack.

    @staticmethod
    def concerns(node: Node) -> bool:
        dtypes_met = [value.dtype for value in (*node.operands, *node.outputs) if value]
        return any(dtype in PART_DTYPES for dtype in (*dtypes_met, vars(node.op).get("dtype")))

    def results(self, b: Builder, node: Node, op: Op, operands: Sequence[Value | None]) -> list[Value]:
        if isinstance(op, lists.ListOp):
            return _on_list(b, op, list(operands))
        pairs = zip(node.operands, operands, strict=True)
        given = [self._pair(b, new) if old and new and old.dtype.is_complex else new for old, new in pairs]
        if isinstance(op, Magnitude) and isinstance(node.operands[0].op, Transform):
            # The everyday case is spared float64, which matters only beyond 1e19 and below 1e-19.
            return [np.sqrt(squared_magnitude(cast(Pair, given[0]))).value]
        made = zip(node.outputs, _OnPairs(b).results(op, *given), strict=False)
        return [self._stack(b, new, old) if old.dtype.is_complex else _real(new) for old, new in made]

    def _pair(self, b: Builder, stack: Value) -> Pair:
        parts = self._pairs.get(stack) or _unstacked(b, stack)
        return _traced_pair(b, parts)

    def _stack(self, b: Builder, pair: Pair, old: Value) -> Value:
        parts = pair.real.value, pair.imag.value
        for part in parts:
            if old.shape is not None and part.tensor is None:
                inference.assume(part, part.type.with_shape(old.shape))
        stack = b(Stack(vectors.axis_of(parts[0], -1, 1)), *parts)
        self._pairs[stack] = parts
        return stack


def _traced_pair(b: Builder, parts: Iterable[Value]) -> Pair:
    return Pair(*(traced(b, part) for part in parts))


def _real(x: Any) -> Value:
    part = x.real if isinstance(x, Pair) else x
    return cast(Value, part.value if isinstance(part, Traced) else part)


def _on_list(b: Builder, op: lists.ListOp, operands: list[Any]) -> list[Value]:
    if isinstance(op, lists.NewList | lists.ListRead):
        op = op.replace(dtype=PART_DTYPES[op.dtype])
        if (shape := operands[-1]).shape:  # That of an entry.
            operands[-1] = b(Concat(0), shape, b.constant([2], shape.dtype))
    if isinstance(op, lists.NewList) and op.settled is not None:
        op = op.replace(settled=(*op.settled, 2))
    return b.results(op, *operands)


class _OnPairs:
    """Like a builder, but its operands and results may be pairs."""

    def __init__(self, b: Builder) -> None:
        self._b = b

    def __call__(self, op: Op | type[Op], *operands: Any) -> Any:
        """For a decomposition, whose numbers are complex like the values beside them."""
        like = next(x.real.value.dtype for x in operands if isinstance(x, Pair))
        given = [self._constant(np.array(x), like) if type(x) in (int, float) else x for x in operands]
        result = self.results(op() if isinstance(op, type) else op, *given)[0]
        return result if isinstance(result, Pair) else _real(result)

    def results(self, op: Op, *operands: Any) -> list[Any]:
        if _is_part_by_part(op, operands):
            sides = ([x[side].value if isinstance(x, Pair) else x for x in operands] for side in (0, 1))
            made = [self._b.results(op, *side) for side in sides]
            return [_traced_pair(self._b, parts) for parts in zip(*made, strict=True)]
        return [self._result(op, *operands)]

    def _result(self, op: Op, x: Any = None, *others: Any) -> Any:
        b, kind = self._b, op.reduction if isinstance(op, reduction.DynamicReduction) else op

        def on(*parts: Any) -> Any:
            return traced(b, b(op, *map(_real, parts)))

        if isinstance(op, Constant):
            require(not op.tensor.problem, op.tensor.problem)
            return self._constant(op.tensor.numpy(), PART_DTYPES[op.tensor.dtype])
        if type(op) in FORMULAS:
            return FORMULAS[type(op)](x, *others)
        if isinstance(op, FromParts):
            return _traced_pair(b, [_broadcast(b, x, others[0]), _broadcast(b, others[0], x)])
        if isinstance(op, ops.Cast):
            return self._cast(x, op.dtype)
        if isinstance(op, ops.Bitcast):
            return self._bitcast(x, op.dtype)
        if isinstance(op, FillLike):
            return _traced_pair(b, [b(op, _real(x)), b(FillLike(0), _real(x))])
        if isinstance(op, MatMul | Einsum) and len(others) == 1:
            return product(x, others[0], on)
        if isinstance(kind, reduction.ReduceProd | reduction.CumProd):
            summing = reduction.ReduceSum if isinstance(kind, reduction.ReduceProd) else reduction.CumSum
            total: Op = summing(**vars(kind))
            total = total if kind is op else op.replace(reduction=total)
            return polar(on(magnitude(x), *others), traced(b, b(total, phase(x).value, *others)))
        if isinstance(kind, reduction.ReduceL2):
            return self._cast(on(magnitude(x), *others).value, _complex_dtype(x))
        if isinstance(op, Transform):
            return self._transform(op, x, *others)
        if isinstance(op, ops.Formula | OnConjugates):
            return op.decompose(cast(Builder, self), x, *others)
        raise Decline(f"{b.dialect.title} has no complex numbers, and gir cannot compute this from their parts")

    def _constant(self, array: Any, dtype: dtypes.DType) -> Pair:
        return _traced_pair(self._b, (self._b.constant(part.copy(), dtype) for part in (array.real, array.imag)))

    def _cast(self, x: Pair | Value, dtype: dtypes.DType) -> Any:
        b = self._b
        if not dtype.is_complex:
            return ops.as_dtype(b, _real(x), dtype)
        if isinstance(x, Pair):
            return x.astype(PART_DTYPES[dtype].numpy)
        real = ops.as_dtype(b, x, PART_DTYPES[dtype])
        return _traced_pair(b, [real, b(Fill, vectors.shape_of(b, real), b.constant(0, real.dtype))])

    def _bitcast(self, x: Pair | Value, dtype: dtypes.DType) -> Any:
        b, is_split = self._b, isinstance(x, Pair)
        require(_real(x).dtype is (dtype if is_split else PART_DTYPES[dtype]), "it reads complex numbers as other bits")
        if isinstance(x, Pair):
            return b(Stack(vectors.axis_of(_real(x), -1, 1)), x.real.value, x.imag.value)
        return _traced_pair(b, _unstacked(b, x))

    def _transform(self, op: Transform, x: Any, lengths: Value | None = None) -> Any:
        b = self._b
        *outer, last = (
            lengths and vectors.cast(b, b(Gather(0), lengths, np.int64(axis)), dtypes.int64) for axis in range(op.axes)
        )
        if isinstance(op, RealSpectrum):
            real, imaginary = fourier.spectrum_of_real(b, x, cast(Value, last))
        else:
            real, imaginary = x.real.value, x.imag.value
        if isinstance(op, Spectrum):
            real, imaginary = fourier.spectrum(b, real, imaginary, -1, None, op.inverse)
        for axis, size in enumerate(outer, -op.axes):
            real, imaginary = fourier.spectrum(b, real, imaginary, axis, size, op.inverse)
        if isinstance(op, RealSignal):
            return fourier.real_of_spectrum(b, real, imaginary, cast(Value, last))
        return _traced_pair(b, [real, imaginary])


def _is_part_by_part(op: Op, operands: Sequence[Any]) -> bool:
    if isinstance(op, scatter.ScatterND | scatter.SegmentReduce):
        return op.reduction in ("none", "add", "sub", "mean")
    kind = op.reduction if isinstance(op, reduction.DynamicReduction) else op
    return isinstance(kind, _PART_BY_PART) or (isinstance(op, Einsum) and len(operands) == 1)


def _unstacked(b: Builder, stack: Value) -> list[Value]:
    return [b(Gather(vectors.axis_of(stack, -1)), stack, np.int64(side)) for side in (0, 1)]


def _complex_dtype(z: Pair) -> dtypes.DType:
    return next(whole for whole, part in PART_DTYPES.items() if part is _real(z).dtype)


def _broadcast(b: Builder, x: Value, other: Value) -> Value:
    covers = other.shape == () or (x.shape is not None and x.shape == other.shape)
    return x if covers else b(Expand, x, vectors.shape_of(b, other))


def refusal_of_port(value: Value, title: str) -> str:
    """Why a complex input or output stays behind, and the nearest cut at which the numbers are real."""
    is_input = value in value.node.graph.inputs or value.fed

    def beyond(x: Value) -> list[Value]:
        if not x.dtype.is_complex:
            return []
        if is_input:
            return [result for reader in x.consumers for result in reader.outputs if result.used]
        return [operand for operand in x.node.inputs if operand and operand.tensor is None]

    ends = (x for x in reach([value], beyond) if x.dtype.is_float and x.tensor is None)
    real = [x for x in ends if x not in value.node.graph.inputs]
    names = shlex.quote(",".join(value.node.graph.dialect.tensor_name(x) for x in real))
    side = "input" if is_input else "output"
    cut = f", or cut where the numbers are real with --{side}s {names}" if real else ""
    return f"{title} has no complex {side}s; export the model with the real and imaginary parts as two {side}s{cut}"
