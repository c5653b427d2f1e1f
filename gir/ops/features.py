"""Preparing the features of a classical model: rows of a matrix, or one row as a vector."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from gir import dtypes
from gir.dtypes import DType
from gir.errors import require
from gir.ops import elementwise as ops
from gir.ops import vectors
from gir.ops.composed import Composed, Sizeless
from gir.ops.indexing import Concat, Gather
from gir.ops.padding import Pad
from gir.ops.reduction import ReduceL1, ReduceL2, ReduceMax
from gir.ops.shapes import Unsqueeze

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


def as_rows(b: Builder, x: Value, dtype: DType = dtypes.float32) -> Value:
    require(x.rank in (1, 2), "its input is neither a vector nor a matrix")
    return ops.as_dtype(b, b(Unsqueeze((0,)), x) if x.rank == 1 else x, dtype)


class NormalizeRows(Sizeless):
    """Divides each row by its "L1" or "L2" norm or by its "MAX", in float32, unless that is 0."""

    norm: str

    def decompose(self, b: Builder, x: Value) -> Value:
        x = ops.as_dtype(b, x, dtypes.float32)
        norm = b({"L1": ReduceL1, "L2": ReduceL2, "MAX": ReduceMax}[self.norm]((x.rank - 1,), True), x)
        return b(ops.Div, x, b(ops.Where, b(ops.Equal, norm, 0), 1, norm))


class Impute(Sizeless):
    """Puts the second operand in place of each element that is `missing`, which may be a NaN."""

    missing: float

    def decompose(self, b: Builder, x: Value, substitutes: Value) -> Value:
        is_missing = b(ops.IsNaN, x) if math.isnan(self.missing) else b(ops.Equal, x, self.missing)
        return b(ops.Where, is_missing, substitutes, x)


class PickColumns(Composed):
    """The entries of the last axis at the flattened indices. A vector gives a matrix of one row."""

    def decompose(self, b: Builder, x: Value, indices: Value) -> Value:
        x = as_rows(b, x, x.dtype) if x.rank == 1 else x
        return b(Gather(x.rank - 1), x, vectors.reshape(b, indices, -1))


class JoinColumns(Composed):
    """Sets its operands' rows side by side in float32, each cut or filled with zeros to its width."""

    widths: tuple[int, ...]

    def decompose(self, b: Builder, *operands: Value) -> Value:
        parts = []
        for x, width in zip(operands, self.widths, strict=True):
            if x.rank > 2:
                x = vectors.reshape(b, x, vectors.size_of(b, x, 0), vectors.count(b, x, range(1, x.rank)))
            x = as_rows(b, x)
            parts.append(x if x.dims[1] == width else vectors.take(b, b(Pad, x, [[0, 0], [0, width]]), 1, 0, width))
        return b(Concat(1), *parts) if len(parts) > 1 else parts[0]
