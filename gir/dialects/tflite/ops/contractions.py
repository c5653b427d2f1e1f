"""The products and sums for which TFLite has no kernel."""

from __future__ import annotations

from gir.dialects.tflite.dialect import tflite
from gir.errors import Lacking
from gir.ir.node import Value
from gir.ops.diagonals import Diagonal
from gir.ops.elementwise import Mul
from gir.ops.linalg import Einsum, MatMul, last_two_swapped
from gir.ops.reduction import ReduceSum
from gir.ops.shapes import Transpose, Unsqueeze
from gir.rewrite.builder import Builder


@tflite.resorts_to(MatMul, when=lambda b: True)
def _product_of_integers(b: Builder, op: MatMul, x: Value, y: Value) -> Value:
    if not x.dtype.is_integer or min(x.rank, y.rank) < 2:
        raise Lacking(op.name, x.dtype)
    x = b(Transpose(last_two_swapped(x.rank)), x) if op.transpose_a else x
    y = y if op.transpose_b else b(Transpose(last_two_swapped(y.rank)), y)
    terms = b(Mul, b(Unsqueeze((x.rank - 1,)), x), b(Unsqueeze((y.rank - 2,)), y))
    return b(ReduceSum((terms.rank - 1,)), terms)


@tflite.resorts_to(Einsum, when=lambda b: True)
def _one_operand_first(b: Builder, op: Einsum, *operands: Value) -> Value:
    """Once each operand's own diagonals and sums are taken, a plain product is left."""
    terms, result = op.labels([x.rank for x in operands])
    if len(operands) == 1:
        return _arranged(b, operands[0], terms[0], result)
    needed = [result + "".join(terms[:i] + terms[i + 1 :]) for i in range(len(terms))]
    kept = ["".join(dict.fromkeys(filter(rest.count, term))) for term, rest in zip(terms, needed, strict=True)]
    if kept == terms:
        raise Lacking(op.name, operands[0].dtype)
    return b(Einsum.spelled(kept, result), *map(lambda *each: _arranged(b, *each), operands, terms, kept))


def _arranged(b: Builder, x: Value, term: str, result: str) -> Value:
    while repeated := next((label for label in term if term.count(label) > 1), None):
        pair = term.index(repeated), term.rindex(repeated)
        others = [axis for axis in range(len(term)) if axis not in pair]
        x, term = b(Diagonal, b(Transpose((*others, *pair)), x)), "".join(term[axis] for axis in others) + repeated
    if summed := tuple(axis for axis, label in enumerate(term) if label not in result):
        x, term = b(ReduceSum(summed), x), "".join(filter(result.count, term))
    return x if term == result else b(Transpose(tuple(map(term.index, result))), x)
