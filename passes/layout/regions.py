"""A region: connected nodes that each take one of two layouts, and what every choice would cost."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from gir import sizes
from gir.errors import Decline
from gir.evaluate.folding import GROWTH_ALLOWANCE
from gir.ir.node import Node, Value
from gir.ops.base import Op, Perm, Role
from gir.ops.quantization import Dequantize, Quantize
from gir.ops.quantized import Quantized
from gir.ops.shapes import inverse
from gir.ops.sources import Input
from gir.passes.layout import mincut
from gir.passes.layout.flips import Flip, Planner, broadcast_steps, channels_last
from gir.passes.layout.webs import Arrangement, Web, order, permute

_NOMINAL_SIZE = 224  # Stands for every size that is not known.


class Cost(NamedTuple):
    """Compared field by field."""

    unsupported: int = 0  # Nodes in a layout that their device lacks, or that the user has ruled out.
    parted: int = 0  # Transposes put between a quantizer and what it serves, which hide the pattern from runtimes.
    bytes: int = 0
    operators: int = 0
    left_parted: int = 0  # Transposes that lie there already.

    def bytes_first(self) -> int:
        return _packed(self)

    def operators_first(self) -> int:
        return _packed(self._replace(bytes=self.operators, operators=self.bytes))


def _packed(cost: Cost) -> int:
    return sum(field << (96 * place) for place, field in enumerate(reversed(cost)) if field)


class Term(NamedTuple):
    """A cost that is paid once if any of the first nodes has label 0, or any of the second label 1."""

    takers: tuple[set[int], set[int]]
    cost: Cost


def _total(terms: list[Term], labels: list[int]) -> Cost:
    paid = (cost for takers, cost in terms if any(labels[node] == label for label in (0, 1) for node in takers[label]))
    return Cost(*map(sum, zip(*paid, strict=True)))


# What it costs to run a flip's node as this operator; None if that is not allowed.
Penalty: TypeAlias = Callable[[Flip, Op], Cost | None]
# An arrangement that a node takes under a label. Node -1 has no choice.
Taken: TypeAlias = tuple[Arrangement, int, int]


class _Nominal(dict[sizes.Size, sizes.Dim]):
    def get(self, key: Any, default: Any = None) -> int:
        return _NOMINAL_SIZE


@lru_cache(4096)
def _nominal(size: sizes.Dim) -> int:
    try:
        found = sizes.substitute(size, _Nominal())
    except (Decline, ZeroDivisionError):  # No real model has all its sizes equal.
        return _NOMINAL_SIZE
    return found if isinstance(found, int) and found > 0 else _NOMINAL_SIZE


def nominal_bytes(value: Value, rank: int) -> int:
    count = _NOMINAL_SIZE**rank if value.shape is None else math.prod(map(_nominal, value.shape))
    return value.dtype.nbytes(count)


class Region:
    """Each node has a label, 0 or 1. Under label 1 its data is what it is under 0, transposed by `perm`."""

    def __init__(self, perm: Perm, planner: Planner, penalty: Penalty) -> None:
        self.flips: list[Flip] = []
        self.labels: list[int] = []  # The present ones.
        self.webs: dict[Value, Web] = {}  # By each of their values.
        self.reached: set[tuple[Value, Arrangement, Perm]] = set()  # Transposes, by their web's root and operand.
        self._perms = perm, inverse(perm)  # What a flip from each label applies.
        self._planner, self._penalty = planner, penalty
        self._index: dict[Node, int] = {}
        self._refused: set[tuple[Node, int, int]] = set()

    def grow_from_node(self, node: Node) -> None:
        self._join(node, 0, len(self._perms[0]), None)
        self._grow()

    def grow_from_web(self, web: Web, value: Value) -> None:
        """The value is taken to have label 0."""
        self.webs.update(dict.fromkeys(web.arrangements, web))
        self._spread(web, web.arrangements[value], self._perms[0])
        self._grow()

    def _grow(self) -> None:
        for flip, label in zip(self.flips, self.labels, strict=True):  # Both lengthen meanwhile.
            for value in flip.moving:
                perm = flip.perm_of(value)
                if (web := self.webs.get(value)) is None:
                    web = Web(value, len(perm), flip.node.graph)
                    self.webs.update(dict.fromkeys(web.arrangements, web))
                present = web.arrangements[value]
                if label:
                    self._spread(web, permute(present, perm), inverse(perm))
                else:
                    self._spread(web, present, perm)

    def _spread(self, web: Web, under_0: Arrangement, perm: Perm) -> None:
        if (web.root, under_0, perm) not in self.reached:
            choices = under_0, permute(under_0, perm)
            self.reached.update([(web.root, under_0, perm), (web.root, choices[1], inverse(perm))])
            for node, value in web.members() if choices[0] != choices[1] else ():
                if node is not None and node.graph is web.graph and web.arrangements[value] in choices:
                    self._join(node, choices.index(web.arrangements[value]), len(perm), value)

    def _join(self, node: Node, label: int, rank: int, through: Value | None) -> None:
        if node in self._index or (node, label, rank) in self._refused:
            return
        flip = self._planner.plan(node, self._perms[label], rank)
        if flip is None or self._penalty(flip, flip.op) is None:
            self._refused.add((node, label, rank))
        elif through is None or through in flip.moving:
            self._index[node] = len(self.flips)
            self.flips.append(flip)
            self.labels.append(label)

    def solve(self) -> list[Flip]:
        """The flips that make the region cheapest. Only a device's wishes can buy more bytes or more operators."""
        terms = list(self._terms())
        rankings = [Cost.bytes_first, Cost.operators_first]
        if any(self._penalty(flip, flip.node.op) != Cost() for flip in self.flips):
            del rankings[1]
        present = _total(terms, self.labels)
        for price in rankings:
            # A term with takers under both labels, as in `x + transpose(x)`, is overcharged here but not by `_total`.
            charges = [
                mincut.Charge(frozenset(nodes), label, price(cost))
                for takers, cost in terms
                for label, nodes in enumerate(takers)
                if nodes
            ]
            labels = mincut.cheapest(charges, len(self.flips))
            proposed = _total(terms, labels)
            gains = [rank(proposed) < rank(present) for rank in rankings]
            if all(gains):
                return [flip for flip, new, old in zip(self.flips, labels, self.labels, strict=True) if new != old]
            if not any(gains):
                break
        return []

    def _terms(self) -> Iterator[Term]:
        for index, (flip, label) in enumerate(zip(self.flips, self.labels, strict=True)):
            stays, flips = ({index}, set[int]()), (set[int](), {index})
            if label:
                stays, flips = flips, stays
            if channels_last(flip.op) is not None:
                yield Term(stays, self._penalty(flip, flip.node.op) or Cost())
                yield Term(flips, self._penalty(flip, flip.op) or Cost())
            yield from (Term(flips, cost) for cost in _side_costs(flip))
        for web in dict.fromkeys(self.webs.values()):
            yield from self._web_terms(web)

    def _web_terms(self, web: Web) -> Iterator[Term]:
        """Each arrangement in use takes an operator, and each order of the bytes a copy, however many share it."""
        taken: list[Taken] = []
        present = set()
        for node, value in web.members():
            present.add(now := web.arrangements[value])
            index = self._index.get(node, -1) if node else -1
            if index >= 0 and value in self.flips[index].moving:
                label = self.labels[index]
                taken += (now, index, label), (permute(now, self.flips[index].perm_of(value)), index, 1 - label)
            else:
                taken += (now, -1, 0), (now, -1, 1)
        operator = Cost(operators=1)
        # A target with integer operators of its own gets them whatever lies between.
        if _serves_quantization(web) and Quantized not in web.root.node.graph.dialect.emitters:
            operator = Cost(operators=1, parted=1) if len(present) == 1 else Cost(operators=1, left_parted=1)
        yield from _shared(taken if web.root.node in self._index else _after_merging(web, taken), operator)
        copy = Cost(bytes=nominal_bytes(web.root, len(web.arrangements[web.root])))
        yield from _shared([(order(arrangement), index, label) for arrangement, index, label in taken], copy)


