"""The forms that are open to each layer in one job, and the precision of its weights in each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable

from gir.ir.node import Node
from gir.passes.quantize.evidence import Evidence, data_site
from gir.passes.quantize.layers import Layer
from gir.passes.quantize.rounding import Precision
from gir.targets.integers import Form, Scheme

_CALIBRATED = {Form.STATIC, Form.INTEGER}
_ROUNDING_DATA = {Form.ROWS, Form.DYNAMIC, *_CALIBRATED}
_BLOCKS = {4: 32, 8: 64}


class Menu:
    def __init__(
        self,
        scheme: Scheme,
        evidence: Evidence,
        layers: Iterable[Layer],
        members: Container[Node],
        bits: int | None,
        is_fitted: bool,
    ) -> None:
        self.scheme, self.bits, self.is_fitted = scheme, bits, is_fitted
        self._evidence, self._members = evidence, members
        by_weights: defaultdict[Hashable, list[Layer]] = defaultdict(list)
        for layer in layers:
            by_weights[layer.identity].append(layer)
        self.sharers = {layer.node: group for group in by_weights.values() for layer in group}

    def times(self, layer: Layer) -> dict[Form, float]:
        """In an average run or, where only weights are quantized, for one row, as in decoding."""
        evidence = self._evidence
        rows = evidence.per_call(evidence.calibration.elements, layer.node) / layer.outputs or 1
        times = self.scheme.layer_times(layer.work(1 if self.bits and layer.kind != "convolution" else rows))
        closed = set() if self.is_fitted else set(_CALIBRATED)
        if layer.node not in self._members:
            closed.add(Form.INTEGER)
        if self.bits:
            closed |= _ROUNDING_DATA | ({Form.STORED} if Form.WEIGHTS in times else set())
        is_tied = len({each.kind for each in self.sharers[layer.node]}) > 1  # No 4-bit type serves both kinds.
        if self.bits != 4 or is_tied or not self._fills(layer, _BLOCKS[4]):
            closed.add(Form.NIBBLES)
        return {form: time * evidence.calls(layer.node) for form, time in times.items() if form not in closed}

    def dividing_time(self, layer: Layer) -> float:
        """To divide its data by a factor for each channel."""
        elements = 0 if self.bits else self._evidence.elements(data_site(layer))
        return elements * self.scheme.element_time + self.scheme.node_time * self._evidence.calls(layer.node)

    def precision(self, layer: Layer, form: Form) -> Precision:
        sharers = self.sharers[layer.node]
        if form is Form.NIBBLES:
            return Precision(4, _BLOCKS[4])
        if self.bits:
            has_blocks = self.bits == 8 and self.scheme.has_blocks and all(each.kind == "product" for each in sharers)
            return Precision(8, _BLOCKS[8] if has_blocks and self._fills(layer, _BLOCKS[8]) else 0)
        limits = (self.scheme.pair_limit(each.work(1)) for each in sharers if each.kind != "table")
        return Precision(8, 0, next(limits, None))

    def _fills(self, layer: Layer, block: int) -> bool:
        return not layer.depth % block or (layer.kind == "product" and self.scheme.pads_blocks)
