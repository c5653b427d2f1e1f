"""What the nodes around one prove of its sizes, given that they all run and that no tensor is empty.

Inference works forwards, and must allow for empty tensors, so it leaves `Reshape(x, [n, -1, 8])` with an unknown size.
Without them sizes cancel, and each Reshape, Concat and product gives an equation, which is linear in their exponents.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain, combinations, islice
from typing import TYPE_CHECKING

from gir import sizes
from gir.errors import Decline, require
from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.ir.types import Kind, Shape
from gir.ops import vectors
from gir.ops.base import Op
from gir.ops.elementwise import Add, FloorDiv, Maximum, Minimum, Mul
from gir.ops.indexing import Concat
from gir.ops.linalg import Product
from gir.ops.shapes import Reshape
from gir.rewrite.builder import Builder
from gir.sizes import Dim, Size

if TYPE_CHECKING:
    from fractions import Fraction

_MAX_ABOVE, _MAX_BELOW = 128, 24  # Nodes.
_MAX_ROUNDS, _MAX_RATIOS = 6, 16
_COMBINED = {"broadcast": Maximum, "max": Maximum, "min": Minimum, "floordiv": FloorDiv}


class Extent:
    """A size as a number times powers of variables, which stand for symbols, and for sums and the like as a whole."""

    __slots__ = ("coefficient", "powers")

    def __init__(self, coefficient: int | Fraction = 1, powers: tuple[tuple[int, int], ...] = ()) -> None:
        self.coefficient, self.powers = coefficient, powers

    def __mul__(self, other: Extent) -> Extent:
        powers = dict(self.powers)
        for variable, power in other.powers:
            powers[variable] = powers.get(variable, 0) + power
        return Extent(self.coefficient * other.coefficient, tuple(sorted(pair for pair in powers.items() if pair[1])))

    def __pow__(self, exponent: int) -> Extent:
        from fractions import Fraction  # It brings `decimal` along, and most runs never get here.

        powers = tuple((variable, power * exponent) for variable, power in self.powers)
        return self if exponent == 1 else Extent(Fraction(self.coefficient) ** exponent, powers)

    def __truediv__(self, other: Extent) -> Extent:
        return self * other**-1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extent) and self.powers == other.powers and self.coefficient == other.coefficient

    def __hash__(self) -> int:
        return hash((self.coefficient, self.powers))

    @property
    def is_whole(self) -> bool:
        return self.coefficient.denominator == 1 and all(power > 0 for _, power in self.powers)

    @property
    def number(self) -> int | None:
        return int(self.coefficient) if self.is_whole and not self.powers else None


ONE = Extent()


def product(extents: Iterable[Extent]) -> Extent:
    return reduce(Extent.__mul__, extents, ONE)


class SizeFacts:
    """Called with some sizes, it gives their product in a form that is equal if the products are.

    Two more things are presumed, so what relies on them must fail where they do not hold. If two lengths that are sums
    meet in a broadcast, as those of two caches with their new entries do, neither is a 1 that is stretched. And a
    Reshape keeps an axis whose size the file names as it does the target's entry; those nodes are in `presumed`.
    """

    def __init__(self, around: Node) -> None:
        self._variables: dict[Hashable, int] = {}
        self._solved: dict[int, Extent] = {}
        self._known: dict[Size, Extent] = {}
        self._at_least_one: dict[Extent, None] = {}  # Each broadcast, over each size that meets in it.
        nodes = _neighbours(around)
        self._equations = dict.fromkeys(pair for node in nodes for pair in _equations(node))
        self._settle()
        likely = {node: pairs for node in nodes if (pairs := [p for p in _named_alike(node) if not self.same(*p)])}
        self.presumed = set(likely)
        if likely:
            self._equations.update(dict.fromkeys(chain(*likely.values())))
            self._settle()

    def __call__(self, *dims: Dim) -> Extent:
        return product(map(self._extent, dims)) if len(dims) != 1 else self._extent(dims[0])

    def same(self, first: Sequence[Dim], second: Sequence[Dim]) -> bool:
        return len(first) == len(second) and all(self(a) == self(b) for a, b in zip(first, second, strict=True))

    def vector(self, b: Builder, dims: Iterable[Dim], holders: Iterable[Value]) -> Value:
        """The sizes at run time. They are read from the graph's inputs where that can be done, so that all who need
        them share the nodes, and otherwise from the holders."""
        places: dict[Extent, tuple[Value, int]] = {}
        for x in chain(b.graph.inputs, holders):
            for axis, dim in enumerate(x.shape or () if x.type.kind is Kind.TENSOR else ()):
                places.setdefault(self(dim), (x, axis))

        def spelled(dim: Dim) -> Value:
            op: type[Op]
            if isinstance(dim, int) or self(dim).number is not None:
                return b.constant([dim if isinstance(dim, int) else self(dim).number])
            if place := places.get(self(dim)):
                return vectors.sizes_of(b, place[0], [place[1]])
            factors = [Extent(1, ((variable, 1),)) for variable, power in self(dim).powers for _ in range(power)]
            if self(dim).is_whole and all(factor in places for factor in factors):
                op, parts = (
                    Mul,
                    [int(self(dim).coefficient), *(x.dims[axis] for x, axis in map(places.__getitem__, factors))],
                )
            elif dim.atom is not None:
                require(dim.atom[0] in _COMBINED, "a size is in no tensor at hand")
                op, parts = _COMBINED[dim.atom[0]], _arguments(dim.atom)
            else:
                op, parts = (Add, _addends(dim)) if len(dim.terms) > 1 else (Mul, _multiplicands(dim))
            return reduce(lambda x, y: b(op, x, y), map(spelled, parts))

        return vectors.vector(b, *map(spelled, dims))

    def _settle(self) -> None:
        for _ in range(_MAX_ROUNDS):  # Solving one may change what is inside a sum, or a broadcast, in another.
            progress = len(self._solved), len(self._equations)
            for left, right in list(self._equations):
                self._solve(self(*left) / self(*right))
            # If the product of numbers that are at least 1 is 1, so is each.
            ratios = list(dict.fromkeys(r for r in map(self._resolved, self._at_least_one) if r.powers))[:_MAX_RATIOS]
            pairs = {first * second: first for first, second in combinations([*ratios, ONE], 2)}
            for both, first in pairs.items():
                if both**-1 in pairs:
                    self._solve(self._resolved(first))
            if progress == (len(self._solved), len(self._equations)):
                break

    def _solve(self, ratio: Extent) -> None:
        """Note that it is 1, by eliminating a variable: the newest of those that leave no fraction, if any do."""
        simple = [(variable, power) for variable, power in ratio.powers if abs(power) == 1]
        ways = {variable: (ratio / Extent(1, ((variable, power),))) ** -power for variable, power in simple}
        if ways and ratio.coefficient > 0:
            chosen = max(ways, key=lambda variable: (ways[variable].is_whole, variable))
            self._solved[chosen] = ways[chosen]
            self._solved = {variable: self._resolved(extent) for variable, extent in self._solved.items()}
            self._known.clear()

    def _resolved(self, extent: Extent) -> Extent:
        if not any(variable in self._solved for variable, _ in extent.powers):
            return extent
        return Extent(extent.coefficient) * product(self._value(variable) ** power for variable, power in extent.powers)

    def _value(self, variable: int) -> Extent:
        return self._solved.get(variable) or Extent(1, ((variable, 1),))

    def _variable(self, key: Hashable) -> Extent:
        return self._value(self._variables.setdefault(key, len(self._variables)))

    def _extent(self, dim: Dim) -> Extent:
        if isinstance(dim, int):
            return Extent(dim) if dim else self._variable(0)
        if dim not in self._known:
            if dim.atom is not None:
                self._known[dim] = self._atom(dim.atom)
            else:
                self._known[dim] = self._sum(dim) if len(dim.terms) > 1 else self(*_multiplicands(dim))
        return self._known[dim]

    def _sum(self, dim: Size) -> Extent:
        """Its terms' common factor is taken out, so that it can cancel."""
        terms: defaultdict[Extent, int | Fraction] = defaultdict(int)
        for term in map(self._extent, _addends(dim)):
            terms[Extent(1, term.powers)] += term.coefficient
        left = [Extent(coefficient, term.powers) for term, coefficient in terms.items() if coefficient]
        if len(left) < 2:
            return left[0] if left else self._extent(0)
        shared = tuple(pair for pair in left[0].powers if all(pair in term.powers for term in left))
        common = Extent(math.gcd(*(term.coefficient.numerator for term in left)), shared)
        return common * self._variable(("sum", frozenset(term / common for term in left)))

    def _atom(self, atom: sizes.Atom) -> Extent:
        if atom[0] not in _COMBINED:
            return self._variable(atom)
        kind, arguments = atom[0], _arguments(atom)
        parts = tuple(map(self._extent, arguments))
        if kind == "floordiv":
            return parts[0] / parts[1] if (parts[0] / parts[1]).is_whole else self._variable((kind, parts))
        if kind == "broadcast":
            sums = [dim for dim in arguments if len(_addends(dim)) > 1 and sizes.at_most(0, dim)]
            self._equations.update({((sums[0],), (other,)): None for other in sums[1:]})
            ratios = set(map(self._resolved, self._at_least_one))
            covered = {
                p for p in parts for other in parts if p != other and other / p in ratios and p / other not in ratios
            }
            parts = tuple(part for part in parts if part != ONE and part not in covered) or parts
            kind, parts = "max", tuple(part for part in parts if part.number) or parts
        if len(set(parts)) == 1:
            return parts[0]
        whole = self._variable((kind, frozenset(parts)))
        self._at_least_one.update(dict.fromkeys(whole / part for part in parts if atom[0] == "broadcast"))
        return whole


