"""Symbolic sizes: integer polynomials in canonical form, so that equal sizes compare equal.

A `Dim` is an `int` or a `Size`; arithmetic whose result is constant gives an `int`. `==` means "provably equal", so
`!=` proves nothing: ask `differ`. Ordering declines when the bounds do not settle it; `at_most` answers False instead.
A size that a tensor can have lies in [0, 2**31). The elements of an integer tensor are `Dim`s too, but only up to the
wrapping of their type: ask `fits` before doing more with one than adding and multiplying.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, reduce
from typing import Any, TypeAlias, TypeVar, cast

from gir.errors import Decline, Misfit

# Plain tuples give hashing, equality and a canonical order for free.
Atom: TypeAlias = tuple[Any, ...]  # (kind, name and place, or serial) for a symbol, otherwise (kind, *argument terms)
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]

MAX_SIZE = 2**31 - 1
_MAX_ATOMS = 48  # A larger expression becomes one unknown, which bounds the work per operator.
_SYMBOL_BOUNDS = {
    **dict.fromkeys(("named", "unknown"), (0, MAX_SIZE)),
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (32, 64)},
}
# What is taken for granted in telling whether arithmetic wraps: of one size, and of a product of different ones.
_ROOMY_SIZE, _ROOMY_COUNT = 2**29, 2**40
_serials = itertools.count(1)
_RUN = os.urandom(8)  # With the number of a process, this says whose serials they are.
_adopted: dict[tuple[Any, ...], Size] = {}  # Our symbol for each that came in another process's pickle.

Function = TypeVar("Function", bound=Callable[..., Any])


def _remembered(function: Function) -> Function:
    """Layers repeat, and so do the questions about their sizes."""
    return cast(Function, lru_cache(maxsize=4096, typed=True)(function))


class Size:
    __slots__ = ("terms", "_hash", "_bounds")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self._bounds: tuple[int, int] | None = None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Size) and self.terms == other.terms)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.terms, (_RUN, os.getpid()))

    def __add__(self, other: Dim) -> Dim:
        return _sum(self.terms + _terms(other))

    __radd__ = __add__

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self.terms, _terms(other))

    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other if isinstance(other, Size) else int(other))

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)

    def __le__(self, other: Dim) -> bool:
        return _decide(self, other)

    def __ge__(self, other: Dim) -> bool:
        return _decide(other, self)

    def __lt__(self, other: Dim) -> bool:
        return _decide(self + 1, other)

    def __gt__(self, other: Dim) -> bool:
        return _decide(other + 1, self)

    def __bool__(self) -> bool:
        if differ(self, 0):
            return True
        raise Decline(f"{self} may be zero")

    def __repr__(self) -> str:
        return _text(self.terms)

    @property
    def atom(self) -> Atom | None:
        """The one atom that this size is, if it is no more than that."""
        (monomial, coefficient), *others = self.terms
        return monomial[0] if not others and coefficient == 1 and len(monomial) == 1 else None

    @property
    def name(self) -> str | None:
        """The name that the model gave this size."""
        atom = self.atom
        return atom[1] if atom and atom[0] == "named" else None


Dim: TypeAlias = int | Size


def symbol(name: str, place: str = "") -> Size:
    """Sizes of one name are equal, unless they were given it in different places, as a file's inputs are."""
    return _of_atom(("named", name, place))


def unknown() -> Size:
    """A size equal to no other."""
    return _of_atom(("unknown", next(_serials)))


def any_integer(bits: int = 64) -> Size:
    """An element of a tensor that only running the model reveals; unlike a size, it may be negative."""
    return _of_atom((f"int{bits}", next(_serials)))


def wrapped(dim: Size, bits: int) -> Size:
    """What an integer of this width holds after computing something that may not fit it."""
    return _of_atom((f"int{bits}", 0, dim.terms))


def watermark() -> int:
    """A moment in time, for `made_since`."""
    return next(_serials)


def made_since(dim: Dim, mark: int) -> bool:
    atom = dim.atom if isinstance(dim, Size) else None
    return atom is not None and atom[0] == "unknown" and atom[1] > mark


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


