"""How much noise in each tensor shows in the outputs.

One run backwards, from random signs on the outputs, gives every tensor a gradient g. Independent errors e in its
elements then add sum(g * g * e * e) to the square of the model's error, which is called their harm. So a few runs
measure all layers at once, channel by channel.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gir.errors import Decline
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ir.tensor import Array
from gir.ops.elementwise import at_least_single
from gir.passes.quantize.calibration import Site
from gir.passes.quantize.gradients import Gradients, is_real, pull_back
from gir.passes.quantize.layers import Layer
from gir.passes.quantize.running import Feeds, Foreign, Runner
from gir.passes.quantize.spool import Spool

_TAPE_BYTES = 256 << 20  # The rest of a run's tensors wait on disk.
_ROWS_A_RUN, _MOST_RUNS = 24, 16


class _Step(NamedTuple):
    node: Node
    operands: list[Callable[[], Any]]
    results: list[Callable[[], Any]]
    sources: list[int | None]  # The numbers of the operands that have gradients.
    targets: list[int | None]


class Backwards(Runner):
    """Runs a sample, and then its steps in reverse. Arrays are followed by identity, so through branches and loops."""

    _tape: list[_Step] | None = None

    def measure(self, samples: Sequence[Feeds], spreads: Sequence[float], progress: Callable[[str], None]) -> None:
        """`spreads` has what each output's squared error is divided by, for one sample."""
        self._share, self._rng = 1 / len(samples), np.random.default_rng(0)
        for count, sample in enumerate(samples):
            progress(f"weighing the layers {count + 1}/{len(samples)}")
            self._probe(sample, spreads)

    def _probe(self, sample: Feeds, spreads: Sequence[float]) -> None:
        self._tape = []
        self._numbers: dict[int, tuple[weakref.ref[Array], int]] = {}
        self._kept: list[Callable[[], Array]] = []
        self._spool, self._room = Spool(), _TAPE_BYTES
        fed = {name: number for name, x in sample.items() if (number := self._number(x)) is not None}
        flowing: dict[int, Array] = {}
        for y, spread in zip(next(self.answers([sample])), spreads, strict=True):
            if (number := self._number(y)) is not None and spread > 0:
                flowing[number] = flowing.get(number, 0) + self._signs(y, spread)
        with np.errstate(all="ignore"):
            while self._tape:
                self._step_back(self._tape.pop(), flowing)
            for name, number in fed.items():
                if number in flowing:
                    self.see_tensor(self.model.graph.value(name), at_least_single(sample[name]), flowing[number])
        self._tape, self._kept, self._spool = None, [], Spool()

    def see_tensor(self, value: Value, x: Array, g: Array) -> None:
        """A tensor, with its whole gradient."""

    def see_step(self, node: Node, xs: list[Any], ys: list[Any], gs: Gradients, pulled: Gradients) -> None:
        """A node's operands and results, the gradients of those results, and its share in those of the operands."""

    def evaluate(self, node: Node, arrays: list[Any]) -> list[Any]:
        results = super().evaluate(node, arrays)
        if self._tape is not None and any(map(is_real, results)) and not any(results[0] is x for x in arrays):
            values = [*node.operands, *[None] * len(arrays)]
            constants = [value.array if value and value.tensor is not None else None for value in values]
            sources = [None if constant else self._number(x) for x, constant in zip(arrays, constants, strict=False)]
            targets = [*map(self._number, results)]
            operands = [
                constant or self._loader(*pair) for constant, *pair in zip(constants, arrays, sources, strict=False)
            ]
            self._tape.append(_Step(node, operands, [*map(self._loader, results, targets)], sources, targets))
        return results

    def _loader(self, x: Any, number: int | None) -> Callable[[], Any]:
        return (lambda: x) if number is None else self._kept[number]

    def _number(self, x: Any) -> int | None:
        if not is_real(x) or not x.size:
            return None
        reference, number = self._numbers.get(id(x), (None, 0))
        if reference is None or reference() is not x:
            number = len(self._kept)
            self._numbers[id(x)] = weakref.ref(x), number
            self._room -= x.nbytes
            self._kept.append((lambda: x) if self._room >= 0 else self._spool.keep(x))
        return number

    def _signs(self, like: Array, spread: float) -> Array:
        signs = self._rng.integers(0, 2, like.shape, np.int8) * 2 - 1
        return np.asarray(signs * np.float32(spread**-0.5), np.float32)

    def _step_back(self, step: _Step, flowing: dict[int, Array]) -> None:
        node = step.node
        xs, ys = ([_single(load()) for load in side] for side in (step.operands, step.results))
        gs = {position: flowing.pop(number) for position, number in enumerate(step.targets) if number in flowing}
        if not gs:
            if step.targets[0] is None:
                return
            # It leads only to integers, or through what has no gradient. Its relative error is taken to be theirs.
            gs = {0: self._signs(ys[0], _energy(ys[0]))}
        wanted = [position for position, number in enumerate(step.sources) if number is not None]
        try:
            pulled = pull_back(node.op, xs, ys, gs, wanted) if wanted else {}
        except (Decline, ValueError, IndexError):
            harm = sum(_energy(g) * _energy(ys[position]) / g.size for position, g in gs.items())
            pulled = {position: self._signs(xs[position], _energy(xs[position]) / harm) for position in wanted}
        for position, g in gs.items():
            self.see_tensor(node.outputs[position], ys[position], g)
        self.see_step(node, xs, ys, gs, pulled)
        for position, g in pulled.items():
            if (number := step.sources[position]) is not None:
                flowing[number] = flowing[number] + g if number in flowing else g


