"""Matrix products."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import sizes
from gir.errors import require
from gir.ir.tensor import Array
from gir.ir.types import Shape, Type, broadcast_shapes, require_equal, unknown_shape
from gir.ops import vectors
from gir.ops.base import Lane, Op, Perm, Values, broadcast_axis, lanes_beside
from gir.ops.elementwise import Add, Mul, at_least_single, in_wider_type
from gir.ops.shapes import Squeeze, Transpose, Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.ops.rows import Rows
    from gir.rewrite.builder import Builder


def last_two_swapped(rank: int) -> Perm:
    return *range(rank - 2), rank - 1, rank - 2


def _labelled_lanes(terms: Sequence[str], result: str) -> list[Lane]:
    return [
        Lane(tuple(term.index(label) if label in term else None for term in terms), (axis,))
        for axis, label in enumerate(result)
        if all(term.count(label) < 2 for term in terms)
    ]


class Product(Op):
    """A transpose swaps an operand's last two axes."""

    transpose_a: bool = False
    transpose_b: bool = False
    passes_zeros = is_layer = True

    def labels(self, ranks: Sequence[int]) -> tuple[list[str], str]:
        """The product as an Einsum would spell it: a letter for every axis of each operand and of the result."""
        require(1 < min(ranks) <= max(ranks) <= 12, "an operand is a vector, or has too many axes")
        batch = "abcdefghij"[: max(ranks) - 2]
        matrices = ("km" if self.transpose_a else "mk", "nk" if self.transpose_b else "kn")
        return [(batch + matrix)[-rank:] for matrix, rank in zip(matrices, ranks, strict=True)], batch + "mn"

    def _shape(self, a: Shape, b: Shape) -> Shape:
        require(a and b, "an operand is a scalar")
        rows = a[-1:] if self.transpose_a else a[-2:-1]
        columns = b[-2:-1] if self.transpose_b else b[-1:] if len(b) > 1 else ()
        return *(broadcast_shapes(a[:-2], b[:-2]) or ()), *rows, *columns

    def check(self, a: Value, b: Value, c: Value | None = None) -> None:
        require(a.rank and b.rank, "an operand is a scalar")
        left = a.dims[-2 if self.transpose_a and a.rank > 1 else -1]
        require_equal(left, b.dims[-1 if self.transpose_b or b.rank == 1 else -2], "its inner sizes must be equal")
        if c is not None:
            broadcast_shapes(self._shape(a.dims, b.dims), c.shape)

    def evaluate(self, a: Array, b: Array) -> Any:
        a, b = at_least_single(a), at_least_single(b)
        return (a.swapaxes(-1, -2) if self.transpose_a else a) @ (b.swapaxes(-1, -2) if self.transpose_b else b)

    def flops(self, result: Value, a: Value, b: Value, c: Value | None = None) -> Dim:
        depth = a.dims[-2 if self.transpose_a else -1]
        if not isinstance(depth, int):
            depth = b.dims[-1 if self.transpose_b or b.rank == 1 else -2]
        return sizes.product(result.dims) * (2 * depth + (c is not None))

    def lanes(self, a: Value, b: Value, c: Value | None = None) -> list[Lane]:
        terms, result = self.labels([a.rank, b.rank])
        return [
            lane._replace(
                operands=(*lane.operands, broadcast_axis(c, axis, len(result))),
                broadcasts=(0, 1) if axis < len(result) - 2 else (2,),
            )
            for axis, lane in enumerate(_labelled_lanes(terms, result))
        ]


