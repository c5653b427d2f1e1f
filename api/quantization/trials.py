"""Trying plans until one is measured to meet the budget."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from gir.api.quantization.error import Error
from gir.errors import GirError
from gir.ir.model import Model
from gir.passes.quantize.planning import Planner
from gir.passes.quantize.search import Plan

_MAX_TRIALS = 8
_FIRST_AIM, _AIM = 0.6, 0.9  # Shares of the budget's square. Harms are first-order, and somewhat too low.
_WORTH_A_TRIAL = 0.93  # A bolder plan is looked for if it might take less than this share of the time.


class Trial(NamedTuple):
    plan: Plan
    model: Model
    errors: list[Error]


def best_within(budget: float | None, planner: Planner, measure: Callable[[Model], list[Error]]) -> Trial:
    """Each trial shows by how much the harms were misjudged, and so what the next may expect to do."""
    limit = math.inf if budget is None else budget
    best: Trial | None = None
    allowed, nearest = _FIRST_AIM * limit**2, math.inf
    tried: list[Plan] = []
    missed: Plan | None = None  # The mildest that had too much error.
    for count in range(1 if budget is None else _MAX_TRIALS):
        plan = planner.plan(allowed)
        if plan in tried or (best and not _is_worth_trying(missed or plan, best.plan, count)):
            break
        tried.append(plan)
        errors = measure(model := planner.write(plan))
        if not math.isfinite(reached := max((error.bound for error in errors), default=0)):
            missed, allowed = plan, plan.harm / 10
            continue
        if reached <= limit:
            best = Trial(plan, model, errors)
        else:
            nearest, missed = min(nearest, reached), plan
        if best and missed:
            allowed = (best.plan.harm + missed.harm) / 2
        else:
            caution = 1 if best else 0.7**count  # Each miss makes the next retreat longer.
            allowed = plan.harm * _AIM * caution * (limit / max(reached, 1e-3 * limit)) ** 2
    if best is None and nearest == math.inf:
        raise GirError("with fewer bits the model gives NaNs or infinities; --keep the layers that cause them")
    if best is None:
        raise GirError(f"no result is within the error {limit:g}; the nearest had {nearest:.3g}. Raise --max-error")
    return best


def _is_worth_trying(plan: Plan, best: Plan, trials: int) -> bool:
    """Each further trial must promise more."""
    share = _WORTH_A_TRIAL**trials
    return plan.time < share * best.time or plan.size < share**4 * best.size
