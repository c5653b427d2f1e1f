"""Exact rewrites that show the quantizer more layers."""

from __future__ import annotations

import numpy as np

from gir import dtypes
from gir.errors import require
from gir.ir.node import Node, Value
from gir.ops.base import Op
from gir.ops.elementwise import Div, Mul
from gir.ops.layers import Activated, Dense, PackedWeights, Unpacked
from gir.ops.linalg import Einsum
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import const
from gir.rewrite.rules import Rule


def _spell_product(b: Edit, op: Einsum, x: Value, w: Value) -> Value:
    terms, result = op.labels([x.rank, w.rank])
    if x.tensor is not None:
        x, w, terms = w, x, terms[::-1]
    is_dense = w.tensor is not None and op.is_product(terms[0], terms[1], result)
    require(is_dense and not {*terms[0]} & {*terms[1]} & {*result}, "it is no product with one matrix of weights")
    b.lowering = True
    return Einsum.spelled(terms, result).decompose(b, x, w)


spell_product = Rule(Einsum.of("x", "w"), _spell_product)


def _spell_kernel(b: Edit, node: Node, op: Op) -> Value:
    b.lowering = True
    return op.decompose(b, *node.operands)  # type: ignore[return-value]


def _multiply_by_inverse(b: Edit, x: Value, divisor: Value) -> Value:
    """Exact but for rounding. Integers have no kernel to divide."""
    sizes = np.abs(divisor.array())
    require(x.dtype is dtypes.float32 and np.all((sizes > 1e-30) & (sizes < 1e30)), "its inverse is extreme")
    return b(Mul, x, 1 / divisor.array())


# For a format whose operators have biases and activations within them, and whose weights may be packed.
SPELL_KERNELS = [
    Rule(Activated.of(...) | Dense.of(...) | Unpacked.of(...) | PackedWeights.of(...), _spell_kernel),
    Rule(Div.of("x", const("divisor")), _multiply_by_inverse),
]
