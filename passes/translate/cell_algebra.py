"""The arithmetic of one step of a recurrent cell, in a form that does not depend on how it was spelled.

However the weights are split, joined, scaled or ordered, a gate comes out as one activation of one sum.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import count, product
from typing import Any, TypeAlias

import numpy as np

from gir.errors import Decline, require
from gir.ir.tensor import Array
from gir.ops import elementwise as ops
from gir.ops.base import Op
from gir.ops.convolution import BiasAdd
from gir.ops.fused import ActivatedLayer
from gir.ops.fused_recurrent import GRUStep, LSTMStep
from gir.ops.indexing import Concat, Slice, Split
from gir.ops.linalg import MatMul
from gir.ops.recurrent import ACTIVATIONS
from gir.ops.sources import Identity
from gir.ops.subscripts import Subscript, Window

Factors: TypeAlias = "frozenset[Form]"
ONE: Factors = frozenset()
SLICES = (Split, Slice, Subscript, Window)

_SPELLED_OUT = (ActivatedLayer, LSTMStep, GRUStep, ops.AddN, ops.MulAdd)
_MAX_TERMS = 16
_numbers = count()


class Form:
    """A matrix with a row for each item of the batch. Two are the same only if they are one object.

    It is the sum of `terms`, which are elementwise products with a weight for each column, and of `products` of forms
    with constant matrices. An atom, such as a state or a `Gate`, is its own only term.
    """

    def __init__(
        self, width: int, terms: Mapping[Factors, Array] | None = None, products: Mapping[Form, Array] = {}
    ) -> None:
        self.width, self.number = width, next(_numbers)
        self.terms = {frozenset([self]): np.ones(width)} if terms is None else terms
        self.products = products

    def plus(self, other: Form) -> Form:
        require(self.width == other.width, "a column is broadcast")
        return Form(self.width, _summed(self.terms, other.terms), _summed(self.products, other.products))

    def scaled(self, weights: Array | float) -> Form:
        if np.all(weights == 1):
            return self
        terms, products = ({key: w * weights for key, w in part.items()} for part in (self.terms, self.products))
        return Form(self.width, terms, products)  # type: ignore[arg-type]

    def shifted(self, amounts: Array | float) -> Form:
        return self.plus(Form(self.width, {ONE: np.zeros(self.width) + amounts}))

    def times(self, other: Form) -> Form:
        """Multiplied out, except that a sum with matrix products stays one factor."""
        sides = [{frozenset([x]): np.ones(x.width)} if x.products else x.terms for x in (self, other)]
        require(self.width == other.width and len(sides[0]) * len(sides[1]) <= _MAX_TERMS, "it is no simple product")
        terms: Mapping[Factors, Array] = {}
        for (left, u), (right, v) in product(*(side.items() for side in sides)):
            require(left.isdisjoint(right), "it has a square")
            terms = _summed(terms, {left | right: u * v})
        return Form(self.width, terms)

    def columns(self, chosen: Array) -> Form:
        require(self.terms.keys() <= {ONE}, "it takes a part of a state")
        terms = {factors: weights[chosen] for factors, weights in self.terms.items()}
        return Form(len(chosen), terms, {x: matrix[:, chosen] for x, matrix in self.products.items()})

    @property
    def atoms(self) -> list[Form]:
        """Oldest first, so that where two readings are right, every run chooses the same."""
        return sorted(ONE.union(*self.terms), key=lambda atom: atom.number)

    def equals(self, *terms: tuple[Array | float, Sequence[Form]]) -> bool:
        """Whether it is this polynomial, up to the rounding of a constant such as 1/6."""
        wanted = {frozenset(factors): weight for weight, factors in terms}
        if self.products or self.terms.keys() != wanted.keys():
            return False
        return all(np.allclose(self.terms[factors], weight, 1e-7, 0) for factors, weight in wanted.items())


class Gate(Form):
    """An activation of a sum."""

    def __init__(self, activation: Op, inner: Form) -> None:
        super().__init__(inner.width)
        self.activation, self.inner = activation, inner

    def columns(self, chosen: Array) -> Form:
        return Gate(self.activation, self.inner.columns(chosen))


def _summed(left: Mapping[Any, Array], right: Mapping[Any, Array]) -> dict[Any, Array]:
    return {**left, **right, **{key: left[key] + right[key] for key in left if key in right}}


class Algebra:
    """Stands in for a builder. Operands are forms, arrays, and tuples of forms that lie side by side."""

    def __init__(self) -> None:
        self._clamps: dict[Form, tuple[Form, float, float]] = {}

    def __call__(self, op: Op | type[Op], *operands: Any) -> Any:
        return self.results(op, *operands)[0]

    def results(self, op: Op | type[Op], *operands: Any, rows: int = 2) -> list[Any]:
        """`rows` is the batch's size, for a slice that spells it out."""
        op = op() if isinstance(op, type) else op
        if isinstance(op, _SPELLED_OUT):
            made: Any = op.decompose(self, *operands)  # type: ignore[arg-type]
            return made if isinstance(made, list) else [made]
        if isinstance(op, SLICES):
            return _sliced(op, rows, *operands)
        return [self._result(op, *operands)]

    def _result(self, op: Op, *operands: Any) -> Form | tuple[Form, ...]:
        x, *others = operands
        if op.commutative and not isinstance(x, Form):
            x, *others = reversed(operands)
        match op, x, others:
            case Concat(axis=1 | -1), _, _ if all(isinstance(part, Form) for part in operands):
                return operands
            case MatMul(transpose_a=False), Form() | tuple(), [np.ndarray(ndim=2) as w]:
                return _product(x if isinstance(x, tuple) else (x,), w.T if op.transpose_b else w)
            case Identity(), Form(), _:
                return x
            case ops.Add() | BiasAdd(), Form(), [y]:
                return x.plus(y) if isinstance(y, Form) else x.shifted(_row(y, x))
            case ops.Sub(), _, [Form() as y]:
                return self._result(ops.Add(), y.scaled(-1), x)
            case ops.Sub(), Form(), [y]:
                return x.shifted(-_row(y, x))
            case ops.Neg(), Form(), _:
                return x.scaled(-1)
            case ops.Mul(), Form(), [y]:
                return x.times(y) if isinstance(y, Form) else x.scaled(_row(y, x))
            case ops.Div(), Form(), [y] if _row(y, x).all():
                return x.scaled(1 / _row(y, x))
            case ops.Relu(), Form(), _:
                return self._clamped(x, 0, None)
            case ops.Maximum(), Form(), [y]:
                return self._clamped(x, y, None)
            case ops.Minimum(), Form(), [y]:
                return self._clamped(x, None, y)
            case ops.Clip(), Form(), _:
                return self._clamped(x, *[*others, None, None][:2])
            case _, Form(), [] if isinstance(op, ACTIVATIONS):
                return Gate(op, x)
        raise Decline("no recurrent cell computes that")

    def _clamped(self, x: Form, lower: Any, upper: Any) -> Form:
        x, low, high = self._clamps.get(x, (x, -math.inf, math.inf))
        low = low if lower is None else max(low, _number(lower))
        high = high if upper is None else min(high, _number(upper))
        if low == 0 and 0 < high < math.inf:
            result = Gate(ops.HardSigmoid(1.0, 0.0), x.scaled(1 / high)).scaled(high)
        else:
            result = Gate(ops.Relu(), x) if (low, high) == (0, math.inf) else Form(x.width)
        self._clamps[result] = x, low, high
        return result


