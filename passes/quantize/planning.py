"""Plans within a given harm, and what to tell the user about one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from gir.ir.model import Model
from gir.ir.node import Node
from gir.passes.quantize.running import Feeds
from gir.passes.quantize.search import Plan, Search
from gir.passes.quantize.study import Study
from gir.passes.quantize.writing import write
from gir.targets.integers import Form

DEFAULT_BUDGET = 0.1

# As shares of the float model's time: what its whole size is worth, and the least that the whole budget is.
_WORTH_OF_SIZE, _WORTH_OF_BUDGET = 0.03, 0.01
_FREE = 1e-6  # As a price of harm, next to nothing.


class Planner(Protocol):
    """A way to compute with fewer bits. Its methods are called in this order."""

    def calibrate(self, samples: Iterable[Feeds]) -> Iterable[list[Any]]:
        """Watch the float model, and give its answers."""

    def weigh(self, samples: Sequence[Feeds], spreads: Sequence[float], progress: Callable[[str], None]) -> None:
        """Find the harm of each choice, from a few of the samples."""

    def plan(self, harm: float) -> Plan:
        """The cheapest that is expected to do no more harm or, failing that, the mildest that changes anything."""

    def write(self, plan: Plan) -> Model: ...

    def forms(self, plan: Plan) -> dict[Node, Form]:
        """Of the layers."""

    def reasons(self, plan: Plan) -> dict[Node, str]:
        """Why nodes that might have been expected to change compute in float."""

    def speedup(self, plan: Plan) -> float | None: ...


class IntegerPlanner:
    """It minimizes time or, where only weights are quantized, size."""

    def __init__(self, study: Study, budget: float | None) -> None:
        self.study, self._budget, self._bits = study, budget, study.menu.bits

    def calibrate(self, samples: Iterable[Feeds]) -> Iterable[list[Any]]:
        return self.study.evidence.calibration.answers(samples)

    def weigh(self, samples: Sequence[Feeds], spreads: Sequence[float], progress: Callable[[str], None]) -> None:
        study, budget = self.study, self._budget or DEFAULT_BUDGET
        study.evidence.sensitivity.measure(samples, spreads, progress)
        with np.errstate(all="ignore"):  # What is not finite gets an infinite harm.
            study.conclude(min(budget, DEFAULT_BUDGET), progress)
        floats = [choice for own in study.choices.values() for choice in own if choice.form is Form.FLOAT]
        self._float_time = study.other_time + sum(choice.time for choice in floats) or 1
        self._has_floats = len(floats) == len(study.choices)
        per_byte = 1 / (sum(choice.size for choice in floats) or 1)
        prices = (0, per_byte) if self._bits else (1 / self._float_time, _WORTH_OF_SIZE * per_byte)
        self._search = Search(study.choices, study.regions.joints, *prices)
        self._least_price = _FREE if self._bits else _WORTH_OF_BUDGET / max(budget, DEFAULT_BUDGET) ** 2

    def plan(self, harm: float) -> Plan:
        if self._budget is None:
            return self._at_customary_size()
        bolder, plan = self._search.cheapest_with(lambda plan: plan.harm <= harm, self._least_price)
        return plan if any(form is not Form.FLOAT for form in plan.forms.values()) else bolder

    def _at_customary_size(self) -> Plan:
        """As large as with tables in 8 bits and products in those asked for, but with the 8 where they matter most."""
        study = self.study
        narrow = {node: [c for c in own if c.form is not Form.FLOAT] or own for node, own in study.choices.items()}
        size = sum((max if study.layers[n].kind == "table" else min)(c.size for c in own) for n, own in narrow.items())
        search = Search(narrow, [], 0, self._search.per_byte)
        return search.cheapest_with(lambda plan: plan.size > size + 1, self._least_price)[0]

    def write(self, plan: Plan) -> Model:
        return write(self.study, plan.forms | self.forms(plan))

    def forms(self, plan: Plan) -> dict[Node, Form]:
        study = self.study
        forms = {node: plan.forms[study.tied.get(node, node)] for node in study.layers}
        forms |= {table: Form.WEIGHTS for table in study.tied if forms[table] is not Form.FLOAT}
        return forms | dict.fromkeys(study.reasons, Form.FLOAT)

    def reasons(self, plan: Plan) -> dict[Node, str]:
        study, boldest, reasons = self.study, self._search.at_price(_FREE), dict(self.study.reasons)
        in_float = (Form.FLOAT,) if self._bits else (Form.FLOAT, Form.STORED)
        around: defaultdict[Node, float] = defaultdict(float)
        for joint in study.regions.joints:
            for node in joint.nodes:
                around[node] += joint.harm
        for node, form in self.forms(plan).items():
            if form not in in_float or node in reasons:
                continue
            if (bold := boldest.forms[deciding := study.tied.get(node, node)]) in (form, Form.FLOAT):
                needs_data = not study.menu.is_fitted and study.layers[node].kind == "convolution"
                reasons[node] = "its ranges need samples" if needs_data else "it would be no faster"
            else:
                harm = next(choice.harm for choice in study.choices[deciding] if choice.form is bold)
                harm += around[node] * (bold is Form.INTEGER)
                reasons[node] = f"it would gain too little for its error, about {math.sqrt(harm):.2g}"
        return reasons

    def speedup(self, plan: Plan) -> float | None:
        return self._float_time / (self.study.other_time + plan.time or 1) if self._has_floats else None
