"""Choosing a form for every node: the least cost for a given harm."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from gir.ir.node import Node
from gir.passes.layout.mincut import Charge, cheapest
from gir.targets.integers import Form

_BISECTIONS = 13
_PRICE_RANGE = 1e12
_RESOLUTION = 1e12


class Choice(NamedTuple):
    form: Form
    time: float
    size: float  # In bytes.
    harm: float

    def plus(self, other: Choice) -> Choice:
        return Choice(self.form, self.time + other.time, self.size + other.size, self.harm + other.harm)


class Joint(NamedTuple):
    """A tensor between nodes that may be `INTEGER`."""

    nodes: Sequence[Node]
    harm: float  # If any of them is.
    time: float  # If some are and some are not.
    meets_float: bool  # It also has a maker or a reader that cannot be.


class Plan(NamedTuple):
    forms: dict[Node, Form]
    time: float
    size: float
    harm: float


class Search:
    """At a given price of harm the best plan is a minimum cut, since only the joints tie choices together."""

    def __init__(
        self, choices: Mapping[Node, Sequence[Choice]], joints: Sequence[Joint], per_time: float, per_byte: float
    ) -> None:
        self.choices, self.per_time, self.per_byte = choices, per_time, per_byte
        self._plans: dict[float, Plan] = {}
        self._tied = {
            node: i for i, node in enumerate(n for n, own in choices.items() if Form.INTEGER in (c.form for c in own))
        }
        self.joints = [joint for joint in map(self._among_tied, joints) if joint.nodes]

    def _among_tied(self, joint: Joint) -> Joint:
        """A node whose harm is not finite has no `INTEGER` choice after all."""
        nodes = [node for node in joint.nodes if node in self._tied]
        return joint._replace(nodes=nodes, meets_float=joint.meets_float or len(nodes) < len(joint.nodes))

    def cheapest_with(self, suits: Callable[[Plan], bool], least_price: float) -> tuple[Plan, Plan]:
        """The plans on either side of the lowest price whose plan `suits`, which must then hold at all higher ones."""
        low, high = least_price, least_price * _PRICE_RANGE
        if suits(below := self.at_price(low)):
            return below, below
        above = self.at_price(high)
        for _ in range(_BISECTIONS):
            if suits(plan := self.at_price(middle := math.sqrt(low * high))):
                high, above = middle, plan
            else:
                low, below = middle, plan
        return below, above

    def at_price(self, price: float) -> Plan:
        if price not in self._plans:
            self._plans[price] = self._solve(price)
        return self._plans[price]

    def _solve(self, price: float) -> Plan:
        def cost(choice: Choice) -> float:
            return choice.time * self.per_time + choice.size * self.per_byte + choice.harm * price

        def whole(amount: float) -> int:
            return round(min(amount, _RESOLUTION) * _RESOLUTION)

        chosen, charges, sides = {}, [], {}
        for node, own in self.choices.items():
            loose = min((c for c in own if c.form is not Form.INTEGER), key=cost, default=None)
            if node in self._tied:
                sides[node] = loose, next(c for c in own if c.form is Form.INTEGER)
                for label, choice in enumerate(sides[node]):
                    amount = whole(cost(choice)) + label if choice else whole(math.inf) << 20
                    charges.append(Charge(frozenset([self._tied[node]]), label, amount))
            else:
                chosen[node] = loose or Choice(Form.FLOAT, 0, 0, 0)
        for joint in self.joints:
            variables, crossing = frozenset(self._tied[node] for node in joint.nodes), whole(joint.time * self.per_time)
            charges.append(Charge(variables, 1, whole(joint.harm * price) + crossing))
            charges += [] if joint.meets_float else [Charge(variables, 0, crossing)]
        labels = cheapest(charges, len(self._tied))
        chosen |= {node: choice for node, i in self._tied.items() if (choice := sides[node][labels[i]])}
        _, time, size, harm = reduce(Choice.plus, chosen.values(), Choice(Form.FLOAT, 0, 0, 0))
        for joint in self.joints:
            if any(taken := [labels[self._tied[node]] for node in joint.nodes]):
                harm, time = harm + joint.harm, time + joint.time * (joint.meets_float or not all(taken))
        return Plan({node: chosen[node].form for node in self.choices}, time, size, harm)
