"""Balancing every web, and the data of every product that is in none."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from gir.ir.node import Node, Value
from gir.ir.tensor import Array
from gir.passes.quantize.balancing import DataRounding, WeightRounding, balance
from gir.passes.quantize.calibration import Site
from gir.passes.quantize.evidence import Evidence
from gir.passes.quantize.layers import Layer
from gir.passes.quantize.menu import Menu
from gir.passes.quantize.rounding import MEAN_LEFT
from gir.passes.quantize.webs import Web, rescale
from gir.targets.integers import Form

_COMPENSATED = 0.6  # About this share of the harm of rounding weights is left after compensating.
_WORTH_A_NODE = 0.8  # Factors that cannot be folded must leave less than this share of the harm.


def rescale_channels(
    webs: Iterable[Web], layers: Mapping[Node, Layer], rounded: Container[Site], evidence: Evidence, menu: Menu
) -> None:
    """Change the model, exactly, and tell the evidence. The `rounded` sites may get a static range of their own."""
    measured = {node: layer for node, layer in layers.items() if evidence.moments(layer)}
    folded = []
    for web in webs:
        sites = [site for site in web.sites if site in rounded and evidence.elements(site)]
        if all(layer.node in measured for layer in web.sinks):
            folded.append((web, _factors(web.sinks, sites, evidence, menu)[0]))
    in_webs = {layer.node for web, _ in folded for layer in web.sinks}
    siblings: defaultdict[Value, list[Layer]] = defaultdict(list)
    for node, layer in measured.items():
        if layer.kind == "product" and not (layer.is_shared or node in in_webs or Form.INTEGER in menu.times(layer)):
            siblings[layer.data].append(layer)
    for sinks in siblings.values():
        factors, left = _factors(sinks, [], evidence, menu)
        gain = sum(times.get(Form.FLOAT, math.inf) - min(times.values()) for times in map(menu.times, sinks))
        if left < _WORTH_A_NODE * (1 - (0 if menu.bits else menu.dividing_time(sinks[0]) / (gain or 1))):
            evidence.divisors |= {layer.node: factors for layer in sinks}
    for web, factors in folded:
        rescale(web, factors)
        evidence.factors |= dict.fromkeys(web.sites, factors)


def _factors(sinks: Sequence[Layer], sites: Sequence[Site], evidence: Evidence, menu: Menu) -> tuple[Array, float]:
    roundings: list[DataRounding | WeightRounding] = [DataRounding(*evidence.of_site(site), False) for site in sites]
    for layer in sinks:
        forms, moments = menu.times(layer), evidence.calibration.moments[layer.patches]
        if not menu.bits and Form.INTEGER not in forms:
            roundings.append(DataRounding(*evidence.of_data(layer), is_dynamic=Form.DYNAMIC in forms))
        precision = menu.precision(layer, Form.NIBBLES if Form.NIBBLES in forms else Form.WEIGHTS)
        variances = moments.mean_square - (1 - MEAN_LEFT) * layer.takes_bias * moments.mean**2
        variances = _COMPENSATED * variances + evidence.unseen_variance(layer)
        taps = math.prod(layer.kernel)
        roundings.append(WeightRounding(layer.matrices(), taps, variances, evidence.of_result(layer), precision))
    return balance(roundings)