def _dim(terms: sizes.Terms) -> Dim:
    return Size(terms) if terms and terms[-1][0] else sum(coefficient for _, coefficient in terms)


def _arguments(atom: sizes.Atom) -> list[Dim]:
    return list(map(_dim, atom[1:]))


def _addends(dim: Dim) -> list[Dim]:
    return [dim] if isinstance(dim, int) else [_dim((term,)) for term in dim.terms]


def _multiplicands(dim: Size) -> list[Dim]:
    ((monomial, coefficient),) = dim.terms
    return [*(Size((((atom,), 1),)) for atom in monomial), *[coefficient] * (coefficient != 1)]


def _neighbours(node: Node) -> list[Node]:
    """Those that work on data, in about the order in which they run."""

    def above(reader: Node) -> list[Node]:
        data = (x.node for x in reader.operands if x is not None and x.tensor is None and x.symbolic is None)
        return [source for source in data if source.graph is node.graph] if reader.pure else []

    def below(source: Node) -> list[Node]:
        return [reader for reader in source.successors() if reader.outputs and reader.output.symbolic is None]

    return [*list(islice(reach([node], above), _MAX_ABOVE))[::-1], *islice(reach([node], below), 1, _MAX_BELOW)]


def by_name(dim: Dim) -> Dim:
    """The size as the file's author would write it, for whom one name is one size. That is a hint, and no proof."""
    return sizes.substitute(dim, {size: sizes.symbol(size.name) for size in sizes.symbols(dim) if size.name})