def _single(x: Any) -> Any:
    return at_least_single(x) if is_real(x) else x


def _energy(x: Array) -> float:
    return float(np.nan_to_num(np.square(x, dtype=np.float64).sum())) + 1e-30


class Sensitivity(Backwards):
    """For each channel, the harm that noise of variance 1 in all its elements would do."""

    def __init__(
        self, model: Model, foreign: Foreign | None, sites: Iterable[Site], layers: Mapping[Node, Layer]
    ) -> None:
        super().__init__(model, foreign)
        self.of_site: dict[Site, Array] = {}  # Zeros are left out, since they are never rounded.
        self.of_data: dict[Node, Array] = {}  # Likewise, for what one layer alone reads.
        self.of_result: dict[Node, Array] = {}
        self.rows: defaultdict[Node, list[Array]] = defaultdict(list)  # Of a product's data, drawn as they matter.
        self._layers = layers
        self._sites: defaultdict[Value, list[Site]] = defaultdict(list)
        for site in dict.fromkeys(sites):
            self._sites[site.value].append(site)

    def see_tensor(self, value: Value, x: Array, g: Array) -> None:
        for site in self._sites.get(value, ()):
            self._add(self.of_site, site, site, g * (x != 0))

    def see_step(self, node: Node, xs: list[Any], ys: list[Any], gs: Gradients, pulled: Gradients) -> None:
        if (layer := self._layers.get(node)) is None:
            return
        self._add(self.of_result, node, Site(node.output, layer.axis), gs[0])
        if layer.kind != "table" and 0 in pulled:
            self._add(self.of_data, node, Site(layer.data, layer.axis), pulled[0] * (xs[0] != 0))
        if layer.kind == "product" and 0 in pulled and len(self.rows[node]) < _MOST_RUNS:
            x, g = xs[0].reshape(-1, layer.depth), pulled[0].reshape(-1, layer.depth)
            weights = np.nan_to_num(np.einsum("rk,rk->r", g, g).astype(np.float64), posinf=0) + 1e-300
            self.rows[node].append(x[self._rng.choice(len(x), _ROWS_A_RUN, p=weights / weights.sum())])

    def _add(self, table: dict[Any, Array], key: Any, site: Site, g: Array) -> None:
        g = site.by_channel(g)
        table[key] = table.get(key, 0) + self._share * np.nan_to_num(np.einsum("bca,bca->c", g, g), posinf=0)