def _after_merging(web: Web, taken: list[Taken]) -> list[Taken]:
    """A reshape of the root merges with one that makes it, which then stays only for what needs the root itself."""
    direct = set(filter(web.can_start_as, {arrangement for arrangement, _, _ in taken}))
    if not direct:
        return taken
    own, wanted = web.arrangements[web.root], taken[2:]  # The first two are the root's producer, under each label.
    return wanted + [(own, index, label) for arrangement, index, label in wanted if arrangement not in direct]


def _shared(taken: list[Taken], cost: Cost) -> Iterator[Term]:
    takers: defaultdict[Arrangement, tuple[set[int], set[int]]] = defaultdict(lambda: (set(), set()))
    for arrangement, index, label in taken:
        takers[arrangement][label].add(index)
    for by_label in takers.values():
        if by_label[0].isdisjoint(by_label[1]):  # Otherwise it is paid for whatever is chosen.
            yield Term(by_label, cost)


def _side_costs(flip: Flip) -> Iterator[Cost]:
    """What a flip takes beyond the webs: lists to reorder, operands to align, and constants that cannot be folded."""
    for value, role in (*flip.operands, *flip.results):
        if value is not None and role is Role.PER_AXIS and value.tensor is None:
            yield Cost(operators=1)
    for value in flip.having(Role.DATA):
        if value not in flip.moving:
            reshaped, moved = broadcast_steps(value, flip.perm)
            size, tensor = nominal_bytes(value, len(flip.perm)), value.tensor
            if tensor is None:
                yield Cost(bytes=size * moved, operators=2 * reshaped)
            elif reshaped and size > GROWTH_ALLOWANCE and (not value.used_once or tensor.stored_bytes < size):
                yield Cost(bytes=size, operators=1)


def _serves_quantization(web: Web) -> bool:
    """Whether the tensor lies within a quantize-dequantize pattern, and not at the graph's edge."""
    producer = web.root.op
    if isinstance(producer, Quantize | Dequantize):
        return bool(web.readers)
    return not isinstance(producer, Input) and any(isinstance(node.op, Quantize) for node, _ in web.readers)
