"""How far a model's answers move when nothing but its rounding changes. No rewrite can be held closer than that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from gir.analysis.answers import Spread, spread
from gir.api.verify import runtimes
from gir.api.verify.trials import Contestant, Outcome, Purpose, Trial
from gir.api.verify.worker import RunError
from gir.ir.model import Model
from gir.ir.node import Node
from gir.ir.tensor import Array, Tensor
from gir.ops.control import Nested
from gir.ops.elementwise import Elementwise
from gir.ops.fake_quantization import Simulated
from gir.ops.movement import Movement as Moving
from gir.ops.quantization import Linear
from gir.ops.quantized import Quantized
from gir.ops.reduction import Combining
from gir.ops.shapes import Shape
from gir.ops.sources import Constant, Identity, Input

FACTOR = 4  # One change of rounding may well move an answer this much more than another.
_MAX_MOVEMENT = 0.1  # An answer that moves further than this says nothing.
_NUDGES = (5e-7, 4e-6)  # A few roundings of a float32, and what builds up in a long sum.
_QUANTIZED_NUDGE = 1e-3  # Enough to take some elements over to the next level, as any rounding may by chance.
_MIN_WEIGHTS = 16  # Fewer are bounds, steps and the like, which no rewrite rounds, or a quantizer's scales.


class Movement(NamedTuple):
    error: float
    cause: str


class Drift:
    """The first model's answers under other roundings and draws. Each is worked out only if it is asked for."""

    def __init__(self, first: Contestant, trials: Sequence[Trial], tolerance: float, is_quantized: bool) -> None:
        self._first, self._tolerance, self._is_quantized = first, tolerance, is_quantized
        self._trials = [trial for trial in trials if trial.purpose is not Purpose.BEYOND]
        self._nudges = _NUDGES + (_QUANTIZED_NUDGE,) * is_quantized
        self._nudged = cache(self._with_nudge)

    def explaining(self, difference: Spread, call: int, output: int, is_constant: bool) -> Movement | None:
        """How rounding moves this output about as far as that, at worst and on average, if it does.

        What only moves it now and then cannot explain a difference that `is_constant`: one on every sample.
        """
        indices = [index for index, trial in enumerate(self._trials) if trial.call == call]
        ordinary = [index for index in indices if self._trials[index].purpose is Purpose.ORDINARY]
        for cause, outcomes in self._roundings(with_chance=not is_constant):
            moves = {index: self._moved(index, output, outcomes) for index in indices}
            if is_constant and 2 * sum(FACTOR * moves[i].worst > self._tolerance for i in ordinary) <= len(ordinary):
                continue
            telling = [move for move in moves.values() if move.worst <= _MAX_MOVEMENT]
            usual = Spread(max((m.worst for m in telling), default=0), max((m.mean for m in telling), default=0))
            if 0 < difference.worst <= FACTOR * usual.worst and difference.mean <= FACTOR * usual.mean:
                return Movement(usual.worst, cause)
        return None

    def erratic(self, index: int, output: int, optimized: bool) -> Movement | None:
        """Why the first model's answer to this trial is nothing to go by, if it is not."""
        nudged = self._nudged(self._nudges[-1])
        ways = [("random draws", self._redrawn, self._tolerance), ("rounding", nudged, _MAX_MOVEMENT)]
        if optimized or self._is_quantized:
            ways.append((f"{self._first.runtime.name}'s optimizer", self._optimized, _MAX_MOVEMENT))
        for cause, outcomes, limit in ways:
            if (error := self._moved(index, output, outcomes).worst) > limit:
                return Movement(error, cause)
        return None

    def when_optimized(self, index: int) -> Outcome | None:
        """The first model's outcome for this trial with its runtime's optimizer on."""
        return self._optimized[index] if index < len(self._optimized) else None

    def _roundings(self, with_chance: bool) -> Iterator[tuple[str, list[Outcome]]]:
        yield f"when {self._first.runtime.name}'s optimizer is turned on", self._optimized
        for size in self._nudges if with_chance else _NUDGES:
            yield f"when its inputs and weights are nudged by {size:.0e}", self._nudged(size)

    @cached_property
    def _optimized(self) -> list[Outcome]:
        return self._first.replay(self._trials, optimized=True) if self._first.runtime.is_real else []

    @cached_property
    def _redrawn(self) -> list[Outcome]:
        return self._rerun(self._first.model, self._trials, seed=1) if runtimes.draws(self._first.model) else []

    def _with_nudge(self, size: float) -> list[Outcome]:
        rng = np.random.default_rng(0)
        model, least = self._first.model.copy(), 1 if self._is_quantized else _MIN_WEIGHTS
        for node in [node for node in model.nodes() if isinstance(node.op, Constant)]:
            tensor = node.attrs.get("value")
            if isinstance(tensor, Tensor) and tensor.dtype.is_float and tensor.size >= least:
                node.graph.set_attrs(node, {"value": Tensor.of(_nudge(rng, tensor.numpy(), size), tensor.dtype)})
        trials = [t._replace(sample={k: _nudge(rng, x, size) for k, x in t.sample.items()}) for t in self._trials]
        return self._rerun(model, trials)

    def _rerun(self, model: Model, trials: Sequence[Trial], seed: int = 0) -> list[Outcome]:
        with Contestant(model, self._first.calls, 0, not self._first.runtime.is_real, seed=seed) as twin:
            twin.batches = self._first.batches
            return twin.replay(trials)

    def _moved(self, index: int, output: int, outcomes: Sequence[Outcome]) -> Spread:
        if index >= len(outcomes) or isinstance(outcome := outcomes[index], RunError):
            return Spread()
        answers = self._trials[index].answers
        return Spread() if answers is None else spread(answers[output], outcome[output])


def is_quantized(model: Model) -> bool:
    """Whether it rounds computed values to levels, so that a change in their last digit can become a whole step."""
    operands = (node.inputs[0] for node in model.nodes() if node.inputs and _has_levels(node))
    return any(x is not None and x.tensor is None and not isinstance(x.op, Input) for x in operands)


def _has_levels(node: Node) -> bool:
    if isinstance(node.op, Linear | Simulated | Quantized):
        return True
    types = (value.dtype for value in (*node.inputs, *node.outputs) if value)
    is_narrow = any(dtype.is_quantized or (dtype.is_integer and dtype.bits <= 8) for dtype in types)
    return is_narrow and not isinstance(node.op, Elementwise | Moving | Combining | Identity | Shape | Nested)


def _nudge(rng: np.random.Generator, array: Array, size: float) -> Array:
    """Whole numbers stay, since they are exact, and may be counts or indices."""
    if array.dtype.kind != "f":
        return array
    size = max(size, float(np.finfo(array.dtype).eps))
    with np.errstate(all="ignore"):
        nudged = (array * (1 + size * (2 * rng.random(array.shape, np.float32) - 1))).astype(array.dtype)
    return np.where(array == np.round(array), array, nudged)