class MatMul(Product):
    """As in numpy: leading axes broadcast, and a vector is a row on the left or a column on the right."""

    matrices: bool = False  # Both operands are known to have rank 2, whatever their types say.

    def infer(self, a: Value, b: Value) -> Type:
        if self.matrices:
            require(a.shape != () and b.shape != (), "an operand is a scalar")
            return Type(a.dtype, self._shape(a.shape or unknown_shape(2), b.shape or unknown_shape(2)))
        return Type(a.dtype, None if a.shape is None or b.shape is None else self._shape(a.shape, b.shape))

    def decompose(self, b: Builder, x: Value, y: Value) -> Value:
        if self.transpose_a or self.transpose_b:
            x = b(Transpose(last_two_swapped(2 if self.matrices else x.rank)), x) if self.transpose_a else x
            y = b(Transpose(last_two_swapped(2 if self.matrices else y.rank)), y) if self.transpose_b else y
            return b(MatMul(matrices=self.matrices), x, y)
        if y.rank == 1:
            return b(Squeeze((max(x.rank - 1, 0),)), b(self, x, b(Unsqueeze((1,)), y)))
        if x.rank == 1:
            return b(Squeeze((y.rank - 2,)), b(self, b(Unsqueeze((0,)), x), y))
        return in_wider_type(b, self, x, y)[0]

    def on_matrices(self, a: Value, b: Value) -> bool:
        return self.matrices or len(a.shape or ()) == len(b.shape or ()) == 2

    def over_rows(self, b: Builder, rows: Rows, x: Value, y: Value) -> Values:
        op, ranks = self.replace(matrices=False), (rows.rank(x), rows.rank(y))
        if y not in rows and ranks[1] <= 2:
            return b(op, x, y)
        rank = max(*ranks, 2)
        # Beside the rows' axis a vector would pass for a matrix, so it is made one.
        left = rows.aligned(x, rank) if x in rows or ranks[0] > 1 else b(Unsqueeze((0,)), x)
        right = rows.aligned(y, rank) if ranks[1] > 1 else b(Unsqueeze((-1,)), rows.aligned(y, rank - 1))
        added = tuple(axis for axis, own in zip((rank - 1, rank), ranks, strict=True) if own == 1)
        return b(Squeeze(added), b(op, left, right)) if added else b(op, left, right)


class Gemm(Product):
    """alpha * a @ b + beta * c, for matrices. The optional c broadcasts to the product, never the other way."""

    alpha: float = 1.0
    beta: float = 1.0

    def infer(self, a: Value, b: Value, c: Value | None = None) -> Type:
        return Type(a.dtype, self._shape(a.shape or unknown_shape(2), b.shape or unknown_shape(2)))

    def evaluate(self, a: Array, b: Array, c: Array | None = None) -> Any:
        product = super().evaluate(a, b) if self.alpha == 1 else self.alpha * super().evaluate(a, b)
        return product if c is None or self.beta == 0 else product + (c if self.beta == 1 else self.beta * c)

    def decompose(self, b: Builder, x: Value, y: Value, c: Value | None = None) -> Value:
        return self._finished(b, b(MatMul(self.transpose_a, self.transpose_b, matrices=True), x, y), c)

    def over_rows(self, b: Builder, rows: Rows, x: Value, y: Value, c: Value | None = None) -> Values:
        product = b(MatMul(self.transpose_a, self.transpose_b), x if y in rows else rows.spread(x), y)
        return self._finished(b, product, rows.aligned(c, 2))

    def _finished(self, b: Builder, product: Value, c: Value | None) -> Value:
        require(product.dtype.is_float or self.alpha == self.beta == 1, "it scales integers")
        product = product if self.alpha == 1 else b(Mul, product, self.alpha)
        if c is None or self.beta == 0:
            return product
        return b(Add, product, c if self.beta == 1 else b(Mul, c, self.beta))