def _named_alike(node: Node) -> list[tuple[Shape, Shape]]:
    """The leading sizes of a Reshape's operand and result, where it leaves a later one to be worked out."""
    if not (isinstance(node.op, Reshape) and node.pure and node.operands[1].symbolic is not None):
        return []
    target = node.operands[1].entries()
    pairs = zip(node.operands[0].shape or (), target[: target.index(-1)] if -1 in target else (), strict=False)
    return [((own,), (entry,)) for own, entry in pairs if own != entry and by_name(own) == by_name(entry)]


def _equations(node: Node) -> Iterator[tuple[Shape, Shape]]:
    """Pairs of lists of sizes, with equal products."""
    try:
        pairs = list(_equal_products(node)) if node.pure and not node.gated else []
    except Decline:
        return
    yield from (pair for pair in pairs if pair[0] != pair[1] and 0 not in pair[0] + pair[1])


def _equal_products(node: Node) -> Iterator[tuple[Shape, Shape]]:
    op, operands = node.op, node.operands
    if isinstance(op, Reshape):
        stated = zip(node.output.dims, operands[1].entries(), strict=True)
        yield from (((dim,), (entry,)) for dim, entry in stated if sizes.at_most(0, entry))
        yield operands[0].dims, node.output.dims
    elif isinstance(op, Concat):
        for part in operands:
            pairs = enumerate(zip(part.dims, node.output.dims, strict=False)) if 0 not in part.dims else ()
            yield from (((own,), (dim,)) for axis, (own, dim) in pairs if axis != op.axis % node.output.rank)
    elif isinstance(op, Product) and min(operands[0].rank, operands[1].rank) > 1:
        yield (operands[0].dims[-1 - op.transpose_a],), (operands[1].dims[-2 + op.transpose_b],)
