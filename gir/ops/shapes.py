"""Operators that read or rearrange a tensor's shape."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gir import dtypes
from gir.dtypes import DType
from gir.errors import require
from gir.ops.base import Op, Perm
from gir.sizes import Dim, unknown
from gir.tensor import Array
from gir.types import Type, unknown_shape

if TYPE_CHECKING:
    from gir.node import Value


class Shape(Op):
    """The sizes of axes `start` to `end`, as Python would slice them."""

    dtype: DType = dtypes.int64
    start: int = 0
    end: int | None = None

    def infer(self, x: Value) -> Type:
        return Type(self.dtype, (unknown() if x.shape is None else len(x.shape[self.start : self.end]),))

    def contents(self, x: Value) -> tuple[Dim, ...]:
        return x.dims[self.start : self.end]

    def evaluate(self, x: Array) -> list[int]:
        return list(x.shape[self.start : self.end])


class Transpose(Op):
    """Axis i of the result is axis `perm[i]` of the operand."""

    perm: Perm

    total = symbolic = True

    def infer(self, x: Value) -> Type:
        shape = unknown_shape(len(self.perm)) if x.shape is None else x.shape
        require(sorted(self.perm) == list(range(len(shape))), "perm is not a permutation of the axes")
        return Type(x.dtype, tuple(shape[axis] for axis in self.perm))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.perm)
