"""Operators that work on each element by itself, broadcasting their operands."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.errors import require
from gir.ops.base import Op, Perm, Permuted, Role
from gir.sizes import Dim
from gir.tensor import Array
from gir.types import Type, broadcast_shapes

if TYPE_CHECKING:
    from gir.node import Value


class Elementwise(Op):
    total = True

    def result_dtype(self, x: Value, *others: Any) -> DType:
        return x.dtype

    def infer(self, *operands: Any) -> Type:
        shape = broadcast_shapes(*[operand.shape for operand in operands if operand is not None])
        return Type(self.result_dtype(*operands), shape)

    def flops(self, result: Value, *operands: Any) -> Dim:
        return sizes.product(result.dims)

    def permuted(self, perm: Perm, *operands: Any) -> Permuted | None:
        return Permuted(self, (Role.DATA,) * len(operands))


class Add(Elementwise):
    commutative = symbolic = True

    def evaluate(self, a: Array, b: Array) -> Any:
        return a + b


class Sub(Elementwise):
    symbolic = True

    def evaluate(self, a: Array, b: Array) -> Any:
        return a - b


class Mul(Elementwise):
    commutative = symbolic = True

    def evaluate(self, a: Array, b: Array) -> Any:
        return a * b


class Tanh(Elementwise):
    def evaluate(self, x: Array) -> Any:
        return np.tanh(x)


class Cast(Elementwise):
    dtype: DType

    def result_dtype(self, x: Value, *others: Any) -> DType:
        return self.dtype

    def evaluate(self, x: Array) -> Any:
        require(x.dtype != object and self.dtype is not dtypes.string, "strings are spelled by the runtime")
        return x.astype(self.dtype.numpy)

    def evaluate_sizes(self, x: Array) -> Array:
        require(self.dtype in (dtypes.int32, dtypes.int64), "a size might not fit")
        return x