@_remembered
def exact_divide(a: Dim, b: Dim) -> Dim | None:
    """a / b if b divides a whatever the symbols stand for, else None."""
    if a == b != 0:
        return 1
    divisor = _terms(b)
    if not divisor:
        return None
    # Long division by the leading term; graded order makes that well founded.
    lead, lead_coefficient = max(divisor, key=_graded)
    quotient: Dim = 0
    for _ in range(_MAX_ATOMS):
        if a == 0:
            return quotient
        monomial, coefficient = max(_terms(a), key=_graded)
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % lead_coefficient:
            return None
        step = _sum([(tuple(rest), coefficient // lead_coefficient)])
        quotient, a = quotient + step, a - step * b
    return None


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else _combine("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else _combine("max", a, b)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that results where a and b meet in a broadcast, given that the model runs."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) and isinstance(b, int):
        raise Misfit(f"sizes {a} and {b} do not broadcast")
    for whole, cut in ((a, b), (b, a)):
        # A table cut to a length, min(n, 512), meets n only if nothing was cut off.
        parts = _arguments("min", cut)
        if whole in parts and all(part == whole or at_most(2, part) for part in parts):
            return whole
    return a if isinstance(a, int) else b if isinstance(b, int) else _combine("broadcast", a, b)


def bounds(dim: Dim) -> tuple[int, int]:
    if not isinstance(dim, Size):
        return dim, dim
    if dim._bounds is None:
        dim._bounds = _bounds(dim.terms)
    return dim._bounds


def is_made_of_sizes(size: Size) -> bool:
    """True for the likes of `n - 2`, and False for what depends on an arbitrary integer."""
    return not any(atom[0].startswith("int") for atom in _symbols(size.terms))


def symbols(dim: Dim) -> set[Size]:
    return set(map(_of_atom, _symbols(_terms(dim))))


def is_plain(dim: Dim, given: set[Size]) -> bool:
    """Whether it is made of these symbols and is not clamped from below, so that any way to it gives this form."""
    return symbols(dim) <= given and not any(atom[0] == "max" for monomial, _ in _terms(dim) for atom in monomial)


def _symbols(terms: Terms) -> Iterator[Atom]:
    for atom in (atom for monomial, _ in terms for atom in monomial):
        if atom[0] in _SYMBOL_BOUNDS:
            yield atom
        else:
            for argument in atom[1:]:
                yield from _symbols(argument)


def factors(dim: Dim) -> list[Size]:
    """Sizes of which one is 0 whenever this is, if there are any."""
    if not isinstance(dim, Size) or differ(dim, 0):
        return []
    return [dim] if len(dim.terms) > 1 else list(map(_of_atom, dict.fromkeys(dim.terms[0][0])))


@_remembered
def vanishes_with(dim: Dim, factor: Size) -> bool:
    """Whether the first is 0 whenever the second is."""
    with contextlib.suppress(Decline):
        return dim == 0 or exact_divide(dim, factor) is not None or substitute(dim, {factor: 0}) == 0
    return False


def fits(dim: Dim, bits: int) -> bool:
    """Whether a signed integer of this width holds it, so that what computed it did not wrap."""
    low, high = _roomy_bounds(_terms(dim))
    return -(1 << bits - 1) <= low and high < 1 << bits - 1


@lru_cache(maxsize=4096)
def _roomy_bounds(terms: Terms) -> tuple[int, int]:
    low = high = 0
    for monomial, coefficient in terms:
        least, most = _product_bounds(map(_roomy_atom_bounds, monomial))
        if all(atom[0] in ("named", "unknown", "broadcast") for atom in monomial):
            most = min(most, _ROOMY_COUNT ** max(map(monomial.count, monomial), default=0))
        low += min(coefficient * least, coefficient * most)
        high += max(coefficient * least, coefficient * most)
    return low, high


def _roomy_atom_bounds(atom: Atom) -> tuple[int, int]:
    if atom[0] in _SYMBOL_BOUNDS:
        return (0, _ROOMY_SIZE) if atom[0] in ("named", "unknown") else _SYMBOL_BOUNDS[atom[0]]
    return _combined_bounds(atom[0], list(map(_roomy_bounds, atom[1:])))


@_remembered
def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b is provable."""
    if bounds(a)[1] <= bounds(b)[0] or bounds(b - a)[0] >= 0:
        return True
    return any(at_most(part, b) for part in _arguments("min", a)) or any(
        at_most(a, part) for part in _arguments("max", b)
    )


@_remembered
def differ(a: Dim, b: Dim) -> bool:
    """Whether a != b is provable."""
    low, high = bounds(a - b)
    return low > 0 or high < 0


def substitute(dim: Dim, values: Mapping[Size, Dim]) -> Dim:
    """Replace symbols by the given sizes."""

    def of_terms(terms: Terms) -> Dim:
        return sum(coefficient * product(map(of_atom, monomial)) for monomial, coefficient in terms)

    def of_atom(atom: Atom) -> Dim:
        if atom[0] in _SYMBOL_BOUNDS:
            return values.get(_of_atom(atom), _of_atom(atom))
        combine = {"floordiv": _floor_divide, "min": minimum, "max": maximum, "broadcast": broadcast}[atom[0]]
        return reduce(combine, map(of_terms, atom[1:]))

    return of_terms(dim.terms) if isinstance(dim, Size) else dim


def _unpickled(terms: Terms, maker: tuple[bytes, int]) -> Dim:
    """Another process counts serials of its own, and its unknown sizes must not pass for equal to ours."""
    if maker == (_RUN, os.getpid()):
        return Size(terms)
    foreign = [atom for atom in _symbols(terms) if atom[0] != "named"]
    ours = {_of_atom(a): _adopted.setdefault((maker, a), _of_atom((a[0], next(_serials)))) for a in foreign}
    return substitute(Size(terms), ours)


def _of_atom(atom: Atom) -> Size:
    return Size((((atom,), 1),))


def _terms(dim: Dim) -> Terms:
    if isinstance(dim, Size):
        return dim.terms
    return (((), int(dim)),) if dim else ()


def _graded(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0][::-1]


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    canonical = tuple(sorted(term for term in total.items() if term[1]))
    if not canonical or not canonical[-1][0]:
        return canonical[0][1] if canonical else 0
    size = Size(canonical)
    if _count_atoms(canonical) <= _MAX_ATOMS:
        return size
    return unknown() if bounds(size)[0] >= 0 and fits(size, 32) else any_integer()


def _count_atoms(terms: Terms) -> int:
    return sum(
        1 if atom[0] in _SYMBOL_BOUNDS else 1 + sum(map(_count_atoms, atom[1:]))
        for monomial, _ in terms
        for atom in monomial
    )


def _arguments(kind: str, dim: Dim) -> list[Dim]:
    atom = dim.atom if isinstance(dim, Size) else None
    return [_sum(terms) for terms in atom[1:]] if atom and atom[0] == kind else []


def _combine(kind: str, a: Dim, b: Dim) -> Dim:
    """Apply an associative, commutative and idempotent operation."""
    arguments = {_terms(part) for dim in (a, b) for part in _arguments(kind, dim) or [dim]}
    return _sum([(((kind, *sorted(arguments)),), 1)])


@_remembered
def _multiply(a: Terms, b: Terms) -> Dim:
    return _sum((tuple(sorted(m + n)), c * d) for m, c in a for n, d in b)


@_remembered
def _floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if b == 0:
        raise Decline("division by zero")
    if (exact := exact_divide(a, b)) is not None:
        return exact
    if isinstance(b, Size):
        return _sum([((("floordiv", _terms(a), b.terms),), 1)])
    if b < 0:
        return _floor_divide(-a, -b)
    whole = _sum((monomial, coefficient // b) for monomial, coefficient in _terms(a))
    rest = a - whole * b
    if bounds(rest)[0] // b == bounds(rest)[1] // b:
        return whole + bounds(rest)[0] // b
    # (x // c + k) // b is (x + c k) // (c b), which keeps chains of strided layers flat.
    constant = dict(_terms(rest)).get((), 0)
    match _arguments("floordiv", rest - constant):
        case [inner, int(divisor)]:
            return whole + _floor_divide(inner + divisor * constant, divisor * b)
    common = math.gcd(b, *(coefficient for monomial, coefficient in _terms(rest) if monomial))
    reduced = _sum((monomial, coefficient // common) for monomial, coefficient in _terms(rest))
    return whole + _sum([((("floordiv", _terms(reduced), _terms(b // common)),), 1)])


def _decide(a: Dim, b: Dim) -> bool:
    if at_most(a, b):
        return True
    if at_most(b + 1, a):
        return False
    raise Decline(f"cannot tell whether {a} <= {b}")


def _bounds(terms: Terms) -> tuple[int, int]:
    low = high = 0
    for monomial, coefficient in terms:
        least, most = _product_bounds([(coefficient, coefficient), *map(_atom_bounds, monomial)])
        low, high = low + least, high + most
    return low, high


def _product_bounds(factors: Iterable[tuple[int, int]]) -> tuple[int, int]:
    least = most = 1
    for ends in factors:
        corners = [x * y for y in ends for x in (least, most)]
        least, most = min(corners), max(corners)
    return least, most


@lru_cache(maxsize=4096)
def _atom_bounds(atom: Atom) -> tuple[int, int]:
    return _SYMBOL_BOUNDS.get(atom[0]) or _combined_bounds(atom[0], list(map(_bounds, atom[1:])))


def _combined_bounds(kind: str, arguments: list[tuple[int, int]]) -> tuple[int, int]:
    lows, highs = zip(*arguments, strict=True)
    if kind != "floordiv":
        return (max if kind == "max" else min)(lows), (min if kind == "min" else max)(highs)
    if lows[1] < 0:
        magnitude = max(abs(lows[0]), abs(highs[0]))
        return -magnitude, magnitude
    corners = [a // max(b, 1) for a in (lows[0], highs[0]) for b in (lows[1], highs[1])]
    return min(corners), max(corners)


def _text(terms: Terms) -> str:
    def atom_text(atom: Atom) -> str:
        if atom[0] in _SYMBOL_BOUNDS:
            return str(atom[1]) if atom[0] == "named" else "?"
        return f"{atom[0]}({', '.join(map(_text, atom[1:]))})"

    def term_text(monomial: Monomial, coefficient: int) -> str:
        factors = "*".join(map(atom_text, monomial))
        return {1: "", -1: "-"}.get(coefficient, f"{coefficient}*") + factors if monomial else str(coefficient)

    ordered = sorted(terms, key=lambda term: not term[0])
    return "+".join(term_text(*term) for term in ordered).replace("+-", "-") or "0"
