"""What was measured of the float model, as it is once channels have been rescaled."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gir.ir.model import Model
from gir.ir.node import Node
from gir.ir.tensor import Array
from gir.passes.quantize.calibration import Calibration, Moments, Site
from gir.passes.quantize.layers import Layer
from gir.passes.quantize.ranges import surprises
from gir.passes.quantize.running import Foreign
from gir.passes.quantize.sensitivity import Sensitivity


class Channels(NamedTuple):
    bounds: Array  # As `Extremes` has them.
    sensitivity: Array


class Evidence:
    def __init__(
        self, model: Model, foreign: Foreign | None, sites: Sequence[Site], layers: Mapping[Node, Layer], samples: int
    ) -> None:
        sites = [*sites, *(data_site(layer) for layer in layers.values() if layer.kind != "table")]
        self.calibration = Calibration(model, foreign, sites, layers, samples)
        self.sensitivity = Sensitivity(model, foreign, sites, layers)
        self.factors: dict[Site, Array] = {}  # What the model's channels have since been divided by.
        self.divisors: dict[Node, Array] = {}  # What a layer's data is to be divided by as it runs, if it is quantized.

    def of_site(self, site: Site) -> Channels:
        return self._channels(site, self.sensitivity.of_site.get(site), self.factors.get(site, 1))

    def of_data(self, layer: Layer) -> Channels:
        """As that layer alone feels it."""
        return self._channels(data_site(layer), self.sensitivity.of_data.get(layer.node), self.input_factors(layer))

    def _channels(self, site: Site, sensitivity: Array | None, factors: Array | int) -> Channels:
        bounds = self.calibration.extremes[site].bounds / factors
        return Channels(bounds, np.zeros(bounds.shape[2]) if sensitivity is None else sensitivity * factors**2)

    def of_result(self, layer: Layer) -> Array:
        """The sensitivity of each channel, or 0 if the few runs backwards missed the layer."""
        found = self.sensitivity.of_result.get(layer.node, np.zeros(layer.outputs, np.float32))
        return found * self.factors.get(Site(layer.result, layer.axis), 1) ** 2

    def input_factors(self, layer: Layer) -> Array:
        return self.divisors.get(layer.node, self.factors.get(data_site(layer), np.ones(layer.inputs, np.float32)))

    def moments(self, layer: Layer) -> Moments | None:
        """These alone are as they were before rescaling, like `unseen_variance`."""
        return self.calibration.moments.get(layer.patches)

    def unseen_variance(self, layer: Layer) -> float:
        """What other samples may add to any of its inputs."""
        bounds = self.calibration.extremes[data_site(layer)].bounds.astype(np.float64)
        share = np.square(surprises(bounds)).sum() / (np.square(bounds).max((0, 1)).sum() or 1)
        return float(2 * share * self.calibration.moments[layer.patches].mean_square.mean())

    def calls(self, node: Node) -> float:
        """In an average run."""
        return self.calibration.calls.get(node, 0) / self.calibration.runs

    def per_call(self, totals: Mapping[Node, float], node: Node) -> float:
        return totals.get(node, 0) / (self.calibration.calls.get(node) or math.inf)

    def elements(self, site: Site) -> float:
        """In an average run."""
        extremes = self.calibration.extremes.get(site)
        return extremes.elements / self.calibration.runs if extremes else 0


def data_site(layer: Layer) -> Site:
    return Site(layer.data, layer.axis)
