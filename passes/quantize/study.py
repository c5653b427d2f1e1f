"""From samples to what every form of every node would cost and harm, with the weights and the ranges for each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterator
from itertools import pairwise

import numpy as np

from gir.ir.model import Model
from gir.ir.node import Node
from gir.passes.quantize import ranges
from gir.passes.quantize.evidence import Evidence, data_site
from gir.passes.quantize.layers import Layer, find_layers
from gir.passes.quantize.menu import Menu
from gir.passes.quantize.ranges import Grid
from gir.passes.quantize.regions import Regions
from gir.passes.quantize.rescaling import rescale_channels
from gir.passes.quantize.running import Foreign
from gir.passes.quantize.search import Choice
from gir.passes.quantize.webs import find_webs
from gir.passes.quantize.weights import Rounder
from gir.targets.integers import Form, Scheme

_SPARE = 0.15  # The share of the budget's square that may go on ranges wider than the samples need.


class Study:
    """Run the evidence's `calibration` and `sensitivity` on samples, and `conclude`. That rescales the model."""

    def __init__(
        self,
        model: Model,
        scheme: Scheme,
        kept: Collection[Node],
        bits: int | None,
        samples: int,
        foreign: Foreign | None,
    ) -> None:
        """With `bits`, only weights are quantized. With 0 `samples`, inputs are made up, and nothing is fitted."""
        self.model, self.scheme = model, scheme
        self.layers: dict[Node, Layer] = {}
        self.reasons: dict[Node, str] = {}  # Why the other nodes with weights cannot be quantized.
        for node, found in find_layers(model):
            if node in kept or (isinstance(found, Layer) and found.adder in kept):
                self.reasons[node] = "it is kept"
            elif isinstance(found, str):
                self.reasons[node] = found
            else:
                self.layers[node] = found
        kept = {*kept, *self.reasons}
        self._webs = list(find_webs(self.layers, kept)) if samples else []
        known = [data_site(layer) for layer in self.layers.values() if layer.kind != "table"]
        known += [site for web in self._webs for site in web.sites]
        self.regions = Regions(self.layers if samples and not bits else {}, scheme, kept, known)
        self.evidence = Evidence(model, foreign, self.regions.sites, self.layers, samples)
        self.menu = Menu(scheme, self.evidence, self.layers.values(), self.regions.members, bits, samples > 0)
        self.rounder = Rounder(self.evidence, self.menu)

        self.choices: dict[Node, list[Choice]] = {}
        self.other_time = 0.0  # Of the nodes that have no choice.
        self.static_grids: dict[Node, Grid] = {}
        self.tied: dict[Node, Node] = {}  # Tables that are quantized if this product, which has their weights, is.

    def conclude(self, budget: float, progress: Callable[[str], None]) -> None:
        evidence, regions = self.evidence, self.regions
        self.reasons |= {node: reason for node, layer in self.layers.items() if (reason := self._obstacle(layer))}
        self.layers = {node: layer for node, layer in self.layers.items() if node not in self.reasons}
        regions.drop([node for node in regions.members if node in self.reasons or not evidence.calls(node)])
        progress("balancing channels")
        rescale_channels(self._webs, self.layers, set(regions.sites), evidence, self.menu)
        negligible = _SPARE * budget**2 / (len(regions.sites) or len(self.layers) or 1)
        regions.settle(evidence, negligible)
        by_rows: defaultdict[Hashable, list[Layer]] = defaultdict(list)
        for layer in self.layers.values():
            by_rows[layer.patches].append(layer)
        for siblings, later in pairwise([[], *by_rows.values(), []]):
            for layer in later[:1]:
                self.rounder.expect(layer)
            for layer in siblings:
                progress(f"rounding weights {len(self.choices) + 1}/{len(self.layers)}")
                self.choices[layer.node] = list(self._layer_choices(layer, negligible))
        self._tie_tables()
        self._time_others()

    def _obstacle(self, layer: Layer) -> str | None:
        moments = self.evidence.moments(layer)
        if not self.evidence.calibration.elements[layer.node] and not self.menu.bits:
            return "no sample reaches it"
        if moments is not None and not np.isfinite(moments.squares).all():
            return "its data is not finite"
        if self.menu.times(layer).keys() <= {Form.FLOAT}:
            return f"{self.scheme.name} has no such form of it" if self.menu.is_fitted else "its ranges need samples"
        return None

    def _layer_choices(self, layer: Layer, negligible: float) -> Iterator[Choice]:
        times, sharers = self.menu.times(layer), len(self.menu.sharers[layer.node])
        harms = self._data_harms(layer, times, negligible)
        grid = self.static_grids.get(layer.node) or self.regions.grids.get(layer.data)
        for form, time in times.items():
            # One slow `INTEGER` node may spare its neighbours a conversion, and a table takes little time in any form.
            may_be_slower = self.menu.bits or form is Form.INTEGER or layer.kind == "table"
            if layer.node in self.evidence.divisors and form not in (Form.FLOAT, Form.STORED):
                time += self.menu.dividing_time(layer) / len(layer.data.uses)
            if form is Form.FLOAT:
                yield Choice(form, time, layer.stored.nbytes / sharers, 0)
            elif may_be_slower or time <= times.get(Form.FLOAT, math.inf):
                weights = self.rounder.weights(layer, form, grid)
                size = weights.precision.nbytes(layer.groups * layer.width, layer.depth) / sharers
                if math.isfinite(harm := self.rounder.harm(layer, weights) + harms.get(form, 0)):
                    yield Choice(form, time, size, harm)

    def _data_harms(self, layer: Layer, forms: Container[Form], negligible: float) -> dict[Form, float]:
        if layer.kind == "table" or self.menu.bits:
            return {}
        bounds, sensitivity = self.evidence.of_data(layer)
        harms = {Form.DYNAMIC: ranges.dynamic_harm(bounds, sensitivity)}
        if Form.STATIC in forms:
            grid, harms[Form.STATIC] = ranges.static_range(bounds, sensitivity, self.scheme, negligible)
            self.static_grids[layer.node] = grid
        if parts := self.evidence.sensitivity.rows.get(layer.node):
            rows = np.concatenate(parts) / self.evidence.input_factors(layer)
            harms[Form.ROWS] = ranges.row_harm(rows, sensitivity)
            if block := self.scheme.rounds_data_in_blocks:
                blocks = np.pad(rows, [(0, 0), (0, -layer.depth % block)]).reshape(-1, block)
                harms[Form.WEIGHTS] = ranges.row_harm(blocks, sensitivity)
        return harms

    def _tie_tables(self) -> None:
        """Weights that a table and a product share must not be stored in two ways."""
        for table in [node for node, layer in self.layers.items() if layer.kind == "table"]:
            products = (x.node for x in self.menu.sharers[table] if x.kind == "product" and x.node in self.choices)
            own = {choice.form is Form.FLOAT: choice for choice in self.choices[table]}
            if (product := next(products, None)) and len(own) == 2:
                self.tied[table] = product
                self.choices[product] = [each.plus(own[each.form is Form.FLOAT]) for each in self.choices[product]]
                del self.choices[table]

    def _time_others(self) -> None:
        evidence, calibration, members = self.evidence, self.evidence.calibration, self.regions.members
        parts = {layer.adder for layer in self.layers.values()} | {member.result.node for member in members.values()}
        for node in (node for node in calibration.calls if node not in self.layers):
            elements, flops = (evidence.per_call(totals, node) for totals in (calibration.elements, calibration.flops))
            times = self.scheme.other_times(node, elements)
            times = {form: (time + flops) * evidence.calls(node) for form, time in times.items()}
            if node in members:
                self.choices[node] = [Choice(form, time, 0, 0) for form, time in times.items()]
            elif self.menu.bits:
                self.other_time += self.scheme.node_time * evidence.calls(node)
            elif node not in parts:
                self.other_time += times.get(Form.FLOAT, 0)
