"""Layers as the runtimes for small devices have them, and weights in the forms that those store."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from gir import sizes
from gir.ir.tensor import Array, Tensor
from gir.ir.types import Type, require_equal
from gir.ops import vectors
from gir.ops.base import Effect, Lane, LikeOperand, Op, Perm, Permuted, Types, lanes_beside
from gir.ops.decomposed import Decomposed
from gir.ops.elementwise import Add, Cast, Div, Elementwise, Maximum, Minimum, Mul, Sqrt, Square, Sub
from gir.ops.indexing import Concat, Unstack
from gir.ops.linalg import Gemm, MatMul
from gir.ops.normalization import Softmax
from gir.ops.pooling import AveragePool
from gir.ops.reduction import ReduceSum
from gir.ops.scatter import ScatterND
from gir.ops.shapes import Expand, Range, Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


class Activated(Decomposed):
    """An operator whose result goes through an activation, within one kernel. The operands are that operator's."""

    op: Op
    activation: Elementwise
    bounds: tuple[float, ...] = ()  # The activation's further operands, as for a `Clip`.

    def infer(self, *operands: Any) -> Types:
        return self.op.infer(*operands)

    def check(self, *operands: Any) -> None:
        self.op.check(*operands)

    def flops(self, result: Value, *operands: Any) -> Dim:
        return self.op.flops(result, *operands) + self.activation.flops(result)

    def permuted(self, perm: Perm, *operands: Any) -> Permuted | None:
        moved = self.op.permuted(perm, *operands)
        return moved and moved._replace(op=self.replace(op=moved.op))

    def lanes(self, *operands: Any) -> list[Lane]:
        return self.op.lanes(*operands)

    def decompose(self, b: Builder, *operands: Any) -> Value:
        return b(self.activation, b(self.op, *operands), *self.bounds)


def unactivated(op: Op) -> Op:
    return op.op if isinstance(op, Activated) else op


class Dense(Decomposed):
    """Operands: data, weights as [outputs, inputs], and an optional bias. The data is taken as rows of that length.

    The result is a matrix or, if it `keeps_rank`, has the data's leading axes.
    """

    keeps_rank: bool = False

    def infer(self, x: Value, w: Value, bias: Value | None = None) -> Type:
        outputs, inputs = w.dims
        if self.keeps_rank:
            return Type(x.dtype, x.shape and (*x.shape[:-1], outputs))
        rows = None if x.shape is None else sizes.exact_divide(sizes.product(x.shape), inputs)
        return Type(x.dtype, (sizes.unknown() if rows is None else rows, outputs))

    def check(self, x: Value, w: Value, bias: Value | None = None) -> None:
        if self.keeps_rank:
            require_equal(x.dims[-1], w.dims[1], "its data must be as long as its weights' rows")

    def flops(self, result: Value, x: Value, w: Value, bias: Value | None = None) -> Dim:
        return sizes.product(result.dims) * (2 * w.dims[1] + (bias is not None))

    def lanes(self, x: Value, w: Value, bias: Value | None = None) -> list[Lane]:
        if self.keeps_rank:
            return lanes_beside((-1,), x.rank)
        return [Lane((0,), (0,))] * (sizes.product(x.dims[1:]) == w.dims[1])

    def decompose(self, b: Builder, x: Value, w: Value, bias: Value | None = None) -> Value:
        if not self.keeps_rank:
            return b(Gemm(transpose_b=True), vectors.reshape(b, x, -1, vectors.size_of(b, w, 1)), w, bias)
        product = b(MatMul(transpose_b=True), x, w)
        return product if bias is None else b(Add, product, bias)


class _AlongLast(LikeOperand, Decomposed):
    def flops(self, result: Value, *operands: Any) -> Dim:
        return 4 * sizes.product(result.dims)

    def lanes(self, x: Value) -> list[Lane]:
        return lanes_beside((-1,), x.rank)


class ScaledSoftmax(_AlongLast):
    """The softmax of `factor * x`, along the last axis."""

    factor: float

    def decompose(self, b: Builder, x: Value) -> Value:
        return b(Softmax(-1), b(Mul, x, self.factor))


class UnitLength(_AlongLast):
    """Divides by the length along the last axis, or by `least` if that is more."""

    least: float

    def decompose(self, b: Builder, x: Value) -> Value:
        length = b(Sqrt, b(ReduceSum.over(x, (-1,), True), b(Square, x)))
        return b(Div, x, b(Maximum, length, self.least))


class RootMeanSquare(Decomposed):
    """Of each window of a pool."""

    pool: AveragePool

    def infer(self, x: Value) -> Type:
        return self.pool.infer(x)

    def flops(self, result: Value, x: Value) -> Dim:
        return 2 * self.pool.flops(result, x)

    def lanes(self, x: Value) -> list[Lane]:
        return self.pool.lanes(x)

    def decompose(self, b: Builder, x: Value) -> Value:
        return b(Sqrt, b(self.pool, b(Square, x)))


class UpdateWindow(LikeOperand, Decomposed):
    """Operands: data, a block to write into it, and where that starts, which is moved until the block fits."""

    def decompose(self, b: Builder, x: Value, block: Value, starts: Value) -> Value:
        shape = vectors.shape_of(b, block)
        room = b(Sub, vectors.shape_of(b, x), shape)
        firsts = b.results(Unstack(0, x.rank), b(Maximum, b(Minimum, vectors.vector(b, starts), room), 0))
        # The last axes, which the block spans, need no coordinates.
        depth = max((axis for axis in range(x.rank) if x.dims[axis] != block.dims[axis]), default=0) + 1
        grid, columns = vectors.vector(b, vectors.sizes_of(b, block, range(depth)), 1), []
        for axis in range(depth):
            places = b(Add, b(Range, 0, vectors.size_of(b, block, axis), 1), firsts[axis])
            columns.append(b(Expand, b(Unsqueeze(tuple(range(1, depth - axis + 1))), places), grid))
        return b(ScatterND, x, b(Concat(depth), *columns), block)


class Unpacked(Op):
    """Restores weights from a form that is smaller in the file, and so is not folded. A conversion leaves it out."""

    cast: Cast | None = None

    foldable = False

    def infer(self, x: Value) -> Type:
        return self.cast.infer(x) if self.cast else x.type

    def evaluate(self, x: Array) -> Array:
        return self.cast.evaluate(x) if self.cast else x

    def decompose(self, b: Builder, x: Value) -> Value:
        if self.cast is None:
            return x
        if x.tensor is None:
            return b(self.cast, x)
        return b.constant(Tensor(self.cast.dtype, x.tensor.shape, partial(_widened, self.cast, x.tensor)))


def _widened(cast: Cast, tensor: Tensor) -> Array:
    return tensor.numpy().astype(cast.dtype.numpy)


class PackedWeights(Op):
    """A constant whose stored form matters to the kernels that read it, so that it is not known as one."""

    tensor: Tensor

    effect = Effect.FRESH

    def infer(self) -> Type:
        return self.tensor.type

    def evaluate(self) -> Array:
        return self.tensor.numpy()

    def decompose(self, b: Builder) -> Value:
        return b.constant(self.tensor)
