"""From samples to what every form of every node would cost and harm, with the weights and the ranges for each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ir.tensor import Array
from gir.passes.quantize import ranges, webs
from gir.passes.quantize.balancing import DataRounding, WeightRounding, balance
from gir.passes.quantize.calibration import Calibration, Site
from gir.passes.quantize.layers import Convolution, Layer, find_layers
from gir.passes.quantize.ranges import Grid
from gir.passes.quantize.regions import find_members
from gir.passes.quantize.rounding import Correlations, Precision, round_weights
from gir.passes.quantize.running import Foreign
from gir.passes.quantize.search import Choice, Joint
from gir.passes.quantize.sensitivity import Sensitivity
from gir.passes.quantize.spool import Spool, Spooled
from gir.targets.integers import Form, Scheme

WEIGHTS_ALONE = (Form.STORED, Form.WEIGHTS, Form.NIBBLES)
_CALIBRATED = (Form.STATIC, Form.INTEGER)
_BLOCKS = {4: 32, 8: 64}
_COMPENSATED = 0.6  # About this share of the harm of rounding weights is left after compensating.
_SPARE = 0.15  # The share of the budget's square that may go on ranges wider than the samples need.
_WORTH_A_NODE = 0.8  # Factors that cannot be folded must leave less than this share of the harm.


class Weights(NamedTuple):
    """Rounded weights, for all the layers that share them."""

    levels: Spooled  # A filter, a matrix or, if a table is among those layers, a table.
    scales: Spooled
    zeros: Spooled | None
    precision: Precision
    is_table: bool
    drift: Array | None  # What the bias must make up for.
    noise: Array


class Study:
    """Run `calibration` and then `sensitivity` on samples, and `conclude`. That rescales the model, exactly."""

    def __init__(
        self,
        model: Model,
        scheme: Scheme,
        kept: Collection[Node],
        bits: int | None,
        samples: int,
        foreign: Foreign | None,
    ) -> None:
        """With `bits`, only weights are quantized. With no `samples`, inputs are made up and nothing is fitted to them."""
        self.model, self.scheme, self.bits, self.is_fitted = model, scheme, bits, samples > 0
        found = dict(find_layers(model))
        kept = {*kept, *(node for node, layer in found.items() if isinstance(layer, Layer) and layer.adder in kept)}
        self.reasons = {
            node: why if node not in kept else "it is kept"
            for node, why in found.items()
            if isinstance(why, str) or node in kept
        }
        self.layers = {node: layer for node, layer in found.items() if isinstance(layer, Layer) and node not in kept}
        self.members = find_members(self.layers, scheme, kept) if samples and not bits else {}
        self.webs = list(webs.find_webs(self.layers, kept)) if samples else []
        self._axes = {layer.data: layer.axis for layer in self.layers.values() if layer.kind != "table"}
        self._axes |= {value: axis for web in self.webs for value, axis in web.sites if axis}
        self._roots: dict[Value, Value] = {}  # For each tensor of a member, the one whose grid it has.
        for member in self.members.values():
            self._roots |= {x: x for x in member.data if x not in self._roots and x.tensor is None}
            self._roots[member.result] = (
                self._roots.get(member.data[0], member.result) if member.keeps_grid else member.result
            )
        sites = [*map(self._site, dict.fromkeys(self._roots.values()))]
        sites += [Site(layer.data, layer.axis) for layer in self.layers.values() if layer.kind != "table"]
        self.calibration = Calibration(model, foreign, sites, self.layers, samples)
        self.sensitivity = Sensitivity(model, foreign, sites, self.layers)

        self.choices: dict[Node, list[Choice]] = {}
        self.joints: list[Joint] = []
        self.joints_of: dict[Node, list[Joint]] = {}
        self.other_time = 0.0  # Of the nodes that have no choice.
        self.grids: dict[Value | Node, Grid] = {}  # Of the members' tensors, and of the `STATIC` layers' data.
        self.divisors: dict[Node, Array] = {}  # Factors that a quantized layer's data must be divided by as it runs.
        self.tied: dict[Node, Node] = {}  # Tables that are quantized if this product, which has their weights, is.
        self._factors: dict[Site, Array] = {}  # Those that were folded.
        self._weights: dict[Hashable, Weights] = {}
        self._correlations: tuple[Hashable, Correlations] | None = None  # Neighbours often have the same.
        self._spool, self._runs = Spool(), 1
        self._sharers: defaultdict[Hashable, list[Layer]] = defaultdict(list)
        for layer in self.layers.values():
            self._sharers[layer.identity].append(layer)
        self._shared = {layer.node: sharers for sharers in self._sharers.values() for layer in sharers}

    def conclude(self, runs: int, budget: float, progress: Callable[[str], None]) -> None:
        """`runs` is how many samples the calibration saw."""
        self._runs, self._negligible = runs, _SPARE * budget**2 / (len(self._roots) or len(self.layers))
        for node, layer in list(self.layers.items()):
            if reason := self._obstacle(layer):
                self.reasons[node] = reason
                del self.layers[node]
        self.members = {n: m for n, m in self.members.items() if n not in self.reasons and self.calibration.calls[n]}
        if self.is_fitted:
            progress("balancing channels")
            self._balance()
        self.joints = list(self._joints())
        for joint in self.joints:
            for node in joint.nodes:
                self.joints_of.setdefault(node, []).append(joint)
        by_rows: defaultdict[Hashable, list[Layer]] = defaultdict(list)
        for layer in self.layers.values():
            by_rows[layer.patches].append(layer)
        for count, layer in enumerate(layer for siblings in by_rows.values() for layer in siblings):
            progress(f"rounding weights {count + 1}/{len(self.layers)}")
            self.choices[layer.node] = list(self._layer_choices(layer))
        self._correlations = None
        self._tie_tables()
        self._time_others()

    def _obstacle(self, layer: Layer) -> str | None:
        moments = self.calibration.moments.get(layer.patches)
        if not self.calibration.elements[layer.node] and not self.bits:
            return "no sample reaches it"
        if moments is not None and not np.isfinite(moments.squares).all():
            return "its data is not finite"
        return None if len(self._times(layer)) > 1 or Form.FLOAT not in self._times(layer) else self._lack(layer)

    def _lack(self, layer: Layer) -> str:
        return f"{self.scheme.name} has no form for it" + ("" if self.is_fitted else " that needs no samples")

    # What was measured, as it is after rescaling

    def _site(self, value: Value) -> Site:
        shape = value.shape or ()
        sized = (axis for axis in (1 - len(shape), -1) if len(shape) > 1 and isinstance(shape[axis], int))
        return Site(value, self._axes.get(value) or next(sized, None))

    def _input_factors(self, layer: Layer) -> Array:
        ones = np.ones(layer.groups * layer.depth // math.prod(layer.kernel), np.float32)
        return self.divisors.get(layer.node, self._factors.get(Site(layer.data, layer.axis), ones))

    def _result_sensitivity(self, layer: Layer) -> Array:
        size = layer.depth if layer.kind == "table" else layer.groups * layer.width
        found = self.sensitivity.of_result.get(layer.node)
        if found is None:  # The few runs backwards missed it.
            return np.zeros(size, np.float32)
        return found * self._factors.get(Site(layer.result, layer.axis), 1) ** 2  # type: ignore[no-any-return]

    def _evidence(self, site: Site, sensitivity: Array | None, factors: Array | int) -> tuple[Array, Array]:
        bounds = self.calibration.extremes[site].bounds / factors
        return bounds, np.zeros(bounds.shape[2]) if sensitivity is None else sensitivity * factors**2

    def _times(self, layer: Layer) -> dict[Form, float]:
        """The forms that are open to the layer, and what they take in an average run."""
        calls = self.calibration.calls[layer.node] or 1
        columns = layer.depth if layer.kind == "table" else layer.groups * layer.width
        rows = self.calibration.elements[layer.node] / calls / columns or 1
        work = layer.work(1 if self.bits and layer.kind != "convolution" else rows)  # As in decoding.
        times = {form: time * calls / self._runs for form, time in self.scheme.layer_times(work).items()}
        closed = set() if self.is_fitted else set(_CALIBRATED)
        closed |= set() if layer.node in self.members else {Form.INTEGER}
        if self.bits:
            closed |= set(Form) - {Form.FLOAT, *WEIGHTS_ALONE} | ({Form.STORED} if Form.WEIGHTS in times else set())
        fills_blocks = not layer.depth % _BLOCKS[4] or (layer.kind == "product" and self.scheme.pads_blocks)
        if self.bits != 4 or not fills_blocks or len({each.kind for each in self._shared[layer.node]}) > 1:
            closed.add(Form.NIBBLES)
        return {form: time for form, time in times.items() if form not in closed}

    def _precision(self, layer: Layer, form: Form) -> Precision:
        sharers = self._shared[layer.node]
        if form is Form.NIBBLES:
            return Precision(4, _BLOCKS[4])
        if self.bits:
            fills = self.scheme.pads_blocks or not layer.depth % _BLOCKS[8]
            return Precision(8, _BLOCKS[8] * (self.bits == 8 and fills and all(x.kind == "product" for x in sharers)))
        limits = (self.scheme.pair_limit(each.work(1)) for each in sharers if each.kind != "table")
        return Precision(8, 0, next(limits, None))

    # Rescaling

    def _balance(self) -> None:
        folded = []
        for web in self.webs:
            sinks = [layer for layer in web.sinks if self._has_moments(layer)]
            rounded = [site for site in web.sites if self._roots.get(site.value) is site.value]
            if len(sinks) == len(web.sinks) and all(site in self.calibration.extremes for site in rounded):
                folded.append((web, self._best_factors(sinks, rounded)[0]))
        in_webs = {layer.node for web, _ in folded for layer in web.sinks}
        siblings: defaultdict[Value, list[Layer]] = defaultdict(list)
        for node, layer in self.layers.items():
            is_free = layer.kind == "product" and not (layer.is_shared or node in self.members or node in in_webs)
            if is_free and self._has_moments(layer):
                siblings[layer.data].append(layer)
        for sinks in siblings.values():
            factors, left = self._best_factors(sinks, [])
            gain = sum(times.get(Form.FLOAT, math.inf) - min(times.values()) for times in map(self._times, sinks))
            spent = 0 if self.bits else self._dividing_time(sinks[0]) / (gain or 1)
            self.divisors |= {layer.node: factors for layer in sinks if left < _WORTH_A_NODE * (1 - spent)}
        for web, factors in folded:
            webs.rescale(web, factors)
            self._factors |= dict.fromkeys(web.sites, factors)

    def _has_moments(self, layer: Layer) -> bool:
        return layer.node in self.layers and layer.patches in self.calibration.moments

    def _best_factors(self, sinks: Sequence[Layer], rounded: Sequence[Site]) -> tuple[Array, float]:
        found = self.sensitivity
        roundings: list[DataRounding | WeightRounding] = [
            self._data_rounding(site, found.of_site.get(site), is_dynamic=False) for site in rounded
        ]
        for layer in sinks:
            times, moments = self._times(layer), self.calibration.moments[layer.patches]
            if not self.bits and Form.INTEGER not in times:
                site = Site(layer.data, layer.axis)
                roundings.append(self._data_rounding(site, found.of_data.get(layer.node), Form.DYNAMIC in times))
            precision = self._precision(layer, Form.NIBBLES if Form.NIBBLES in times else Form.WEIGHTS)
            variances = _COMPENSATED * (moments.mean_square - 0.9 * _takes_bias(layer) * moments.mean**2)
            variances += self._unseen_variance(layer)
            sensitivity, taps = self._result_sensitivity(layer), math.prod(layer.kernel)
            roundings.append(
                WeightRounding(layer.matrices(), taps, variances, sensitivity, precision.reach, precision.block)
            )
        return balance(roundings)

    def _data_rounding(self, site: Site, sensitivity: Array | None, is_dynamic: bool) -> DataRounding:
        return DataRounding(*self._evidence(site, sensitivity, 1), is_dynamic)

    def _unseen_variance(self, layer: Layer) -> float:
        """What other samples may add to any of its inputs."""
        extremes = self.calibration.extremes[Site(layer.data, layer.axis)]
        share = np.square(ranges.surprises(extremes.bounds)).sum() / (np.square(extremes.bounds).max((0, 1)).sum() or 1)
        return float(2 * share * self.calibration.moments[layer.patches].mean_square.mean())

    # Tensors between members

    def _joints(self) -> Iterator[Joint]:
        makers = {member.result: member for member in self.members.values()}
        touching: defaultdict[Value, dict[Node, None]] = defaultdict(dict)
        for node, member in self.members.items():
            for x in (*member.data, member.result):
                touching[x][node] = None
        on_grid: defaultdict[Value, dict[Node, None]] = defaultdict(dict)
        for x, nodes in touching.items():
            if x.tensor is not None:
                self.grids[x] = Grid.over(min(x.array().min(), 0), max(x.array().max(), 0), self.scheme)
                continue
            on_grid[self._roots[x]] |= nodes
            elements = self.calibration.extremes[self._site(self._roots[x])].elements / self._runs
            is_inner = x in makers and not x.pins and all(n in nodes and n.graph is x.node.graph for n in x.consumers)
            time = self.scheme.crossing_time + sum(
                self.scheme.entry_time(n) for n in nodes if x in self.members[n].data
            )
            yield Joint([*nodes], 0, elements * time + 3 * self.scheme.node_time, not is_inner)
        for root, nodes in on_grid.items():
            site, maker = self._site(root), makers.get(root)
            evidence = self._evidence(site, self.sensitivity.of_site.get(site), self._factors.get(site, 1))
            grid, harm = ranges.static_range(
                *evidence, self.scheme, self._negligible, maker.ceiling if maker else math.inf
            )
            if maker and (fixed := self.scheme.fixed_grid(maker.node)):
                grid, harm = Grid(*fixed, grid.dtype), fixed[0] ** 2 / 12 * float(evidence[1].sum())
            self.grids[root] = grid
            yield Joint([*nodes], harm, 0, True)
        self.grids |= {x: self.grids[self._roots[x]] for x in touching if x.tensor is None}

    # Layers

    def _layer_choices(self, layer: Layer) -> Iterator[Choice]:
        times = self._times(layer)
        harms = self._data_harms(layer, times)
        sharers = len(self._shared[layer.node])
        for form, time in times.items():
            if form is Form.FLOAT:
                yield Choice(form, time, layer.stored.nbytes / sharers, 0)
            elif self.bits or form is Form.INTEGER or layer.kind == "table" or time <= times.get(Form.FLOAT, math.inf):
                weights, sensitivity = self.weights(layer, form), self._result_sensitivity(layer)
                if layer.kind == "table":
                    lookups = self.calibration.lookups.get(layer.node, 0) + np.full(layer.width, 1e-6)
                    harm = np.average(weights.noise, weights=lookups) * sensitivity.mean()
                else:
                    harm = weights.noise @ sensitivity * self._noise_unit(layer)
                if layer.node in self.divisors and form is not Form.STORED:
                    time += self._dividing_time(layer) / len(layer.data.uses)
                size = weights.precision.nbytes(layer.groups * layer.width, layer.depth) / sharers
                if math.isfinite(harm := float(harm) + harms.get(form, 0)) or Form.FLOAT not in times:
                    yield Choice(form, time, size, harm)

    def _noise_unit(self, layer: Layer) -> float:
        """Weights that were rounded with no regard to this layer's data have their noise for data of variance 1."""
        if self._compensates(layer):
            return 1
        return self.calibration.energies[layer.node] / (self.calibration.calls[layer.node] or 1)

    def _dividing_time(self, layer: Layer) -> float:
        if self.bits:
            return self.scheme.node_time
        elements = self.calibration.extremes[Site(layer.data, layer.axis)].elements / self._runs
        return elements * self.scheme.element_time + self.scheme.node_time

    def _data_harms(self, layer: Layer, forms: Container[Form]) -> dict[Form, float]:
        site = Site(layer.data, layer.axis)
        if layer.kind == "table" or self.bits or site not in self.calibration.extremes:
            return {}
        factors = self._input_factors(layer)
        bounds, sensitivity = self._evidence(site, self.sensitivity.of_data.get(layer.node), factors)
        harms = {Form.DYNAMIC: ranges.dynamic_harm(bounds, sensitivity)}
        if Form.STATIC in forms:
            self.grids[layer.node], harms[Form.STATIC] = ranges.static_range(
                bounds, sensitivity, self.scheme, self._negligible
            )
        if parts := self.sensitivity.rows.get(layer.node):
            rows = np.concatenate(parts) / factors
            harms[Form.ROWS] = ranges.row_harm(rows, sensitivity)
            if block := self.scheme.rounds_data_in_blocks:
                blocks = np.pad(rows, [(0, 0), (0, -layer.depth % block)]).reshape(-1, block)
                harms[Form.WEIGHTS] = ranges.row_harm(blocks, sensitivity)
        return harms

    def _compensates(self, layer: Layer) -> bool:
        return (
            len(self._shared[layer.node]) == 1 and layer.patches in self.calibration.moments and layer.kind != "table"
        )

    def weights(self, layer: Layer, form: Form) -> Weights:
        sharers, precision = self._shared[layer.node], self._precision(layer, form)
        if (key := (sharers[0].node, precision)) in self._weights:
            return self._weights[key]
        w, is_table = layer.matrices(), any(each.kind == "table" for each in sharers)
        if layer.node in self.divisors:
            w = w * self.divisors[layer.node][:, None]
        known: Correlations | Array = np.ones(w.shape[:2], np.float32)
        if self._compensates(layer):
            known = self._correlations_of(layer)
            if self.bits == 4 and precision.bits == 8:  # Beside the others its error is nothing.
                known = known.variances
        least: Array | float = 0
        if (grid := self.grids.get(layer.node) or self.grids.get(layer.data)) and (bias := layer.bias()) is not None:
            least = np.abs(bias) / np.float32(grid.scale * 2**30)  # The bias must fit an int32.
        with np.errstate(all="ignore"):
            rounded = round_weights(w, precision, known, least)
        levels, scales, zeros = (x if x is None else x[0].T if is_table else x[0] for x in rounded[:3])
        if isinstance(layer, Convolution):
            levels, scales = layer.as_filter(rounded.levels), rounded.scales.reshape(1, -1)
        drift = rounded.drift.reshape(-1) if isinstance(known, Correlations) and _takes_bias(layer) else None
        put = self._spool.put
        stored = put(levels), put(scales), None if zeros is None else put(zeros)  # type: ignore[arg-type]
        return self._weights.setdefault(key, Weights(*stored, precision, is_table, drift, rounded.noise.reshape(-1)))

    def _correlations_of(self, layer: Layer) -> Correlations:
        key = layer.patches, _takes_bias(layer), layer.node in self.divisors
        if self._correlations is None or self._correlations[0] != key:
            self._correlations = None
            factors = np.tile(self._input_factors(layer).reshape(layer.groups, -1), math.prod(layer.kernel))
            moments, unseen = self.calibration.moments[layer.patches], self._unseen_variance(layer)
            self._correlations = key, Correlations(moments, factors, unseen, _takes_bias(layer))
        return self._correlations[1]

    def _tie_tables(self) -> None:
        """Weights that a table and a product share must not be stored in two ways."""
        for sharers in self._sharers.values():
            product = next(
                (each.node for each in sharers if each.kind == "product" and each.node in self.choices), None
            )
            for table in (each.node for each in sharers if each.kind == "table" and each.node in self.choices):
                own = {choice.form is Form.FLOAT: choice for choice in self.choices[table]}
                if product is not None and len(own) == 2:
                    self.tied[table] = product
                    pairs = ((choice, own[choice.form is Form.FLOAT]) for choice in self.choices[product])
                    self.choices[product] = [
                        Choice(a.form, a.time + b.time, a.size + b.size, a.harm + b.harm) for a, b in pairs
                    ]
                    del self.choices[table]

    def _time_others(self) -> None:
        parts = {layer.adder for layer in self.layers.values()} | {
            member.result.node for member in self.members.values()
        }
        for node, calls in self.calibration.calls.items():
            if not calls or node in self.layers or (node in parts and node not in self.members):
                continue
            if self.bits:
                self.other_time += self.scheme.node_time * calls / self._runs
                continue
            times = self.scheme.other_times(node, self.calibration.elements[node] / calls)
            times = {form: (time * calls + self.calibration.flops[node]) / self._runs for form, time in times.items()}
            if node in self.members:
                self.choices[node] = [Choice(form, time, 0, 0) for form, time in times.items()]
            else:
                self.other_time += times.get(Form.FLOAT, 0)


def _takes_bias(layer: Layer) -> bool:
    """Whether a bias costs it nothing."""
    return layer.kind == "convolution" or layer.bias_value is not None
