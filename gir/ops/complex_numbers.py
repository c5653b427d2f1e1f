"""What only complex numbers have: parts and conjugates."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.ir.tensor import Array
from gir.ops.base import Op, Types
from gir.ops.elementwise import Elementwise
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

PART_DTYPES = {dtypes.complex64: dtypes.float32, dtypes.complex128: dtypes.float64}


class ComplexPart(Elementwise):
    """A real function of a complex number."""

    def result_dtype(self, x: Value, *others: Any) -> DType:
        return PART_DTYPES.get(x.dtype, dtypes.unknown)


class RealPart(ComplexPart):
    def evaluate(self, x: Array) -> Array:
        return x.real


class ImaginaryPart(ComplexPart):
    def evaluate(self, x: Array) -> Array:
        return x.imag


class Magnitude(ComplexPart):
    function = np.abs


class Phase(ComplexPart):
    def evaluate(self, x: Array) -> Any:
        return np.angle(x)


class FromParts(Elementwise):
    """Complex numbers from their real and imaginary parts."""

    dtype: DType

    def result_dtype(self, x: Value, *others: Any) -> DType:
        return self.dtype

    def evaluate(self, real: Array, imaginary: Array) -> Array:
        result = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), self.dtype.numpy)
        result.real, result.imag = real, imaginary  # A product with 1j would turn an infinity into a NaN.
        return result


class Conjugate(Elementwise):
    function = np.conjugate


class OnConjugates(Op):
    """Another operator, with the operands at some positions conjugated first."""

    op: Op
    positions: tuple[int, ...] = (0,)

    def infer(self, *operands: Value) -> Types:
        return self.op.infer(*operands)

    def flops(self, result: Value, *operands: Value) -> Dim:
        return self.op.flops(result, *operands)

    def evaluate(self, *arrays: Array) -> Any:
        return self.op.evaluate(*(x.conj() if i in self.positions else x for i, x in enumerate(arrays)))

    def decompose(self, b: Builder, *operands: Value) -> Value:
        return b(self.op, *(b(Conjugate, x) if i in self.positions else x for i, x in enumerate(operands)))
