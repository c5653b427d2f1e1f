"""Choosing by measurement which nodes can compute in a 16-bit float type."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from gir import dtypes
from gir.ir.model import Model
from gir.ir.node import Node
from gir.ops.elementwise import finite_range
from gir.ops.layers import Unpacked
from gir.options import Options
from gir.passes.manager.context import Context
from gir.passes.quantize.gradients import Gradients, is_real
from gir.passes.quantize.precision import is_layer, lower
from gir.passes.quantize.running import Feeds, Foreign
from gir.passes.quantize.search import Plan
from gir.passes.quantize.sensitivity import Backwards
from gir.targets.integers import Form

_HEADROOM = 2  # Other samples will reach further.


class HalfPlanner(Backwards):
    def __init__(self, model: Model, options: Options, kept: Collection[Node], foreign: Foreign | None) -> None:
        super().__init__(model, foreign)
        self._options, self._kept_nodes, self._dtype = options, kept, dtypes.named(options.dtype or "")
        self._peaks: defaultdict[Node, float] = defaultdict(float)
        self._stayed: dict[float, set[Node]] = {}  # For each plan that was written, by its harm.
        self._harms: defaultdict[Node, float] = defaultdict(float)

    def calibrate(self, samples: Iterable[Feeds]) -> Iterable[list[Any]]:
        return self.answers(samples)

    def step(self, node: Node, operands: list[list[Any]]) -> list[list[Any]]:
        results = super().step(node, operands)
        if is_layer(node.op) or node.op.safe_in_half:
            computed = [i for i, x in enumerate(node.operands) if x is not None and x.tensor is None]
            for x in filter(
                is_real, (*(row[i] for row in operands for i in computed), *(y for r in results for y in r))
            ):
                peak = max(x.max(initial=0), -x.min(initial=0))
                peak = peak if np.isfinite(peak) else np.abs(x[np.isfinite(x)]).max(initial=0)
                self._peaks[node] = max(self._peaks[node], float(peak))
        return results

    def weigh(self, samples: Sequence[Feeds], spreads: Sequence[float], progress: Callable[[str], None]) -> None:
        self.measure(samples, spreads, progress)

    def see_step(self, node: Node, xs: list[Any], ys: list[Any], gs: Gradients, pulled: Gradients) -> None:
        """Its harm is from rounding what it reads and what it makes."""
        if node in self._peaks and not self._overflows(node):
            rounded = super(Backwards, self).evaluate(node, [*map(self._rounded, xs)])
            for position, g in gs.items():
                errors = np.where(np.isfinite(ys[position]), self._rounded(rounded[position]) - ys[position], 0)
                harm = float(np.square(g * errors).sum(dtype=np.float64)) * self._share
                self._harms[node] += math.inf if math.isnan(harm) else harm

    def _rounded(self, x: Any) -> Any:
        return x.astype(self._dtype.numpy).astype(np.float32) if is_real(x) and x.dtype == np.float32 else x

    def _overflows(self, node: Node) -> bool:
        return bool(self._peaks.get(node, 0) > finite_range(self._dtype)[1] / _HEADROOM)

    def plan(self, harm: float) -> Plan:
        forms, total = dict.fromkeys(self._peaks, Form.FLOAT), 0.0
        for node in sorted(forms, key=self._harms.__getitem__):
            if node not in self._kept_nodes and not self._overflows(node) and total + self._harms[node] <= harm:
                forms[node], total = Form.HALF, total + self._harms[node]
        return Plan(forms, sum(form is Form.FLOAT for form in forms.values()), 0, total)

    def write(self, plan: Plan) -> Model:
        model = self.model.copy()
        twins = dict(zip(self.model.nodes(), model.nodes(), strict=True))
        kept = {
            twins[node] for node in (*self._kept_nodes, *(n for n, form in plan.forms.items() if form is Form.FLOAT))
        }
        lower(Context(model, self._options), kept, {twins[node] for node in plan.forms})
        self._stayed[plan.harm] = {node for node, twin in twins.items() if twin.alive and not _reads_halves(twin)}
        return model

    def forms(self, plan: Plan) -> dict[Node, Form]:
        layers = (node for node in self.model.nodes() if is_layer(node.op))
        return {node: Form.FLOAT if node in self._stayed[plan.harm] else Form.HALF for node in layers}

    def reasons(self, plan: Plan) -> dict[Node, str]:
        reasons = {
            node: f"it cannot run in {self._dtype}" for node, form in self.forms(plan).items() if form is Form.FLOAT
        }
        for node in (node for node, form in plan.forms.items() if form is Form.FLOAT):
            if node in self._kept_nodes:
                reasons[node] = "it is kept"
            elif self._overflows(node):
                reasons[node] = f"it reaches {self._peaks[node]:.2g}, and may overflow"
            else:
                reasons[node] = f"its error would be about {math.sqrt(self._harms[node]):.2g}"
        return reasons

    def speedup(self, plan: Plan) -> None:
        return None


def _reads_halves(node: Node) -> bool:
    return any(x and isinstance(x.op, Unpacked) for x in node.operands)
