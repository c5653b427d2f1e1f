"""Exact rewrites that show the quantizer more layers."""

from __future__ import annotations

from gir.errors import require
from gir.ir.node import Value
from gir.ops.linalg import Einsum
from gir.rewrite.edit import Edit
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
