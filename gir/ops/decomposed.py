"""Operators whose decomposition is all there is to say of what they compute."""

from __future__ import annotations

from typing import Any

from gir.evaluate.eager import evaluate_decomposed
from gir.ops.base import Op


class Decomposed(Op):
    """Like a `Composite`, but its decomposition may also read its operands' types and use `vectors`."""

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        return evaluate_decomposed(self, *arrays)