def _product(parts: Sequence[Form], matrix: Array) -> Form:
    ends = np.cumsum([part.width for part in parts])
    require(ends[-1] == len(matrix) and len(set(parts)) == len(parts), "the weights do not fit")
    return Form(matrix.shape[1], {}, dict(zip(parts, np.split(matrix, ends[:-1]), strict=True)))


def _row(constant: Any, beside: Form) -> Array:
    """What a constant has for each column."""
    require(not isinstance(constant, Form | tuple), "it is not constant")
    rows = np.atleast_2d(np.asarray(constant, np.float64))
    fits = rows.ndim == 2 and rows.size and rows.shape[1] in (1, beside.width)
    require(fits and np.isfinite(rows).all() and (rows == rows[0]).all(), "it differs within the batch")
    return np.broadcast_to(rows[0], beside.width)


def _number(constant: Any) -> float:
    require(not isinstance(constant, Form | tuple) and np.ndim(constant) == 0, "it is not a number")
    require(not math.isnan(constant), "it is not a number")
    return float(constant)


def _sliced(op: Op, rows: int, x: Any, *bounds: Any) -> list[Form]:
    """Slicing the elements' own numbers shows which columns are taken."""
    require(isinstance(x, Form) and not any(isinstance(bound, Form) for bound in bounds), "its bounds are computed")
    numbers = np.arange(rows * x.width).reshape(rows, x.width)
    made = op.evaluate(numbers, *(bound if bound is None else np.asarray(bound) for bound in bounds))
    parts = [made] if isinstance(made, np.ndarray) else made
    for part in parts:
        require(part.ndim == 2 and np.array_equal(part, numbers[:, part[:1].ravel() % x.width]), "it moves rows")
    return [x.columns(part[0]) for part in parts]
