"""All that is done to attention's scores, as a scale, a cap and one mask with which a kernel gives the same answers.

The hard part is a query that may attend to nothing. Spelled out, it gets the mean of the values if its mask is a very
low number, which swallows the scores; NaNs if it is minus infinity; and zeros if a guard then replaces those.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from gir import dtypes
from gir.analysis.value_bounds import Bounding, Bounds
from gir.errors import Decline, require
from gir.ir.node import Value
from gir.ops import elementwise as ops
from gir.ops.attention import above_lowest
from gir.ops.reduction import ReduceMax
from gir.ops.shapes import Expand, Reshaping
from gir.passes.rules.fusion.attention_scores import Does, Placed, Step
from gir.passes.rules.operands import uniform_value
from gir.rewrite.edit import Edit

_LOWEST = -3.4028234663852886e38
_SCORES = 4000.0  # What scores, and the results of other layers, are taken to stay within.
_SWALLOWS = -1e12  # Adding such a score to this does not change it.
_NEGLIGIBLE = 1e29  # Nor does adding this change the lowest float.
_MAX_DEPTH = 8


def accepts_kernel_limits(b: Edit) -> bool:
    """Whether the user has asked for fused kernels, which refuse empty tensors and want scores of ordinary size."""
    return bool(b.options.opset or b.options.fast_math)


def _clearings(hiding: Step | None) -> list[list[Step]]:
    """The ways to give a weight of 0 to just the keys that this step hides."""
    if hiding is None or hiding.does not in (Does.KEEP, Does.DROP):
        return []
    may_multiply = hiding.does is Does.KEEP and hiding.number > -math.inf  # NaNs would stay.
    return [[hiding._replace(number=0)], *[[Step(Does.CLEAR, hiding.operand)]] * may_multiply]


class Scoring:
    """The steps, summed up: `softmax(cap * tanh(scale * (q * factors) @ k / cap) + mask)`, all in float32."""

    def __init__(self, b: Edit, steps: Sequence[Step], place: Callable[[Placed], Value]) -> None:
        self.scale, self.cap = 1.0, 0.0
        self.factors: list[tuple[type[ops.Elementwise], Value]] = []
        self._b, self._place = b, place
        self._mask: Value | None = None
        self._fill: float | None = None  # One that hides keys, but that a score would show through if it were added.
        self._bounds = Bounding(Bounds(-_SCORES, _SCORES) if accepts_kernel_limits(b) else Bounds())

        middle = [step.does for step in steps].index(Does.SOFTMAX)
        before, after = list(steps[:middle]), list(steps[middle + 1 :])
        is_plain = not after and not any(step.does in (Does.KEEP, Does.DROP, Does.FLOOR) for step in before)
        require(is_plain or accepts_kernel_limits(b), "the kernel wants finite scores; --opset accepts that")
        self._gives_zeros = bool(after)
        last = before.pop() if before and after and after != [Step(Does.GUARD)] else None
        require(after in ([], [Step(Does.GUARD)], *_clearings(last)), "its weights are changed after the softmax")
        for step in before:
            self._apply(step)
        if last is not None:  # Clearing the weights of the hidden keys matters only if all are hidden.
            self._require_far_below(last.number)
            self._apply(last._replace(number=-math.inf))

    def mask(self) -> Value | None:
        return self._mask and self._for_kernel(self._mask, _MAX_DEPTH)

    def _apply(self, step: Step) -> None:
        b, does, mask = self._b, step.does, self._mask
        if does is Does.SCALE:
            self.scale, self.cap = self.scale * step.number, self.cap * step.number
            if self._fill is not None:
                require(self._fill * step.number < -2 * _SCORES, "what it fills in may compete with the scores")
                self._fill = math.nan  # No later one is the same.
            self._mask = mask and b(ops.Mul, mask, step.number)
        elif does is Does.TANH:
            require(mask is None and not self.cap, "it caps the scores after masking them")
            self.cap = 1.0
        elif does is Does.FLOOR:
            require(step.number < 10 * _SWALLOWS, "it clips its scores")
            self._mask = mask and b(ops.Maximum, mask, step.number)
        elif step.operand is None:
            raise Decline("it replaces NaNs among its scores")
        elif does in (Does.KEEP, Does.DROP):
            choices = [mask or b.constant(0, dtypes.float32), b.constant(self._hiding(step.number), dtypes.float32)]
            self._mask = b(ops.Where, self._place(step.operand), *choices[:: 1 if does is Does.KEEP else -1])
        else:
            self._combine(does, ops.as_dtype(b, self._place(step.operand), dtypes.float32))

    def _combine(self, does: Does, x: Value) -> None:
        b, mask = self._b, self._mask
        if does in (Does.MULTIPLY, Does.DIVIDE):
            require(mask is None and not self.cap and x.dims[-1:] in ((), (1,)), "it multiplies each score by its own")
            self.factors.append((ops.Mul if does is Does.MULTIPLY else ops.Div, x))
            return
        is_swallowed = self._fill is None or self._bounds(x).within(-self._fill * 2**-25)
        require(is_swallowed, "what it adds would show through what it has filled in")
        if mask is None:
            self._mask = x if does is Does.ADD else b(ops.Neg, x)
        else:
            self._mask = b(ops.Add if does is Does.ADD else ops.Sub, mask, x)

    def _hiding(self, fill: float) -> float:
        """What to add to a score in place of replacing it."""
        if fill < 10 * _SWALLOWS:
            return fill
        if fill != self._fill:
            self._require_far_below(fill)
        self._fill = fill
        return _SWALLOWS

    def _require_far_below(self, fill: float) -> None:
        least = self._bounds(self._mask).low if self._mask else 0
        require(fill < least - 2 * _SCORES, "what it fills in may compete with the scores")

    def _for_kernel(self, mask: Value, depth: int) -> Value:
        """The mask, changed in the rows that the kernel would take for empty. The change goes as far up as it can,
        where the tensors are smaller, and shared between layers."""
        b, is_picky = self._b, self._b.dialect.kernels.attention_hides_lowest
        needs_nans = not self._gives_zeros and not b.options.fast_math
        least = self._least_of_row_maxima(mask)
        if least > _LOWEST or (not is_picky and (least == _LOWEST or not needs_nans)):
            return mask
        require(accepts_kernel_limits(b), "a query that the mask hides wholly takes more nodes; --opset accepts that")
        op, operands = mask.op, mask.node.operands if depth and mask.node.pure and mask.tensor is None else ()
        if isinstance(op, Expand) and operands:
            return b(op, self._for_kernel(operands[0], depth - 1), *operands[1:])
        if isinstance(op, ops.Add) and operands:
            for small, large in (operands, operands[::-1]):
                if self._bounds(small).within(_NEGLIGIBLE):
                    return b(op, small, self._for_kernel(large, depth - 1))
        if (least == _LOWEST or not needs_nans) and (lifted := self._lifted(mask, depth)):
            return lifted
        # A row at the lowest float is raised by one step. One at minus infinity stays there, or else becomes NaNs.
        top = b(ReduceMax((mask.rank - 1,), True), mask) if mask.rank else mask
        lack = b(ops.Minimum, b(ops.Sub, top, visible := above_lowest(dtypes.float32)), 0.0)
        return b(ops.Sub, mask, lack if needs_nans else b(ops.Maximum, lack, _LOWEST - visible))

    def _least_of_row_maxima(self, mask: Value) -> float:
        if mask.tensor is not None and mask.tensor.size:
            return float(np.atleast_1d(mask.array()).max(-1).min())
        return self._bounds(mask).low

    def _lifted(self, mask: Value, depth: int) -> Value | None:
        """The same with the next float for the lowest, if that takes only other constants."""
        b, op, operands = self._b, mask.op, mask.node.operands
        if self._bounds(mask).low > _LOWEST or uniform_value(mask) == -math.inf:
            return mask
        if mask.tensor is not None:
            is_lowest = mask.array() == _LOWEST
            lifted = np.where(is_lowest, np.float32(above_lowest(dtypes.float32)), mask.array())
            return b.constant(lifted) if is_lowest.any() else mask
        if not (depth and mask.node.pure and isinstance(op, ops.Where | Reshaping | Expand)):
            return None
        data = (1, 2) if isinstance(op, ops.Where) else (0,)
        parts = [self._lifted(x, depth - 1) if position in data else x for position, x in enumerate(operands)]
        return None if None in parts else mask if parts == list(operands) else b(op, *parts)
