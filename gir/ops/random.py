"""Random draws. They are never folded or merged."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.errors import require
from gir.ir.tensor import Array
from gir.ir.types import Type, unknown_shape
from gir.ops import vectors
from gir.ops.base import EachElement, Effect, Lane, Op, Values
from gir.ops.elementwise import Add, Cast, Floor, Mul, Sub
from gir.ops.shapes import Expand, Fill, Unsqueeze

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.ops.rows import Rows
    from gir.rewrite.builder import Builder


class Random(Op):
    """A tensor of the given shape: `offset + scale * draw`, where the draws are from the standard distribution."""

    distribution: str  # "uniform", "normal", or one that only a single format has.
    dtype: DType
    seeded: bool = False  # Then the draws are the same in every session, and no other runtime can repeat them.
    offset: float = 0.0
    scale: float = 1.0

    effect = Effect.FRESH

    def infer(self, shape: Value, *parameters: Value) -> Type:
        return Type(self.dtype, shape.as_shape())

    def decompose(self, b: Builder, shape: Value, *bounds: Value) -> Value:
        require(not self.seeded, "another runtime would draw other numbers from its seed")
        require(self.distribution == "uniform integer", f"the target draws no {self.distribution} {self.dtype}")
        low, high = (b(Cast(dtypes.float64), bound) for bound in bounds)
        offsets = b(Floor, b(Mul, b(Random("uniform", dtypes.float64), shape), b(Sub, high, low)))
        return b(Add, b(Cast(self.dtype), offsets), bounds[0])

    def over_rows(self, b: Builder, rows: Rows, shape: Value, *parameters: Value) -> Values:
        return b(self, rows.prefixed(rows.count, shape), *rows.shared(*parameters))


class RandomLike(EachElement):
    """A draw in the shape of its operand."""

    draw: Random

    effect = Effect.FRESH

    def infer(self, x: Value) -> Type:
        return Type(self.draw.dtype, x.shape)

    def decompose(self, b: Builder, x: Value) -> Value:
        return b(self.draw, vectors.shape_of(b, x))


class Multinomial(Op):
    """Operands: logits [batch, classes], and how many classes to draw for each row. Only finite logits count."""

    dtype: DType
    seeded: bool = False

    effect = Effect.FRESH

    def infer(self, logits: Value, count: Value) -> Type:
        return Type(self.dtype, ((logits.shape or unknown_shape(2))[0], *(count.as_shape() or unknown_shape(1))))

    def lanes(self, *operands: Any) -> list[Lane]:
        return [Lane((0,), (0,))]

    def decompose(self, b: Builder, logits: Value, count: Value) -> Value:
        """One draw from each of so many copies of a row."""
        require(not self.seeded, "another runtime would draw other numbers from its seed")
        require(count.tensor is None or count.item() != 1, "the target cannot draw classes")
        batch, classes = (vectors.size_of(b, logits, axis) for axis in range(2))
        copies = b(Expand(exact=True), b(Unsqueeze((1,)), logits), vectors.vector(b, batch, count, classes))
        rows = vectors.reshape(b, copies, vectors.count(b, copies, (0, 1)), classes)
        return vectors.reshape(b, b(self, rows, b.constant(1, dtypes.int32)), batch, count)


class InferenceDropout(EachElement):
    """A dropout that keeps everything: its operand, and a mask that says so."""

    def infer(self, x: Value) -> tuple[Type, Type]:
        return x.type, Type(dtypes.bool_, x.shape)

    def evaluate(self, x: Array) -> Any:
        return x, np.ones(x.shape, bool)

    def decompose(self, b: Builder, x: Value) -> list[Value]:
        return [x, b(Fill, vectors.shape_of(b, x), b.constant(True))]