class Einsum(Op):
    equation: str
    passes_zeros = is_layer = True

    @staticmethod
    def spelled(terms: Sequence[str], result: str) -> Einsum:
        return Einsum(f"{','.join(terms)}->{result}")

    def labels(self, ranks: Sequence[int]) -> tuple[list[str], str]:
        """A letter for every axis of each operand and of the result, with any ellipsis spelled out."""
        left, arrow, result = self.equation.replace(" ", "").partition("->")
        terms = left.split(",")
        if not arrow:
            once = sorted(label for label, count in Counter(left).items() if count == 1 and label.isalpha())
            result = "..." * ("..." in left) + "".join(once)
        hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
        fits = all(count == 0 or (count > 0 and "..." in term) for term, count in zip(terms, hidden, strict=True))
        require(fits, "the equation does not fit the operands")
        spare = "".join(letter for letter in string.ascii_letters if letter not in self.equation)[: max(hidden)]
        terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
        return terms, result.replace("...", spare)

    def _sizes(self, operands: Sequence[Value]) -> tuple[dict[str, Dim], str]:
        terms, result = self.labels([operand.rank for operand in operands])
        found: dict[str, Dim] = {}
        for term, operand in zip(terms, operands, strict=True):
            for label, size in zip(term, operand.dims, strict=True):
                found[label] = sizes.broadcast(found.get(label, 1), size)
        require(found.keys() >= set(result), "the result has an axis that no operand has")
        return found, result

    def infer(self, *operands: Value) -> Type:
        found, result = self._sizes(operands)
        return Type(operands[0].dtype, tuple(found[label] for label in result))

    def evaluate(self, *arrays: Array) -> Any:
        explicit = self.spelled(*self.labels([array.ndim for array in arrays]))
        return np.einsum(explicit.equation, *map(at_least_single, arrays), optimize=len(arrays) > 1)

    def flops(self, result: Value, *operands: Value) -> Dim:
        found, kept = self._sizes(operands)
        return sizes.product(found.values()) * (len(operands) - 1 + (len(found) > len(kept)))

    def decompose(self, b: Builder, *operands: Value) -> Value:
        """Two operands at a time, and without the axes that broadcast."""
        (terms, result), (found, _) = self.labels([x.rank for x in operands]), self._sizes(operands)
        left = list(operands)
        for position, (term, x) in enumerate(zip(terms, operands, strict=True)):
            if axes := tuple(axis for axis, label in enumerate(term) if x.dims[axis] == 1 != found[label]):
                left[position] = b(Squeeze(axes), x)
                terms[position] = "".join(label for axis, label in enumerate(term) if axis not in axes)
        if len(operands) > 2:
            later = result + "".join(terms[2:])
            kept = "".join(label for label in dict.fromkeys(terms[0] + terms[1]) if label in later)
            left[:2], terms[:2] = [b(Einsum.spelled(terms[:2], kept), *left[:2])], [kept]
        if left != list(operands):
            return b(Einsum.spelled(terms, result), *left)
        if len(operands) == 2 and self.is_product(terms[0], terms[1], result):
            return _as_product(b, operands, terms, result)
        return in_wider_type(b, self, *operands)[0]

    @staticmethod
    def is_product(left: str, right: str, result: str) -> bool:
        """Whether it is a matrix product, but for the order and the grouping of the axes."""
        return all(len({*term}) == len(term) for term in (left, right)) and {*left} ^ {*right} <= {*result}

    def broadcasts(self, operands: Sequence[Value]) -> bool:
        """Whether an axis of size 1 is known to meet a longer one."""
        (terms, _), (found, _) = self.labels([x.rank for x in operands]), self._sizes(operands)
        axes = (pair for term, x in zip(terms, operands, strict=True) for pair in zip(term, x.dims, strict=True))
        return any(size == 1 != found[label] for label, size in axes)

    def lanes(self, *operands: Value) -> list[Lane]:
        return _labelled_lanes(*self.labels([x.rank for x in operands]))

    def over_rows(self, b: Builder, rows: Rows, *operands: Value) -> Values:
        terms, result = self.labels([rows.rank(x) for x in operands])
        row = min(set(string.ascii_lowercase).difference(*terms), default="")
        require(row, "it uses every letter")
        terms = [row * (x in rows) + term for x, term in zip(operands, terms, strict=True)]
        return b(Einsum.spelled(terms, row + result), *operands)


def _as_product(b: Builder, operands: Sequence[Value], terms: Sequence[str], result: str) -> Value:
    left, right = terms
    batch = [label for label in result if label in left and label in right]
    rows, columns = ([label for label in result if label not in other] for other in (right, left))
    depth = [label for label in left if label not in result]

    def matrices(x: Value, term: str, *groups: list[str]) -> Value:
        axes = [[term.index(label) for label in group] for group in (batch, *groups)]
        turned = b(Transpose(tuple(axis for group in axes for axis in group)), x)
        if all(len(group) == 1 for group in groups):
            return turned
        return vectors.reshape(b, turned, vectors.sizes_of(b, x, axes[0]), *(vectors.count(b, x, g) for g in axes[1:]))

    product = b(MatMul, matrices(operands[0], left, rows, depth), matrices(operands[1], right, depth, columns))
    if len(rows) != 1 or len(columns) != 1:
        parts = zip(operands, terms, (rows, columns), strict=True)
        free = (vectors.sizes_of(b, x, map(term.index, group)) for x, term, group in parts)
        product = vectors.reshape(b, product, vectors.sizes_of(b, product, range(len(batch))), *free)
    return b(Transpose(tuple(map((batch + rows + columns).index, result))), product)


class Determinant(Op):
    def infer(self, x: Value) -> Type:
        return Type(x.dtype, x.dims[:-2])

    def evaluate(self, x: Array) -> Any:
        return np.linalg.det(at_least_single(x))

    def flops(self, result: Value, x: Value) -> Dim:
        return 2 * sizes.product(x.dims) * x.dims[-1] // 3

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return lanes_beside((-2, -1), x.rank)

    def over_rows(self, b: Builder, rows: Rows, x: Value, *others: Any) -> Values:
        return b.results(self, x, *rows.shared(*others))
