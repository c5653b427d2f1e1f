"""Each layer's rounded weights. They are made one layer at a time, and wait on disk."""

from __future__ import annotations

import math
from collections.abc import Hashable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from gir.ir.tensor import Array
from gir.passes.quantize.evidence import Evidence
from gir.passes.quantize.layers import Convolution, Layer
from gir.passes.quantize.menu import Menu
from gir.passes.quantize.ranges import Grid
from gir.passes.quantize.rounding import Correlations, Precision, round_weights
from gir.passes.quantize.running import threads
from gir.passes.quantize.spool import Spool, Spooled
from gir.targets.integers import Form


class Weights(NamedTuple):
    """For all the layers that share them."""

    levels: Spooled  # A filter, a matrix or, if a table is among those layers, a table.
    scales: Spooled
    zeros: Spooled | None
    precision: Precision
    is_table: bool
    drift: Array | None  # What the bias must make up for.
    noise: Array  # The variance of each column's error.


class Rounder:
    def __init__(self, evidence: Evidence, menu: Menu) -> None:
        self._evidence, self._menu, self._spool = evidence, menu, Spool()
        self._made: dict[Hashable, Weights] = {}
        self._correlations: dict[Hashable, Future[Correlations]] = {}  # The latest two.

    def weights(self, layer: Layer, form: Form, grid: Grid | None = None) -> Weights:
        """The first call must give the `grid` that the layer's data may have, for which the bias must fit an int32."""
        key = self._menu.sharers[layer.node][0].node, (precision := self._menu.precision(layer, form))
        if key not in self._made:
            bias = layer.bias()
            least = 0 if grid is None or bias is None else np.abs(bias) / np.float32(grid.scale * 2**30)
            with np.errstate(all="ignore"):
                self._made[key] = self._rounded(layer, precision, least)
        return self._made[key]

    def harm(self, layer: Layer, weights: Weights) -> float:
        sensitivity, calibration = self._evidence.of_result(layer), self._evidence.calibration
        if layer.kind == "table":
            lookups = calibration.lookups.get(layer.node, 0) + np.full(layer.width, 1e-6)
            return float(np.average(weights.noise, weights=lookups) * sensitivity.mean())
        # Weights that were rounded with no regard to this layer's data have their noise for data of variance 1.
        unit = 1 if self._compensates(layer) else self._evidence.per_call(calibration.energies, layer.node)
        return float(weights.noise @ sensitivity * unit)

    def _compensates(self, layer: Layer) -> bool:
        return len(self._menu.sharers[layer.node]) == 1 and self._evidence.moments(layer) is not None

    def _rounded(self, layer: Layer, precision: Precision, least_scales: Array | float) -> Weights:
        w, is_table = layer.matrices(), any(each.kind == "table" for each in self._menu.sharers[layer.node])
        if layer.node in self._evidence.divisors:
            w = w * self._evidence.divisors[layer.node][:, None]
        known: Correlations | Array = np.ones(w.shape[:2], np.float32)
        if coming := self.expect(layer):
            known = coming.result()
            if self._menu.bits == 4 and precision.bits == 8:  # Beside the others its error is nothing.
                known = known.variances
        rounded = round_weights(w, precision, known, least_scales)

        def stored(matrices: Array) -> Spooled:
            return self._spool.put(matrices[0].T if is_table else matrices[0])

        if isinstance(layer, Convolution):
            levels, scales = map(self._spool.put, (layer.as_filter(rounded.levels), rounded.scales))
        else:
            levels, scales = stored(rounded.levels), stored(rounded.scales)
        zeros = None if rounded.zeros is None else stored(rounded.zeros)
        drift = rounded.drift.reshape(-1) if isinstance(known, Correlations) and layer.takes_bias else None
        return Weights(levels, scales, zeros, precision, is_table, drift, rounded.noise.reshape(-1))

    def expect(self, layer: Layer) -> Future[Correlations] | None:
        """Begin to work out the layer's correlations, while an earlier one is rounded."""
        if not self._compensates(layer):
            return None
        key = layer.patches, layer.takes_bias, layer.node in self._evidence.divisors
        if key not in self._correlations:
            evidence = self._evidence
            factors = np.tile(evidence.input_factors(layer).reshape(layer.groups, -1), math.prod(layer.kernel))
            moments, unseen = evidence.calibration.moments[layer.patches], evidence.unseen_variance(layer)
            self._correlations = dict([*self._correlations.items()][-1:])
            self._correlations[key] = threads().submit(Correlations, moments, factors, unseen, layer.takes_bias)
        return self._correlations[key]
